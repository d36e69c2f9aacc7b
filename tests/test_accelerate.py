"""Code that ran before `accelerate` still runs, and gives the same results."""

import copy
import functools
import gc
import io
import pickle
import pickletools
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import CUDA, DEVICE, F16, OUR_BACKENDS, channels_last, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxkern
from voxkern.permute import join


@pytest.fixture(autouse=True)
def our_kernels():
    with voxkern.backend("triton"):
        yield


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.MaxPool3d(1),
            nn.Conv2d(8, 8, 3, padding=1),
        )
        self.head = nn.Linear(8 * 3 * 3, 5)

    def forward(self, input):
        return self.head(self.features(input).view(input.size(0), -1))


class Then(nn.Module):
    """Two convolutions of one input, and any code after them."""

    def __init__(self, code):
        super().__init__()
        self.first, self.second, self.code = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3), code

    def forward(self, input):
        return self.code(self.first(input), self.second(input))


class CausalConv3d(nn.Conv3d):
    """Like Wan's: a second argument, and padding that the base class does not know of."""

    def forward(self, input, earlier=None):
        input = input if earlier is None else torch.cat([earlier, input], dim=2)
        return super().forward(F.pad(input, (1, 1, 1, 1, 2 if earlier is None else 0, 0)))


class DoubledConv2d(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, 2 * weight, bias)


def pair(model):
    stock = model.to(DEVICE)
    return stock, voxkern.accelerate(copy.deepcopy(stock))


def reported(fast, *inputs):
    calls = voxkern.explain(fast, *inputs)
    calls = [call for call in calls if call.op != "copy"]
    return [call for call in calls if call.backend != "torch" or call.op.startswith("conv")]


def assert_same(stock, fast, *inputs, backends=("triton",), tolerance=1e-4):
    outputs = []
    for model in (stock, fast):
        torch.manual_seed(1)
        outputs.append(model(*inputs))
    expected, got = outputs
    assert type(got) is torch.Tensor
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert all(
        a == b for n, a, b in zip(got.shape, got.stride(), expected.stride(), strict=True) if n > 1
    )
    assert {call.backend for call in reported(fast, *inputs)} == set(backends)
    return outputs


def test_a_classifier_that_calls_view_trains_as_before():
    models = pair(Classifier())
    for output in assert_same(*models, randn(2, 3, 6, 6)):
        output.square().sum().backward()
    for expected, got in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(got.grad, expected.grad, rtol=1e-3, atol=1e-4, check_stride=True)


def test_a_long_skip_connection_is_joined_by_our_copy(monkeypatch):
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 5, 1), nn.Conv2d(3, 8, 1)

        def forward(self, input):
            return torch.cat([self.first(input), self.second(input), self.first(-input)], dim=1)

    monkeypatch.setattr(join, "_MIN_ELEMENTS", 0)
    stock, input = Skip().to(DEVICE), randn(2, 3, 6, 7).requires_grad_()
    fast = voxkern.accelerate(copy.deepcopy(stock))
    with voxkern.backend("triton"):
        assert "cat" in [call.op for call in voxkern.explain(fast, input)]
        outputs = fast(input), stock(input)
    torch.testing.assert_close(*outputs, check_stride=True)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), input) for out in outputs))


def write_through_a_view(a, b):
    a.view(-1)[:7] = 0
    a.reshape(2, -1).mul_(2)
    return a + b


def change_after_flatten(a, b):
    flat = a.flatten(1)
    a += b
    return flat


def add_to_a_plain_tensor(a, b):
    total = torch.zeros(a.shape, device=a.device)
    total += a
    return total.view(-1)


CODE = {
    "arithmetic": lambda a, b: (1 - a * b / 2 + F.silu(-b)).view(-1),
    "cat": lambda a, b: torch.cat([a, b], 1).view(2, -1),
    "squeeze and excite": lambda a, b: (F.adaptive_avg_pool2d(b, 1).sigmoid() * a).view(-1),
    "upsampled pool": lambda a, b: F.interpolate(F.adaptive_avg_pool2d(b, 1), 3).view(-1),
    "as_strided": lambda a, b: a.as_strided((5,), (3,)),
    "strides": lambda a, b: a * sum([*a.stride(), b.is_contiguous()]),
    "permute": lambda a, b: a.permute(0, 2, 3, 1),
    "casts": lambda a, b: a.to(torch.float64).float().view(-1),
    "asked for channels-last": lambda a, b: a.to(memory_format=torch.channels_last) + b,
    "beside a channels-last tensor": lambda a, b: channels_last(torch.ones_like(a)) + b,
    "broadcast to a higher rank": lambda a, b: (
        a * a.new_ones(2, 1, 1, 1, 1) + b * torch.ones(2, 1, 1, 1, 1, device=DEVICE)
    ).view(-1),
    "dropout": lambda a, b: F.dropout(a) + F.dropout(b, training=False),
    "noise": lambda a, b: a + torch.randn_like(b),
    "norm": lambda a, b: F.group_norm(a, 2) + F.instance_norm(b),
    "indices": lambda a, b: F.max_pool2d(a, 2, return_indices=True)[1].view(-1),
    "copy": lambda a, b: copy.deepcopy(a.detach()),
    "checkpoint": lambda a, b: checkpoint(lambda x: x.relu().view(-1), a, use_reentrant=False),
    "write through a view": write_through_a_view,
    "change after flatten": change_after_flatten,
    "add to a plain tensor": add_to_a_plain_tensor,
}


@pytest.mark.parametrize("name", CODE)
def test_a_models_own_code_sees_the_stock_layout(name):
    models = pair(Then(CODE[name]))
    input = randn(2, 3, 6, 7).requires_grad_()
    outputs = assert_same(*models, input)
    if outputs[0].requires_grad:
        expected, got = (torch.autograd.grad(output.sin().sum(), input) for output in outputs)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", CODE)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_so_it_does_with_no_gradients(mode, name):
    models = pair(Then(CODE[name]))
    with mode():
        assert_same(*models, randn(2, 3, 6, 7))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2, 0), "same"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padding_modes(padding, mode):
    layers = [nn.Conv3d(4, 4, (3, 2, 4), padding=padding, padding_mode=mode) for _ in range(2)]
    assert_same(*pair(nn.Sequential(*layers)), randn(2, 4, 4, 5, 9))


@pytest.mark.parametrize("what", ["input", "weights", "unbatched", "one channel"])
def test_outputs_keep_their_format(what):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 1 if what == "one channel" else 4, 1)
    )
    input = randn(2, 3, 6, 7)
    if what == "weights":
        model.to(memory_format=torch.channels_last)
    assert_same(
        *pair(model), {"input": channels_last(input), "unbatched": input[0]}.get(what, input)
    )


@pytest.mark.parametrize("first", [nn.Identity(), nn.Conv3d(4, 4, 1)], ids=["plain", "marked"])
def test_max_pooling(first):
    class Pooled(nn.Sequential):
        def forward(self, input):
            values, indices = super().forward(input)
            return values.view(-1) + indices.view(-1)

    models = pair(Pooled(first, nn.MaxPool3d(3, 2, 1, return_indices=True, ceil_mode=True)))
    input = randn(2, 4, 4, 5, 6).requires_grad_()
    expected, got = (
        torch.autograd.grad(output.sum(), input) for output in assert_same(*models, input)
    )
    torch.testing.assert_close(got, expected)
    assert any(call.kernel.startswith("max_pool") for call in voxkern.explain(models[1], input))


def test_a_method_other_than_forward():
    """As a VAE's `decode`, which no hook on the model sees."""
    stock, fast = pair(Classifier().eval())
    input = randn(2, 3, 6, 6)
    with torch.inference_mode():
        expected, got = stock.features(input), fast.features(input)
    assert got.is_contiguous()
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("backend", OUR_BACKENDS)
def test_a_subclass_with_its_own_arguments(backend):
    inputs = randn(1, 8, 2, 5, 6), randn(1, 8, 2, 5, 6)
    with voxkern.backend(backend), torch.autocast(DEVICE, F16):
        assert_same(*pair(CausalConv3d(8, 8, 3)), *inputs, backends=[backend], tolerance=4e-3)


def test_a_subclass_with_its_own_arithmetic():
    assert_same(*pair(DoubledConv2d(3, 4, 3)), randn(1, 3, 5, 5))


def test_lazy_and_parametrised_layers():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3))
    model = voxkern.accelerate(nn.Sequential(nn.LazyConv2d(4, 3), normed).to(DEVICE))
    input = randn(1, 3, 7, 7)
    whole, *layers = voxkern.explain(model, input)
    assert "a lazy layer" in whole.reason
    assert [call.backend for call in layers] == ["triton"] * 2
    torch.testing.assert_close(model(input), voxkern.restore(model)(input))


def reload(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reload])
def test_a_copy_uses_its_own_weights(duplicate):
    stock, fast = pair(Classifier())
    twin = duplicate(fast)
    for parameter in fast.parameters():
        parameter.data.zero_()
    assert_same(stock, twin, randn(2, 3, 6, 6))
    assert_same(stock, voxkern.restore(twin), randn(2, 3, 6, 6), backends=["torch"])


def test_a_data_parallel_replica_uses_its_own_weights():
    stock, fast = pair(nn.Conv2d(3, 4, 3))
    replica = fast._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * fast.weight, 2 * fast.bias
    input = randn(1, 3, 5, 5)
    torch.testing.assert_close(replica(input), 2 * stock(input))


def test_restore_leaves_no_trace():
    def state(model):
        tensors = [(name, t.data_ptr(), t.stride()) for name, t in model.state_dict().items()]
        return tensors, [type(module) for module in model.modules()]

    model = Classifier().to(DEVICE)
    model.register_forward_hook(print)
    before, attributes = state(model), [set(vars(module)) for module in model.modules()]
    assert voxkern.accelerate(voxkern.accelerate(model)) is model
    assert state(model) == before
    assert voxkern.restore(model) is model
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert list(model._forward_hooks.values()) == [print]


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"Module.*function"):
        voxkern.accelerate(lambda input: input)


def test_the_whole_model_compiles():
    stock, fast = pair(Classifier().eval())
    torch.compiler.reset()
    fast.compile(backend="aot_eager", fullgraph=True)
    assert_same(stock, fast, randn(2, 3, 6, 6))


@pytest.mark.parametrize("code", ["arithmetic", "write through a view"])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_compiled_part_takes_activations(gradients, code):
    torch.compiler.reset()
    stock, fast = pair(Then(CODE[code]).requires_grad_(gradients))
    fast.code = torch.compile(fast.code, backend="aot_eager", fullgraph=True)
    for _ in range(2 - gradients):  # the first call finds that it must not record
        fast(randn(2, 3, 6, 7))
    assert_same(stock, fast, randn(2, 3, 6, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(stock, fast, randn(2, 3, 6, 7))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, input: torch.export.export(model, (input,)).module(),
        lambda model, input: torch.jit.trace(model, input),
        lambda model, input: torch.jit.script(model),
        lambda model, input: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "trace", "script", "fx"],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_exports_hold_pytorchs_ops(gradients, convert):
    stock, fast = pair(Classifier().eval().requires_grad_(gradients))
    with voxkern.backend("auto"):
        converted = convert(fast, randn(2, 3, 6, 6))
    input = randn(2, 3, 6, 6)
    torch.testing.assert_close(converted(input), stock(input))


NORMS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm3d(4, affine=True),
    "tracking instance": lambda: nn.InstanceNorm3d(4, track_running_stats=True),
    "batch": lambda: nn.BatchNorm3d(4),
    "averaging batch": lambda: nn.BatchNorm3d(4, momentum=None),
    "untracked batch": lambda: nn.BatchNorm3d(4, track_running_stats=False),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("marked", [False, True])
def test_norm_layers_keep_their_statistics(marked, name):
    model = nn.Sequential(nn.Conv3d(4, 4, 1) if marked else nn.Identity(), NORMS[name]())
    arrange = torch.clone if marked else channels_last
    for parameter in model.parameters():
        parameter.data.normal_()
    stock, fast = pair(model)
    for training in (True, True, False):
        input = arrange(randn(2, 4, 2, 3, 3))
        input.requires_grad_()
        expected, got = (network.train(training)(input) for network in (stock, fast))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_stride=True)
        torch.testing.assert_close(fast.state_dict(), stock.state_dict())
    calls = voxkern.explain(fast, input)
    if name == "averaging batch":  # it reads its counter on the host
        assert "Dynamo cannot capture it whole" in calls[0].reason
    else:
        assert [call.backend for call in calls if "norm" in call.op] == ["triton"]


def test_a_batch_norm_may_run_again_before_its_backward_pass():
    gradients, input = [], randn(2, 4, 3, 3).requires_grad_()
    for layer in pair(nn.BatchNorm2d(4)):
        output = layer.train()(input)
        with torch.no_grad():
            layer(2 * input)
        gradients.append(torch.autograd.grad(output.sin().sum(), input))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", NORMS)
def test_a_checkpoint_of_a_norm_layer_recomputes_under_another_backend(name):
    stock, fast = pair(NORMS[name]())
    input = randn(2, 4, 2, 3, 3).requires_grad_()
    losses = stock(input).sin().sum(), checkpoint(fast, input, use_reentrant=False).sin().sum()
    with voxkern.backend("torch"):
        torch.testing.assert_close(*(torch.autograd.grad(loss, input) for loss in losses))


@pytest.mark.parametrize("when", ["before", "after", "swapped"])
@pytest.mark.parametrize(
    ("kind", "method", "arguments"),
    [
        (nn.Conv3d, "_conv_forward", (4, 4, 1)),
        (nn.MaxPool3d, "forward", (2,)),
        (nn.GroupNorm, "forward", (2, 4)),
        (nn.InstanceNorm3d, "_apply_instance_norm", (4,)),
        (nn.BatchNorm3d, "forward", (4,)),
    ],
)
@torch.no_grad()
def test_a_patch_of_a_layers_class_counts(kind, method, arguments, when, monkeypatch):
    layer, input = kind(*arguments).to(DEVICE), randn(2, 4, 2, 2, 2)
    expected, original = -layer(input), getattr(kind, method)
    patch = functools.wraps(original)(lambda *given: -original(*given))
    if when != "before":
        voxkern.accelerate(layer)
    if when == "swapped":
        layer.__class__ = type("Swapped", (kind,), {method: patch})
    else:
        monkeypatch.setattr(kind, method, patch)
    torch.testing.assert_close(voxkern.accelerate(layer)(input), expected)


@pytest.mark.parametrize("part", ["", "features"])
def test_scripting_leaves_the_model_as_it_is(part):
    model = voxkern.accelerate(Classifier())
    before = list(model.modules())
    torch.jit.script(model.get_submodule(part))
    assert list(model.modules()) == before


@pytest.mark.cuda
@torch.no_grad()
def test_other_layers_do_not_stop_a_cuda_backend():
    models = pair(nn.Sequential(nn.Conv3d(8, 8, 3), nn.GroupNorm(2, 8), nn.MaxPool3d(2)).half())
    with voxkern.backend(CUDA):
        input = randn(1, 8, 4, 6, 6, dtype=F16)
        assert_same(*models, input, backends=[CUDA, "triton"], tolerance=1e-2)


def test_a_custom_function_gets_the_stock_layout_in_both_passes():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, input: input * 2)
        backward = staticmethod(lambda _, gradient: (gradient.view(-1) * 2).view_as(gradient))

    def first_gradient(model):
        model[1](Doubled.apply(model[0](input))).sum().backward()
        return model[0].weight.grad

    models, input = pair(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3))), randn(2, 3, 6, 6)
    torch.testing.assert_close(*map(first_gradient, models))


def test_an_image_is_pooled_as_an_unbatched_volume():
    assert_same(*pair(Then(lambda first, _: F.max_pool3d(first, 2))), randn(2, 3, 6, 6))


def test_del_frees_the_weights_at_once():
    model = voxkern.accelerate(Classifier().to(DEVICE).eval())
    gc.disable()
    try:
        with torch.no_grad():
            model(randn(2, 3, 6, 6))
        memory = weakref.ref(model.features[0].weight.untyped_storage())
        del model
        assert memory() is None
    finally:
        gc.enable()


def test_a_shallow_copy_has_its_own_settings():
    stock, fast = pair(nn.BatchNorm2d(3))
    assert_same(stock.eval(), copy.copy(fast).eval(), randn(2, 3, 6, 6))


def test_a_pickle_is_accelerated_in_another_process(tmp_path):
    torch.save(voxkern.accelerate(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())), tmp_path / "m.pt")
    code = f"""
import torch, voxkern
model = torch.load({str(tmp_path / "m.pt")!r}, weights_only=False).to({DEVICE!r})
with torch.no_grad(), voxkern.backend("triton"):
    print(voxkern.explain(model, torch.ones(1, 3, 5, 5, device={DEVICE!r}))[0].fused)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "relu\n"


def test_a_pickle_of_a_trained_model_names_one_function_of_ours():
    model = voxkern.accelerate(nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8))).to(DEVICE)
    with voxkern.backend("triton"):
        model(randn(1, 3, 5, 5)).sum().backward()
    names = [
        name for op, name, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"
    ]
    assert [name for name in names if "voxkern" in name] == ["voxkern accelerate"]


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, input, *, scale=2.0, **more):
        return self.conv(input) * scale

    @torch.no_grad()
    def decode(self, input):
        return self.conv(input).relu()


def test_other_instances_of_a_class_are_as_they_were():
    stock, fast = pair(Keywords())

    class Borrowing(nn.ModuleList):
        forward = nn.Sequential.forward

    input = randn(1, 3, 5, 5)
    torch.testing.assert_close(torch.fx.symbolic_trace(stock)(input, 3.0), fast(input, scale=3.0))
    torch.testing.assert_close(Borrowing([stock])(input), fast(input=input))
    assert voxkern.explain(fast.decode, input)[0].backend == "triton"
