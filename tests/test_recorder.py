"""What the recorder promises a model's code, rule by rule."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from recorded import CHANNELS, as_stock, explained, pair, with_endless_compiles
from support import BF16, DEVICE, F16, randn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import voxkern
from voxkern.capture import recorder, stretch
from voxkern.capture.calls import translation
from voxkern.fusion import convolution
from voxkern.fusion.program import Program
from voxkern.runtime.backend import Fallback

SHAPE = 2, CHANNELS, 2, 3, 4


@pytest.fixture(autouse=True, params=[0, recorder._SMALL], ids=["large", "small"])
def tensor_size(request, monkeypatch):
    monkeypatch.setattr(recorder, "_SMALL", request.param)


def test_the_models_own_tensor_is_read_at_its_line():
    def code(model, x):
        x = x.clone()
        memory = torch.from_dlpack(x)  # writes through it leave no version
        hidden = model.first(x) + x
        with torch._C.DisableTorchFunction():
            memory.zero_()
        return hidden

    as_stock(code, randn(*SHAPE))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: setattr(weight, "data", 2 * weight),
        lambda weight: torch.mul(weight, 2, out=weight),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: torch.nn.init.constant_(weight, 0.01),
        lambda weight: torch.utils.swap_tensors(weight, torch.nn.Parameter(2 * weight, False)),
    ],
)
def test_a_write_to_a_parameter_comes_after_its_reads(write):
    def code(model, x):
        hidden = model.second(model.first(x))
        write(model.second.weight)
        return model.second(hidden)

    as_stock(code, randn(*SHAPE))


def test_a_parameter_that_changes_unseen_is_an_error():
    def code(model, x):
        hidden = model.second(model.first(x))
        with ThreadPoolExecutor() as other:
            other.submit(model.second.weight.zero_).result()
        return hidden

    with pytest.raises(RuntimeError, match=r"parameter of shape \(16, 16, 3, 3, 3\) was changed"):
        explained(pair(code)[1], randn(*SHAPE))


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_deferred_outlives_the_call(fails):
    def code(model, x):
        hidden = model.first(x)
        hidden.note = "mine"
        model.kept = lambda: views  # in a closure, which no walk of containers would find
        views = hidden, hidden[:, 1:], hidden.clone()
        if fails:
            raise KeyError

    input, models = randn(*SHAPE), pair(code)
    for model in models:
        with pytest.raises(KeyError) if fails else contextlib.nullcontext():
            explained(model, input)
    expected, (hidden, part, clone) = (model.kept() for model in models)
    assert {type(hidden), type(part), type(clone)} == {torch.Tensor}
    torch.testing.assert_close(
        (hidden, part, clone), expected, check_stride=True, atol=1e-4, rtol=0
    )
    assert (vars(hidden), part._base is hidden) == ({"note": "mine"}, True)
    hidden.zero_()
    assert (part.any(), clone.any()) == (False, True)


def test_a_failed_kernel_raises_its_own_error_and_the_next_call_works():
    stock, fast = pair(lambda model, x: model.second(model.first(x).relu()))
    input = randn(*SHAPE)
    failure = mock.patch.object(Program, "run", side_effect=torch.OutOfMemoryError)
    with failure, pytest.raises(torch.OutOfMemoryError):
        explained(fast, input)
    torch.testing.assert_close(explained(fast, input)[0], stock(input), rtol=1e-4, atol=1e-4)


def test_raw_memory_is_right_or_a_clear_error():
    def code(model, x):
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.utils.dlpack.to_dlpack(model.first(x))
        return torch.from_dlpack(model.first(x)), torch.tensor(model.first(x).tolist()).to(x)

    _, fast = pair(code)
    input = randn(*SHAPE)
    for result in explained(fast, input)[0]:
        torch.testing.assert_close(result, fast.first(input), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "bad",
    [
        lambda model, x: model.joining(x),
        lambda model, x: x + x[:, :3],
        lambda model, x: x.transpose(1, 2).view(-1),
        lambda model, x: F.group_norm(x, 3),
        lambda model, x: F.pad(x, (9,) * 6, "reflect"),
        lambda model, x: torch.cat([x, x[0]]),
        lambda model, x: x.mean(7),
        lambda model, x: model.second(x.half()),
        lambda model, x: x[:, :1].add_(x),
    ],
)
def test_a_bad_argument_raises_stocks_error_at_its_line(bad):
    errors = []

    def code(model, x):
        hidden = model.first(x)
        with pytest.raises((RuntimeError, IndexError, ValueError)) as error:
            bad(model, hidden)
        errors.append((error.type, str(error.value)))
        return hidden

    as_stock(code, randn(*SHAPE))
    assert errors[0] == errors[1]


def test_each_call_has_the_state_of_its_own_line():
    def code(model, x):
        hidden = model.first(x)
        with torch.autocast(DEVICE, F16):
            narrow = model.second(hidden)
        with torch.inference_mode():
            inferred = hidden.relu()
        with voxkern.backend("torch"):
            return narrow, inferred, model.pointwise(hidden)

    calls = as_stock(code, randn(*SHAPE), tolerance=1e-2)
    convs = [(call.backend, call.operands[-7:]) for call in calls if call.op == "conv3d"]
    assert convs == [("triton", "float32"), ("triton", "float16"), ("torch", "float32")]
    results, _ = explained(pair(code)[1], randn(*SHAPE))
    assert [result.is_inference() for result in results] == [False, True, False]


class Scaled(torch.autograd.Function):
    forward = staticmethod(lambda _, x, scale: x * scale.detach())
    backward = staticmethod(lambda _, gradient: (None, gradient.sum()))


@pytest.mark.parametrize("scaled", [torch.mul, Scaled.apply])
def test_a_frozen_model_keeps_gradients_that_begin_inside_it(scaled):
    def code(model, x):
        scale = torch.ones((), device=DEVICE, requires_grad=True)
        return torch.autograd.grad(model.second(scaled(model.first(x), scale)).sum(), scale)

    as_stock(code, randn(*SHAPE), tolerance=1e-3)


@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
@pytest.mark.parametrize("inside", [False, True])
def test_another_mode_sees_the_stock_calls(inside, kind):
    class Log(kind):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen[-1].append(getattr(function, "__name__", ""))
            return function(*args, **(kwargs or {}))

        __torch_dispatch__ = __torch_function__

    def code(model, x):
        hidden = model.first(x)
        with Log() if inside else contextlib.nullcontext():
            return model.second(hidden.relu())

    seen, input, results = [], randn(*SHAPE), []
    for model in pair(code):
        seen.append([])
        around = contextlib.nullcontext() if inside else Log()
        with voxkern.backend("triton"), torch.no_grad(), around:
            results.append(model(input))
    assert seen[0] == seen[1]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def doubled(owner, name):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **options: 2 * function(*args, **options))


def calls_patched_functions(model, x):
    x = F.group_norm(F.silu(model.first(x)), 2).sigmoid()
    return 1 - F.relu(x.norm(dim=1), inplace=True) * (x > 0).float().unique().sum()


PATCHED = {
    "torch.nn.functional.silu": (F, "silu"),
    "torch.Tensor.sigmoid": (torch.Tensor, "sigmoid"),
    "torch.Tensor.norm": (torch.Tensor, "norm"),
    "torch.Tensor.__rsub__": (torch.Tensor, "__rsub__"),
    "torch.Tensor.unique": (torch.Tensor, "unique"),
}
BEHIND = [(torch, "group_norm"), (torch, "relu_"), (torch._C._nn, "silu"), (torch, "norm")]


@pytest.mark.parametrize("name", PATCHED)
def test_a_patched_function_runs_once(name):
    (stock, fast), input = pair(calls_patched_functions), randn(*SHAPE)
    with doubled(*PATCHED[name]):
        result, calls = explained(fast, input)
        torch.testing.assert_close(result, stock(input))
    assert calls[0].reason == f"{name} is patched"


@pytest.mark.parametrize(("owner", "name"), [*PATCHED.values(), *BEHIND])
def test_a_function_that_the_call_itself_patches_runs_once(owner, name):
    def code(model, x):
        with doubled(owner, name):
            return calls_patched_functions(model, x)

    as_stock(code, randn(*SHAPE))


@pytest.mark.parametrize(("owner", "name"), BEHIND)
def test_a_patch_behind_a_known_function_is_not_skipped(owner, name):
    with doubled(owner, name):
        as_stock(calls_patched_functions, randn(*SHAPE))


class Doubler:
    def silu(self, x, inplace=False, stock=F.silu):
        return 2 * stock(x)


@pytest.mark.parametrize("during", [False, True])
@pytest.mark.parametrize(
    "patch",
    [
        (F, "silu", Doubler().silu),
        (F, "silu", torch.no_grad()(Doubler().silu)),
        (torch.Tensor, "sigmoid", partialmethod(lambda x, f: 2 * f(x), torch.Tensor.sigmoid)),
    ],
    ids=["bound", "decorated", "partial"],
)
def test_a_patch_that_is_no_plain_function_runs_once(patch, during):
    def code(model, x):
        with mock.patch.object(*patch) if during else nullcontext():
            return calls_patched_functions(model, x)

    (stock, fast), input = pair(code), randn(*SHAPE)
    with nullcontext() if during else mock.patch.object(*patch):
        torch.testing.assert_close(explained(fast, input)[0], stock(input), rtol=1e-4, atol=1e-4)


def test_one_patch_for_two_functions_during_a_call_is_an_error():
    def code(model, x):
        patch = Doubler().silu
        with mock.patch.multiple(F, silu=patch, relu=patch):
            return F.silu(model.first(x))

    with pytest.raises(RuntimeError, match="one patch has replaced relu and silu"):
        explained(pair(code)[1], randn(*SHAPE))


def test_another_op_under_a_known_name_is_not_translated_as_that(monkeypatch):
    monkeypatch.setattr(translation, "KNOWN", {})
    translation.translates("relu silu", SimpleNamespace(relu=F.relu, silu=F.relu))(print)
    assert [known.name for known in translation.KNOWN.values()] == ["relu"]


def test_what_is_left_to_pytorch_skips_patches(monkeypatch):
    def code(model, x):
        with doubled(F, "conv3d"), doubled(F, "pad"):
            padded = F.pad(model.first(x), (1,) * 6, "reflect")
            return padded.cumsum(1).sum() + model.second(x).cumsum(1)

    monkeypatch.setattr(convolution, "_select", lambda *_: Fallback("cuDNN is faster"))
    monkeypatch.setattr(convolution, "_best_offer", lambda *_: None)
    (stock, fast), input = pair(code), randn(1, CHANNELS, 3, 3, 5)
    result, calls = explained(fast, input)
    stretch.plan.cache_clear()
    torch.testing.assert_close(result, stock(input), rtol=1e-4, atol=1e-4)
    assert [call.backend for call in calls if call.op in ("conv3d", "pad")] == ["torch"] * 3


@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), torch.Tensor.cpu])
def test_a_copy_to_the_host_runs_the_waiting_layers(wait):
    def code(model, x):
        hidden = model.second(model.first(x).relu())
        wait(x)
        return hidden, run.call_count

    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        assert explained(pair(code)[1], randn(*SHAPE))[0][1] == run.call_count - 1 > 0


def in_another_thread(model, x):
    with ThreadPoolExecutor() as other:
        return other.submit(lambda: x.flip(1) + x).result()


def update_after_a_read(model, x):
    mean, variance = model.bias.clone(), model.gain.clone()
    plain = torch.arange(2.0 * len(mean), device=x.device).view(2, -1)
    read = x + mean.view(-1, *[1] * (x.dim() - 2))
    voxkern.batch_norm(plain, mean, variance, training=True)
    return read


FOREIGN = {
    "vmap": lambda model, x: torch.vmap(lambda row: row.view(-1).relu())(x),
    "script": lambda model, x: torch.jit.trace(torch.sigmoid, torch.ones(1))(x).view(-1),
    "thread": in_another_thread,
    "subclass": lambda model, x: x.as_subclass(torch.Tensor).zero_() + x,
    "parameter": lambda model, x: torch.nn.Parameter(x, False).data,
    "our op": lambda model, x: voxkern.group_norm(x, 2) + voxkern.mean(x, 1, True),
    "our update": update_after_a_read,
    "checkpoint": lambda model, x: torch.utils.checkpoint.checkpoint(
        model.second, x, use_reentrant=False
    ),
    "comparison": lambda model, x: x if x != "Rep" and not x == None else None,  # noqa: E711, SIM201
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", FOREIGN)
def test_code_that_the_mode_cannot_see(name):
    as_stock(lambda model, x: FOREIGN[name](model, model.first(x)), randn(*SHAPE))


def test_a_default_device_does_not_stop_it():
    with torch.device(DEVICE):
        assert as_stock(lambda model, x: model.first(x).relu(), randn(*SHAPE))


def test_a_monai_batch_comes_out_as_stock_returns_it():
    def code(model, x):
        hidden = F.instance_norm(model.first(x)).relu()
        return model.second(hidden), hidden.affine, hidden[1]

    input = MetaTensor(randn(*SHAPE), 2 * torch.eye(4).repeat(2, 1, 1), {"name": ["a", "b"]})
    input.is_batch = True
    stock, fast = pair(code)
    (output, affine, image), calls = explained(fast, input)
    expected = stock(input)
    assert [call.backend for call in calls if call.op == "conv3d"] == ["triton"] * 2
    torch.testing.assert_close((output, affine, image), expected, rtol=1e-4, atol=1e-4)
    assert (type(output), output.is_batch, output.meta["name"]) == (MetaTensor, True, ["a", "b"])
    assert (type(image), image.is_batch, image.meta["name"]) == (MetaTensor, False, "b")


def test_threads_share_a_model():
    stock, fast = pair(lambda model, x: model.second(F.silu(model.first(x))) + x)
    inputs, start = [randn(*SHAPE) for _ in range(4)], threading.Barrier(4)

    def run(input):
        start.wait()
        return explained(fast, input)

    with ThreadPoolExecutor(4) as threads:
        for input, (result, calls) in zip(inputs, threads.map(run, inputs), strict=True):
            torch.testing.assert_close(result, stock(input), rtol=1e-4, atol=1e-4)
            assert {call.backend for call in calls} == {"triton"}


def test_a_second_call_plans_nothing_and_gives_the_same_bits():
    def code(model, x):
        for _ in range(7):
            x = x + model.second(F.group_norm(model.first(x), 2))
        return x

    fast, input = pair(code)[1], randn(1, *SHAPE[1:])
    first, _ = explained(fast, input)
    planned = stretch.plan.cache_info().misses
    assert torch.equal(explained(fast, input)[0], first)
    assert stretch.plan.cache_info().misses == planned


def test_recording_goes_on_while_kernels_compile(monkeypatch):
    events = with_endless_compiles(monkeypatch)

    def code(model, x):
        x = F.max_pool3d(x, 1)
        events.clear()
        for _ in range(10):
            x = x + model.second(model.first(x).relu())
        return x

    stock, fast = pair(code)
    input = randn(1, *SHAPE[1:])
    expected = stock(input)
    torch.testing.assert_close(explained(fast, input)[0], expected, rtol=1e-4, atol=1e-4)
    assert events == sorted(events)  # every program had begun compiling before the first ran
    assert events.count("compile") > 2


def test_a_long_chain_with_no_convolution():
    def code(model, x):
        x = model.first(x)
        for _ in range(400):
            x = (x + 0.01).tanh()
        return x

    as_stock(code, randn(1, CHANNELS, 1, 2, 2))


@pytest.mark.gpu
def test_weights_that_another_stream_refills():
    def code(model, x):
        side, zeros = torch.cuda.Stream(), torch.zeros_like(model.second.weight)
        torch.cuda._sleep(10**8)
        hidden = model.second(model.first(x).relu())
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            model.second.weight.copy_(zeros)
        return hidden

    as_stock(code, randn(*SHAPE))


@pytest.mark.gpu
def test_inside_a_cuda_graph():
    stock, fast = pair(lambda m, x: m.second(F.silu(F.group_norm(m.first(x), 2))) + x, dtype=BF16)
    input, graph = randn(*SHAPE, dtype=BF16), torch.cuda.CUDAGraph()
    fast(input), stock(input)
    with torch.cuda.graph(graph):
        output = fast(input)
    for _ in range(3):
        input.normal_()
        graph.replay()
        assert torch.equal(output, fast(input))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_that_has_fused_its_kernels():
    gate = torch.jit.trace(lambda x: x * (x + 1).sigmoid(), randn(*SHAPE))
    for _ in range(5):
        as_stock(lambda model, x: gate(model.first(x)), randn(*SHAPE))


def test_a_model_that_the_first_release_pickled():
    path = Path(__file__).with_name("data") / "accelerated-model-9d9e7a3.pt"
    stored = torch.load(path, DEVICE, weights_only=False)
    with torch.no_grad():
        for _ in range(2):
            result, calls = explained(stored["model"], stored["input"])
            torch.testing.assert_close(result, stored["output"], rtol=1e-4, atol=1e-4)
    assert any(call.fused for call in calls)
    assert not any("forward" in vars(module) for module in stored["model"].modules())


@pytest.mark.gpu
def test_a_cuda_graph_that_the_call_itself_captures():
    def code(model, x):
        hidden = model.first(x)
        model.second(hidden.relu()).cpu()  # compiles the kernels
        with torch.cuda.graph(graph):
            output = model.second(hidden.relu())
        return hidden, output

    graph, (stock, fast) = torch.cuda.CUDAGraph(), pair(code)
    (hidden, output), _ = explained(fast, randn(*SHAPE))
    hidden.normal_()
    graph.replay()
    torch.testing.assert_close(output, stock.second(hidden.relu()), rtol=1e-4, atol=1e-4)


def test_forward_mode_gradients_that_begin_inside_it():
    def code(model, x):
        hidden = model.first(x)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(hidden, torch.ones_like(x))
            return forward_ad.unpack_dual(model.second(dual) + dual).tangent

    as_stock(code, randn(*SHAPE))


def test_monai_metadata_is_that_of_its_line():
    def code(model, x):
        first, second = model.first(x), model.second(x)
        x.meta["later"], second.affine = True, 3 * torch.eye(4)
        return first, second, model.first(x.as_tensor()).type_as(x)

    first, second, third = explained(pair(code)[1], MetaTensor(randn(*SHAPE)))[0]
    assert ("later" in first.meta, second.affine[0, 0], type(third)) == (False, 3, MetaTensor)


def test_a_frozen_models_views_take_gradients_later():
    def code(model, x):
        hidden = model.first(x)
        return hidden.flatten(2).transpose(1, 2), hidden.detach()

    tokens, detached = explained(pair(code)[1], randn(*SHAPE))[0]
    position = torch.zeros(CHANNELS, device=DEVICE, requires_grad=True)
    tokens += position
    assert torch.autograd.grad(tokens.sum(), position)[0].tolist() == [48] * CHANNELS
    assert not detached.detach_().requires_grad


def test_a_child_that_holds_its_parent():
    _, fast = pair(lambda model, x: model.first(x))
    fast.second.parent = fast
    with torch.no_grad():
        assert explained(fast, randn(*SHAPE))[1][0].backend == "triton"


@pytest.mark.parametrize(
    "mark", [lambda x: x.requires_grad_(), lambda x: setattr(x, "requires_grad", True)]
)
def test_a_flag_that_another_thread_sets_stays_with_its_tensor(mark):
    def code(model, x):
        marked = model.first(x)
        with ThreadPoolExecutor() as other:
            other.submit(mark, marked).result()
        flags = [marked.requires_grad]
        del marked
        return flags + [model.first(x).requires_grad for _ in range(9)]

    as_stock(code, randn(*SHAPE))


def test_a_placeholder_in_a_cycle_may_be_collected_at_any_time():
    def code(model, x):
        cycle = [F.pad(x, (0, 0))]
        cycle.append(cycle)
        return x

    (_, fast), input, usual = pair(code), randn(*SHAPE), gc.get_threshold()
    try:
        with voxkern.backend("triton"):
            for allocations in range(1, 60):
                gc.collect(0)
                gc.set_threshold(allocations, 10**6)
                assert fast(input) is input
    finally:
        gc.set_threshold(*usual)


def test_parameters_named_like_builtins():
    class Model(torch.nn.Module):
        def forward(self, x, *rest, dict=None, tuple=None, getattr=None, isinstance=None, **others):
            return x, rest, others

    assert voxkern.accelerate(Model())(1, 2, dict=3, other=4) == (1, (2,), {"other": 4})


WAITS = {
    "stream": lambda: torch.cuda.current_stream().synchronize(),
    "event": lambda: torch.cuda.current_stream().record_event().synchronize(),
    "device": torch.cuda.synchronize,
    "accelerator": torch.accelerator.synchronize,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", WAITS)
def test_a_wait_comes_after_the_layers_before_it(name):
    def code(model, x):
        hidden = model.second(model.first(x).relu())
        WAITS[name]()
        memory.fill_(0)  # no mode sees whose memory this is
        return hidden

    (stock, fast), input = pair(code), randn(*SHAPE)
    memory = stock.second.weight.untyped_storage()
    expected = stock(input)
    memory = fast.second.weight.untyped_storage()
    result, calls = explained(fast, input)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    assert [call.backend for call in calls if call.op == "conv3d"] == ["triton"] * 2


@pytest.mark.gpu
def test_a_result_has_memory_of_the_stream_that_made_it():
    def code(model, x):
        hidden = model.first(x)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.ones(1, device=DEVICE)
        return hidden

    address = explained(pair(code)[1], randn(*SHAPE))[0].data_ptr()
    (segment,) = (
        each
        for each in torch.cuda.memory_snapshot()
        if 0 <= address - each["address"] < each["total_size"]
    )
    assert segment["stream"] == torch.cuda.current_stream().cuda_stream
