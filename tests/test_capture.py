"""What Dynamo alone would get wrong: a model that it captures still does what its code says."""

import copy
import gc
import itertools
import random
import weakref
from collections import UserList
from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
import unets
from monai.data import MetaTensor
from recorded import CHANNELS, Body
from support import BF16, DEVICE, randn
from test_training import SHAPE, assert_same_step, pair, step
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint
from unets import loss_of

import voxkern
from voxkern.runtime.launch_plan import LaunchPlan


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.norm.register_forward_hook(lambda *call: 2 * call[2]),
        lambda block: block.all_modules.__setitem__(2, nn.Tanh()),
        lambda block: nn.utils.parametrizations.weight_norm(block.conv),
        lambda block: setattr(block.norm, "eps", 0.5),
        lambda block: setattr(block.conv, "padding", (0, 2, 2)),
    ],
)
def test_a_change_after_the_first_step_counts(change):
    stock, fast = (model.encoder.stages[0][0].convs[0] for model in pair(unets.plain))
    assert_same_step(stock, fast, randn(*SHAPE))
    change(stock), change(fast)
    assert {call.backend for call in assert_same_step(stock, fast, randn(*SHAPE))} == {"triton"}


@pytest.mark.parametrize(
    ("owner", "name"),
    [(nn.LeakyReLU, "forward"), (F, "conv3d"), (F, "leaky_relu"), (torch, "instance_norm")],
)
def test_a_patch_after_the_first_step_counts(owner, name, monkeypatch):
    stock, fast = (model.encoder.stages[0][0].convs[0] for model in pair(unets.plain))
    assert_same_step(stock, fast, randn(*SHAPE))
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: function(*args, **options).sin())
    assert_same_step(stock, fast, randn(*SHAPE))


def test_twelve_models_are_all_captured_in_both_modes():
    models = [pair(unets.monai_blocks)[1] for _ in range(12)]
    for training, model in itertools.product((True, False, True), models):
        with voxkern.backend("triton"):
            calls = voxkern.explain(model.train(training), randn(2, 1, 2, 2, 2))
        assert [call.fused for call in calls if "norm" in call.op] == ["relu", "gelu"]


def test_one_graph_serves_all_later_sizes():
    stock, fast = pair(unets.segresnet)
    for size in (4, 6):
        assert_same_step(stock, fast, randn(1, 1, size, size + 2, size + 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        calls = assert_same_step(stock, fast, randn(1, 1, 4, 12, 6))
    assert {call.backend for call in calls} == {"triton"}


def test_a_monai_batch_goes_in_and_comes_out():
    (stock, fast), input = pair(unets.tutorial), MetaTensor(randn(*SHAPE), meta={"name": "brain"})
    assert {call.backend for call in assert_same_step(stock, fast, input)} == {"triton"}
    with voxkern.backend("triton"):
        output = fast(input)
    assert (type(output), output.meta["name"]) == (MetaTensor, "brain")


def test_a_stored_activation_has_its_gradient():
    """As for a class activation map."""
    maps = []
    for model in pair(unets.plain):
        kept = []
        model.encoder.stages[0].register_forward_hook(lambda *call, kept=kept: kept.append(call[2]))
        with voxkern.backend("triton"):
            torch.manual_seed(1)
            maps.append(torch.autograd.grad(loss_of(model(randn(*SHAPE))), kept))
    torch.testing.assert_close(*maps, rtol=1e-3, atol=1e-5, check_stride=True)


def test_an_output_with_no_loss_leaves_its_layer_without_gradients():
    three = {"n_stages": 3, "features_per_stage": (8,) * 3, "kernel_sizes": 3, "strides": (1, 2, 1)}
    models, input = pair(unets.plain, **three), randn(*SHAPE)
    for model in models:
        with voxkern.backend("triton"):
            loss_of(model(input)[0]).backward()
    gradients = [[parameter.grad for parameter in model.parameters()] for model in models]
    assert any(gradient is None for gradient in gradients[0])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_del_frees_the_weights_of_a_trained_model():
    model = pair(unets.monai_blocks)[1]
    with voxkern.backend("triton"):
        step(model, randn(*SHAPE))
    memory = weakref.ref(model[0].conv.weight.untyped_storage())
    gc.disable()
    try:
        del model
        assert memory() is None
    finally:
        gc.enable()


def test_what_dynamo_cannot_capture_runs_as_stock_around_captured_parts(capsys):
    class Talking(nn.Sequential):
        def forward(self, input):
            print("once")
            return super().forward(input)

    calls = assert_same_step(*pair(lambda: Talking(unets.monai_blocks())), randn(*SHAPE))
    assert capsys.readouterr().out == "once\n" * 2
    assert (calls[0].op, "Dynamo cannot capture it" in calls[0].reason) == ("Talking", True)
    assert [call.fused for call in calls if call.op.endswith("norm")] == ["relu", "gelu"]


def image():
    return randn(2, CHANNELS, 3, 4)


def one_step(model):
    output = model(image())
    loss_of(output).backward()
    return output


def as_stock(code, use=one_step, **attributes):
    """Returns `explain`'s reasons, once `use` has given stock's results and gradients."""
    stock, found, calls = Body(code, rank=2).to(DEVICE).requires_grad_(), [], ()
    vars(stock).update(attributes)
    for model in (copy.deepcopy(stock), voxkern.accelerate(stock)):
        torch.manual_seed(1)
        with voxkern.backend("triton"):
            calls = voxkern.explain(lambda model=model: found.append([use(model)]))
        found[-1] += [each.grad for each in model.parameters()], torch.rand(1, device=DEVICE)
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    return "".join(call.reason for call in calls)


def block(model, x):
    return F.relu(F.group_norm(model.first(x), 2)).sigmoid()


def three_steps(model):
    return [one_step(model) for _ in range(3)]


def test_the_models_own_generator_advances():
    def code(model, x):
        return block(model, x) * model.dice.uniform(0, 1)

    assert as_stock(code, three_steps, dice=random.Random(0))


def test_lazy_layers_draw_stocks_weights():
    def use(model):
        model.first, model.second = (nn.LazyConv2d(CHANNELS, 1, device=DEVICE) for _ in range(2))
        return model(image())

    as_stock(lambda model, x: model.second(model.first(x)), use)


def test_a_global_hook_after_the_first_step_sees_every_module():
    def use(model):
        seen = []
        model(image())
        with nn.modules.module.register_module_forward_hook(lambda *call: seen.append(call[2])):
            model(image())
        return seen

    assert "a global hook" in as_stock(block, use)


def test_an_ops_error_can_be_caught():
    def code(model, x):
        try:
            torch.linalg.cholesky(-torch.eye(2, device=x.device))
        except torch.linalg.LinAlgError:
            x = -x
        return block(model, x)

    assert "may catch an op's error" in as_stock(code)


@contextmanager
def tolerant(kind):
    try:  # noqa: SIM105
        yield
    except kind:
        pass


class Swallowing(suppress):
    def __exit__(self, *_):
        return True


@pytest.mark.parametrize("catching", [suppress, tolerant, Swallowing])
def test_an_ops_error_can_be_suppressed(catching):
    def code(model, x):
        with catching(torch.linalg.LinAlgError):
            torch.linalg.cholesky(-torch.eye(2, device=x.device))
        return block(model, x)

    assert as_stock(code)


@pytest.mark.parametrize("clause", ["except RuntimeError", "except"])
def test_an_error_can_be_caught_by_code_with_no_source(clause):
    scope = {"torch": torch, "block": block}
    attempt = f"try: torch.linalg.cholesky(-x[..., :3].abs())\n {clause}: pass"
    exec(f"def code(model, x):\n {attempt}\n return block(model, x)", scope)
    assert "may catch an op's error" in as_stock(scope["code"])


def test_a_context_manager_that_catches_nothing_is_captured():
    @contextmanager
    def doubling(model):
        yield 2

    def code(model, x):
        with doubling(model) as factor, nullcontext():
            return block(model, x) * factor

    assert not as_stock(code)


def test_a_sequence_that_catches_its_own_end_is_captured():
    assert not as_stock(lambda model, x: block(model, x) * sum(model.few), few=UserList([1, 2]))


@pytest.mark.parametrize(
    "code",
    [
        block,
        lambda model, x: model.first(x)[:, :, 1:3, 1:3].contiguous().sin(),
        lambda model, x: model.first(x).transpose(2, 3).contiguous().sin(),
        lambda model, x: model.first(x).flatten(2).sin(),
        lambda model, x: model.first(x).unsqueeze(1).sin(),
        lambda model, x: model.first(x)[0, :2].sin(),
    ],
)
def test_the_callers_saved_tensor_hooks_get_tensors_like_stocks(code):
    def pack(tensor):
        tensor.max()  # as a hook that compresses would
        return tensor.detach().view(-1), tensor.shape

    def use(model):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda flat: flat[0].view(flat[1])):
            loss_of(model(image())).backward()

    assert not as_stock(code, use)


def test_attention_under_the_callers_hooks():
    def code(model, x):
        tokens = model.first(x).flatten(2).mT.contiguous().unflatten(2, (2, -1)).transpose(1, 2)
        mask = x.new_zeros(12, 16)[:, :12]
        return F.scaled_dot_product_attention(tokens, tokens, tokens, mask)

    def use(model):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            return one_step(model)

    as_stock(code, use)


@pytest.mark.parametrize(
    "pool", [lambda x: F.avg_pool2d(x, 31, 1, 15), lambda x: F.avg_pool1d(x.flatten(2), 3, 1, 1)]
)
def test_an_average_that_we_leave_gets_stocks_layout(pool):
    """On CUDA, PyTorch's channels-last backward pass ignores the padding."""

    def use(model):
        pooled = model(image())
        waiting = [pooled.grad_fn]
        while "AvgPool" not in waiting[0].name():
            waiting = waiting[1:] + [each for each, _ in waiting[0].next_functions if each]
        assert waiting[0]._saved_self.is_contiguous()
        loss_of(pooled).backward()

    as_stock(lambda model, x: pool(model.first(x)).sin(), use)


@pytest.mark.parametrize(
    "repeat",
    [
        lambda x: torch.stack([F.interpolate(x, scale_factor=2)] * 2, 1),
        lambda x: F.interpolate(x, scale_factor=2) * x.new_ones(2, 1, 1, 1, 1),
        lambda x: F.interpolate(torch.stack([x], 2), scale_factor=(2, 1, 3)),
        lambda x: x.repeat_interleave(41, 3),
        lambda x: F.interpolate(x, scale_factor=2).repeat_interleave(3, 2),
    ],
)
def test_repeated_pixels(repeat):
    assert not as_stock(lambda model, x: repeat(model.first(x)).sin())


@pytest.mark.parametrize("inplace", [False, True])
def test_dropping_channels_needs_no_change_of_layout(inplace):
    def copies(p):
        def code(model, x):
            return model.second(F.dropout2d(model.first(x), p, True, inplace))

        as_stock(code)
        model = voxkern.accelerate(Body(code, rank=2).to(DEVICE).requires_grad_())
        with voxkern.backend("triton"):
            return [call.op for call in voxkern.explain(model, image())].count("copy")

    assert copies(0.5) == copies(0.0)


def test_an_error_leaves_the_callers_modes_as_they_were():
    def code(model, x):
        with torch.no_grad(), torch.autocast(x.device.type, BF16):
            return torch.linalg.cholesky(-model.first(x).float().abs()[..., :3])

    def use(model):
        with pytest.raises(torch.linalg.LinAlgError):
            model(image())
        return torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE)

    assert "capture" not in as_stock(code, use)


def test_an_assertion_stays_one():
    def code(model, x):
        assert (x > 0).all()
        return block(model, x)

    with voxkern.backend("triton"), pytest.raises(AssertionError):
        voxkern.accelerate(Body(code, rank=2).to(DEVICE))(image())


def test_a_branch_with_no_loss_is_never_reached():
    def code(model, x):
        shared = block(model, x)
        unused = model.joining(torch.cat([shared, model.second(x)], 1))
        return unused, model.pointwise(shared)

    def use(model):
        model.joining.weight.register_hook(torch.clone)
        loss_of(model(image())[1]).backward()

    assert not as_stock(code, use)


def test_a_batch_of_gradients():
    def use(model):
        input = image().requires_grad_()
        output = model(input)
        (found,) = torch.autograd.grad(
            output, input, randn(2, *output.shape), is_grads_batched=True
        )
        return found.view(-1)

    as_stock(lambda model, x: model.second(F.interpolate(block(model, x), scale_factor=2.0)), use)


@pytest.mark.parametrize("asks", [False, True])
def test_only_what_comes_from_a_monai_tensor_is_one(asks):
    def code(model, x, seen):
        seen.append(model.gain * 2)
        return block(model, x) * (1 + (asks and is_monais(x)))

    def is_monais(x):
        return isinstance(x, MetaTensor)

    def use(model):
        output = model(MetaTensor(image()), seen := [])
        return output.as_tensor(), [type(each) is torch.Tensor for each in seen]

    assert ("MetaTensor" in as_stock(code, use)) == asks


@pytest.mark.parametrize("kind", [nn.InstanceNorm2d, nn.BatchNorm2d])
@pytest.mark.parametrize(
    "after",
    [
        lambda _, x: x,
        lambda _, x: F.relu(x),
        lambda model, x: F.prelu(x, model.gain),
        lambda model, x: x * model.gain.view(-1, 1, 1),
        lambda model, x: x + model.first(torch.ones_like(x)),
    ],
)
def test_running_statistics_at_the_end_of_a_checkpoint(kind, after):
    def use(model):
        model.norm = kind(CHANNELS, track_running_stats=True, device=DEVICE)
        checkpoint(model, image(), use_reentrant=False).sin().mean().backward()
        return model.norm.running_mean, model.norm.running_var

    assert not as_stock(lambda model, x: after(model, model.norm(model.first(x))), use)


def test_running_statistics_of_a_checkpointed_norm_that_we_leave():
    def statistics(op):
        running = torch.zeros(CHANNELS, device=DEVICE), torch.ones(CHANNELS, device=DEVICE)
        with voxkern.backend("torch"):
            checkpoint(lambda x: op(x, *running), input, use_reentrant=False).sin().sum().backward()
        return running

    input = image().requires_grad_()
    torch.testing.assert_close(statistics(voxkern.instance_norm), statistics(F.instance_norm))


def test_a_checkpoint_of_a_module_that_needs_ever_new_graphs(monkeypatch):
    monkeypatch.setattr("voxkern.capture.training._MAX_GRAPHS", 2)

    def use(model):
        for names in ("abc", "de"):
            losses = [checkpoint(model, image(), name, use_reentrant=False) for name in names]
            loss_of(losses).backward()

    assert "needed 3 graphs" in as_stock(lambda m, x, name: block(m, x) * ord(name) / 99, use)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_recomputation_that_takes_another_route_raises(hooked):
    model = voxkern.accelerate(Body(block, rank=2).to(DEVICE))
    with voxkern.backend("triton"):
        loss = loss_of(checkpoint(model, image(), use_reentrant=False))
        if hooked:
            model.first.register_full_backward_hook(lambda *_: None)
        with pytest.raises(CheckpointError) if hooked else nullcontext():
            loss.backward()
    assert (model.first.weight.grad is None) == hooked


def test_a_steps_kernels_start_compiling_before_any_runs(monkeypatch):
    begun, ran, late = set(), set(), []
    run = LaunchPlan.__call__
    monkeypatch.setattr(LaunchPlan, "begin_compiling", lambda plan: begun.add(plan.kernel))

    def checked(plan, *operands):
        ran.add(plan.kernel)
        late.extend([plan.kernel] * (plan.kernel not in begun))
        return run(plan, *operands)

    monkeypatch.setattr(LaunchPlan, "__call__", checked)
    with voxkern.backend("triton"):
        step(pair(unets.tutorial)[1], randn(3, 1, 4, 6, 4))
    assert len(ran) > 5
    assert not late
