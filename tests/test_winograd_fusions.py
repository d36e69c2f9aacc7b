"""F(4x4, 3x3) in a model: what its transforms fuse, and what happens when its guard hands over."""

import pytest
import torch
import torch.nn.functional as F
from guarded import always, loss, reruns
from recorded import CHANNELS, explained, pair
from support import (
    BF16,
    DEVICE,
    H100,
    WINOGRAD_BACKENDS,
    assert_identical,
    channels_last,
    problem_of,
    randn,
    truth_of,
)
from test_conv_epilogue import assert_statistics_of
from torch import nn
from triton.runtime import interpreter

import voxkern
from voxkern.conv.portable import winograd_gemm_plan
from voxkern.conv.select import select
from voxkern.conv.winograd import plan as winograd
from voxkern.norm.problem import Grouping
from voxkern.pointwise.problem import Instruction, Prologue
from voxkern.runtime.device import describe

pytestmark = pytest.mark.usefixtures("guard_bands")
VOLUME, IMAGE = (2, CHANNELS, 4, 5, 7), (2, CHANNELS, 9, 10)


@pytest.fixture
def always_winograd():
    with always("winograd_products", "winograd_gemm"):
        yield


def rms_norm(model, x):
    return F.silu(F.normalize(x, dim=1) * 4 * model.per_channel(model.gain))


def causal(model, x):
    normed = rms_norm(model, x)
    earlier = torch.cat([x[:, :, :2], normed], 2)
    return model.unpadded(F.pad(earlier, (1, 1, 1, 1, 0, 0))), normed[:, :, -2:].clone()


def with_all_its_planes_kept(model, x):
    normed = rms_norm(model, x)
    return model.second(normed), normed[:, :, 1:].clone()


def with_kept_planes_that_a_layer_reads(model, x):
    normed = rms_norm(model, x)
    return model.second(normed), model.second(normed[:, :, -1:].tanh())


def group_norm(model, x):
    return F.silu(F.group_norm(x, 4, model.gain, model.bias))


def shuffled(model, x):
    if x.dim() == 4:
        return F.pixel_shuffle(model.widening(x), 2) + F.interpolate(x, scale_factor=2.0)
    x = model.widening(x).unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 6, 3).flatten(5)
    return x.flip(0).flatten(2, 3)


# For each guarded layer, the ops that it fuses.
BLOCKS = {
    "an activation": (lambda m, x: m.second(F.mish(x)), ["mish"]),
    "a group norm": (lambda m, x: m.second(group_norm(m, x)) + x, ["add group_norm silu"]),
    "an RMS norm": (lambda m, x: m.second(rms_norm(m, x)), ["normalize mul silu"]),
    "zeros, which stay zero": (lambda m, x: m.unpadded(F.pad(x.exp(), (2, 1, 0, 2))), ["pad exp"]),
    "reflection": (
        lambda m, x: m.unpadded(F.pad(rms_norm(m, x), (1, 1) * (x.dim() - 2), "reflect")),
        ["pad normalize mul silu"],
    ),
    "an RMS norm between two layers": (
        lambda m, x: m.second(rms_norm(m, m.first(x) + x)),
        ["add statistics", "normalize mul silu"],
    ),
    "a mask of pixels": (lambda m, x: m.second(x * x[:1, :1]), ["mul"]),
    "two whole operands": (lambda m, x: m.second(x * m.pointwise(x)), [""]),
    "a result with another reader": (lambda m, x: (m.second(y := F.silu(x)), y + 1), [""]),
    "a gain": (
        lambda m, x: F.relu(m.second(x) * m.per_channel(m.gain) + m.per_channel(m.bias)),
        ["mul add relu"],
    ),
    "a cat of channels": (lambda m, x: m.joining(torch.cat([x, x.abs()], 1)), ["cat"]),
}
CASES = [
    *(pytest.param(*block, VOLUME, id=name) for name, block in BLOCKS.items()),
    *(pytest.param(*BLOCKS[name], IMAGE, id=f"{name} in 2D") for name in list(BLOCKS)[1:3]),
    pytest.param(shuffled, ["shuffle"], VOLUME, id="a shuffle"),
    pytest.param(shuffled, ["shuffle add"], IMAGE, id="a shuffle in 2D"),
    pytest.param(causal, ["pad cat normalize mul silu"], VOLUME, id="a cache"),
    pytest.param(with_all_its_planes_kept, [""], VOLUME, id="a large cache"),
    pytest.param(with_kept_planes_that_a_layer_reads, ["normalize mul silu", "tanh"], VOLUME),
]


def results_of(code, input, backend):
    """Ours, stock's and the truth, each as a tuple, with the fusions and the reruns."""

    def after_a_layer(model, x):
        model.kept = model.pointwise(x)  # or that layer's epilogue could take an RMS norm
        return code(model, model.kept)

    stock, fast = pair(after_a_layer, input.dim() - 2, BF16)
    with reruns() as has_rerun:
        result, calls = explained(fast, input, backend=backend)
    results = result, stock(input), stock.double()(input.double())
    fused = [call.fused for call in calls if call.kernel.startswith("winograd")]
    return *(each if isinstance(each, tuple) else (each,) for each in results), fused, has_rerun


@pytest.mark.usefixtures("always_winograd")
@pytest.mark.parametrize("backend", WINOGRAD_BACKENDS)
@pytest.mark.parametrize(("code", "expected", "shape"), CASES)
def test_what_its_transforms_fuse(code, expected, shape, backend):
    input = channels_last(randn(*shape, dtype=BF16))
    *results, fused, has_rerun = results_of(code, input, backend)
    assert (fused, any(has_rerun)) == (expected, False)
    for ours, stock, truth in zip(*results, strict=True):
        assert loss(ours, truth) < 1.7 * loss(stock, truth)


@pytest.mark.usefixtures("always_winograd")
@pytest.mark.parametrize("backend", WINOGRAD_BACKENDS)
@pytest.mark.parametrize("code", [causal, BLOCKS["an activation"][0], shuffled])
def test_a_rerun_has_the_same_fusions(code, backend):
    input = randn(*VOLUME, dtype=BF16)
    input[1, 3, 1, 2, 3] = torch.nan
    *results, fused, has_rerun = results_of(code, input, backend)
    assert fused[0]
    assert has_rerun == [True]
    for ours, stock, truth in zip(*results, strict=True):
        assert torch.equal(ours.isnan(), stock.isnan())
        assert loss(ours.nan_to_num(), truth.nan_to_num()) < 1.2 * loss(
            stock.nan_to_num(), truth.nan_to_num()
        )


@pytest.mark.usefixtures("always_winograd")
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_the_scale_is_that_of_the_prologues_result(size):
    input = channels_last(randn(*IMAGE, dtype=BF16))
    (ours,), (stock,), (truth,), fused, has_rerun = results_of(
        lambda m, x: F.conv2d(x.abs() * size, m.second.weight), input, "triton"
    )
    assert (fused, has_rerun) == (["abs mul"], [False])
    assert loss(ours, truth) < 1.7 * loss(stock, truth)


@pytest.mark.usefixtures("always_winograd")
@pytest.mark.parametrize("backend", WINOGRAD_BACKENDS)
def test_a_rerun_leaves_the_models_input_as_it_was(backend):
    stock, fast = pair(lambda m, x: m.second(rms_norm(m, x)), 3, BF16)
    for input in randn(*VOLUME, dtype=BF16), channels_last(randn(*VOLUME, dtype=BF16)):
        input[0, 3, 1, 2, 3] = torch.nan
        before = input.clone()
        with reruns() as has_rerun:
            result, calls = explained(fast, input, backend=backend)
        assert (has_rerun, calls[-1].fused) == ([True], "normalize mul silu")
        assert_identical(input, before)
        torch.testing.assert_close(result, stock(input), rtol=0.02, atol=0.02, equal_nan=True)


@pytest.mark.parametrize("last", [False, True])
def test_a_prologue_keeps_the_promise_on_scratch(last):
    problem = problem_of((1, 512, 16, 256, 256), (256, 512, 3, 3, 3), last=last, padding=1)
    silu = Prologue((), (), (Instruction("operand", (0,)), Instruction("silu", (0,))))
    plan = select(problem._replace(algorithm="any", prologue=silu), H100, "auto")
    copies = sum(each.nbytes for each in (*problem[:3], problem.output()))
    assert plan.scratch_bytes <= copies + 256 * 2**20


def convert_float(values, source, target, _):
    """The interpreter's own truncates to bf16."""
    if target.is_bf16():
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    return torch.tensor(values).view(BF16).float().numpy()


def in_slabs(windows, spike, monkeypatch, filters=248, **sums):
    """Tiles of four windows reach into two images, of six windows each."""
    shapes = (3, 8, 2, 7, 10), (filters, 8, 1, 3, 3)
    input, weight = (channels_last(randn(*shape, dtype=BF16)) for shape in shapes)
    input[1, :, 1, 3, 1] *= spike
    bias = randn(filters, dtype=BF16) + 20
    problem = problem_of(*shapes, padding=(0, 1, 1))._replace(**sums)
    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    slab = {"windows": windows, "filters": min(filters, 128)}
    monkeypatch.setattr(winograd, "fitting_slabs", lambda whole, _: [whole._replace(**slab)])
    monkeypatch.setattr(winograd, "_slabs", winograd._slabs.__wrapped__)
    with reruns() as has_rerun:
        plan = winograd_gemm_plan.launches(problem, describe(input.device))
        result, found = plan(input, weight, bias, None, None)
    assert has_rerun == [spike > 1]
    assert loss(result, truth_of(input, weight, bias, padding=(0, 1, 1))) < 1.5
    return result, found


@pytest.mark.parametrize(("windows", "spike"), [(18, 1), (8, 1), (18, 1e9)])
def test_the_next_norms_statistics(windows, spike, monkeypatch):
    assert_statistics_of(*in_slabs(windows, spike, monkeypatch, grouping=Grouping(4)), 4)


@pytest.mark.parametrize(("filters", "spike"), [(248, 1), (248, 1e9), (8, 1), (3, 1)])
def test_each_pixels_sum_of_squares(filters, spike, monkeypatch):
    result, found = in_slabs(8, spike, monkeypatch, filters, sums_squares=True)
    expected = result.double().square().sum(1, keepdim=True)
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.usefixtures("always_winograd")
@pytest.mark.parametrize("way", ["accelerate", "compile"])
@pytest.mark.parametrize("trains", [False, True])
def test_only_inference_takes_it(trains, way):
    layers = nn.Conv2d(16, 16, 3), nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 3)
    model = nn.Sequential(*layers).to(DEVICE, BF16)
    fast = (
        voxkern.accelerate(model)
        if way == "accelerate"
        else torch.compile(model, backend="voxkern")
    )
    with torch.set_grad_enabled(trains), voxkern.backend("triton"), reruns() as guarded:
        fast(randn(*IMAGE, dtype=BF16))
    assert guarded == ([] if trains else [False, False])


@pytest.mark.parametrize(
    ("input", "filters", "expected"),
    [
        ((1, 512, 11, 64, 64), 512, "winograd 128x256"),
        ((1, 96, 6, 480, 832), 96, "winograd halo_fp16 F(4,3)"),
        ((1, 384, 3, 60, 104), 384, "halo_conv"),  # one plane
        ((1, 32, 66, 128, 128), 32, "halo_conv"),
        ((1, 1024, 4, 8, 8), 1024, "im2col_conv"),  # the weight is most of the traffic
    ],
)
def test_what_the_cost_model_picks_on_an_h100(input, filters, expected):
    problem = problem_of(input, (filters, input[1], 3, 3, 3), padding=(0, 1, 1))
    assert select(problem._replace(algorithm="any"), H100, "auto").kernel.startswith(expected)
