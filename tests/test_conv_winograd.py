"""F(4x4, 3x3): its accuracy, its guard on fp16's range, and its slabs."""

import math
import random

import pytest
import torch
from guarded import loss, reruns
from support import (
    BF16,
    DEVICE,
    F16,
    H100,
    OTHER_GPUS,
    WINOGRAD_BACKENDS,
    assert_identical,
    channels_last,
    preferring,
    problem_of,
    randn,
    run_on,
    scattered,
    truth_of,
)

import voxkern
from voxkern.bench import accuracy
from voxkern.conv import forward
from voxkern.conv.cuda.hopper import winograd_products
from voxkern.conv.portable import winograd_gemm_plan as winograd_gemm
from voxkern.conv.select import select
from voxkern.conv.winograd import plan as winograd
from voxkern.norm.problem import Grouping
from voxkern.runtime import launch_plan
from voxkern.runtime.device import describe
from voxkern.runtime.tensor_meta import TensorMeta

GPU = DEVICE == "cuda"
CHANNELS = 128 if GPU else 32
every_backend = pytest.mark.parametrize("backend", WINOGRAD_BACKENDS)


@pytest.fixture(autouse=True)
def fresh_plans():
    forward._cached_plan.cache_clear()
    yield
    forward._cached_plan.cache_clear()
    winograd._slabs.cache_clear()


def run(backend, input, weight, bias=None, **options):
    """The result, and whether it is Winograd's own and not the direct kernel's."""
    with preferring("winograd_products", "winograd_gemm"), reruns() as has_rerun:
        result = run_on(backend, input, weight, bias, algorithm="winograd", **options)
    assert len(has_rerun) == 1
    return result, not has_rerun[0]


def layer(size=(3, 12, 16), images=1):
    input = channels_last(randn(images, CHANNELS, *size, dtype=BF16))
    return input, randn(CHANNELS, CHANNELS, *[3] * len(size), dtype=BF16)


@every_backend
@pytest.mark.parametrize("activated", [False, True])
@pytest.mark.parametrize("size", [(3, 12, 16), (21, 18)])
def test_its_error_is_at_most_half_more_than_the_direct_kernels(size, activated, backend):
    input, weight = layer(size)
    input = torch.nn.functional.silu(input) if activated else input
    result, is_winograd = run(backend, input, weight, padding=1)
    assert is_winograd
    assert 1.1 < loss(result, truth_of(input, weight, padding=1)) < 1.5


def random_call(draw):
    rank, most = draw.choice([2, 3, 3]), 40 if GPU else 9
    counts = [3, 8, 20, 24] + [64, 72, 136, 200, 256, 384] * GPU
    inputs, outputs, depth = *draw.choices(counts, k=2), draw.choice([1, 2, 3, 3, 5])
    size = [draw.randint(depth, depth + 2), draw.randint(3, most), draw.randint(3, most)][-rank:]
    modes = draw.choices(["zeros", "zeros", "replicate", "reflect"], k=rank)
    padding = [[min(draw.choice([0, 1, 1, 2]), n - 1) for _ in "ab"] for n in size]
    options = {"padding": padding, "padding_mode": modes}
    input = randn(draw.randint(1, 3), inputs, *size, dtype=BF16)
    weight = randn(outputs, inputs, *(depth, 3, 3)[-rank:], dtype=BF16)
    bias = randn(outputs, dtype=BF16) if draw.random() < 0.6 else None
    if rank == 3 and draw.random() < 0.4:
        options["earlier"] = torch.randn_like(input[:, :, : draw.randint(1, 2)])
    if draw.random() < 0.4:
        options["residual"] = torch.randn_like(truth_of(input, weight, **options), dtype=BF16)
    options["activation"] = draw.choice([None, None, "silu"])

    def laid_out(value):
        if not isinstance(value, torch.Tensor):
            return value
        return channels_last(value) if draw.random() < 0.5 else scattered(value, draw)

    return (laid_out(input), laid_out(weight), bias), {k: laid_out(v) for k, v in options.items()}


@every_backend
@pytest.mark.seeds(40, cpu=8)
def test_random_calls(seed, backend):
    operands, options = random_call(random.Random(seed))
    result, is_winograd = run(backend, *operands, **options)
    # A plane that reads only padding has zero products, which the guard takes for an underflow.
    reads_only_padding = max(options["padding"][0]) >= operands[1].shape[2]
    assert is_winograd or reads_only_padding or len(operands[1]) < 20  # a few may cancel by chance
    assert accuracy.measure(result, truth_of(*operands, **options)).is_within(
        accuracy.Error(2**-8, 2**-6)
    )
    assert result.stride() == run_on("triton", *operands, **options).stride()


@pytest.mark.parametrize(
    ("kernel", "tile"),
    [
        *(pytest.param(winograd_gemm, tile, marks=pytest.mark.gpu) for tile in winograd_gemm.TILES),
        *(
            pytest.param(winograd_products, tile, marks=pytest.mark.hopper)
            for tile in winograd_products.TILES
        ),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)).rpartition(".")[2],
)
@pytest.mark.usefixtures("guard_bands")
def test_every_tile_on_ragged_rows_and_channels(kernel, tile):
    shapes = (2, 136, 3, 45, 50), (584, 136, 3, 3, 3)
    input, weight = (channels_last(randn(*shape, dtype=BF16)) for shape in shapes)
    problem = problem_of(*shapes, bias=False, padding=1)
    (result,) = kernel.launches(problem, describe(input.device), tile)(input, weight, *[None] * 3)
    assert 1.1 < loss(result, truth_of(input, weight, padding=1)) < 1.5


@every_backend
@pytest.mark.parametrize(("windows", "filters"), [(7, 136), (18, 128), (7, 128)])
@pytest.mark.usefixtures("guard_bands")
def test_slabs_give_the_same_result(windows, filters, backend, monkeypatch):
    input, weight, bias = (
        randn(*shape, dtype=BF16) for shape in ((2, 8, 12, 10), (136, 8, 3, 3), (136,))
    )
    options = {"padding": 1, "residual": randn(2, 136, 12, 10, dtype=BF16)}
    whole, _ = run(backend, input, weight, bias, **options)
    forward._cached_plan.cache_clear()
    slab = {"windows": windows, "filters": filters}  # of 18 and 136
    winograd._slabs.cache_clear()
    monkeypatch.setattr(winograd, "fitting_slabs", lambda whole, _: [whole._replace(**slab)])
    result, is_winograd = run(backend, input, weight, bias, **options)
    assert is_winograd
    assert accuracy.measure(result, whole).is_within(accuracy.Error(1e-4, 2**-8))


SCALES = [1e-15, 1e-4, 1, 1e6, 1e15] if GPU else [1e-15, 1e15]


@every_backend
@pytest.mark.parametrize("of_input", SCALES)
@pytest.mark.parametrize("of_weight", SCALES)
def test_any_scale_stays_with_winograd(of_input, of_weight, backend):
    input, weight = layer((10, 12))
    input, weight = input * of_input, weight * of_weight
    result, is_winograd = run(backend, input, weight, padding=1)
    assert is_winograd
    assert loss(result, truth_of(input, weight, padding=1)) < 1.5


@every_backend
def test_filters_of_any_sizes_stay_with_winograd(backend):
    input, weight = layer((16, 20))
    weight *= torch.logspace(-15, 15, CHANNELS, device=DEVICE).view(-1, 1, 1, 1)
    weight[3] = 0
    result, is_winograd = run(backend, input, weight, padding=1)
    assert is_winograd
    assert not result[:, 3].any()
    truth = truth_of(input, weight, padding=1)
    assert max(loss(result[:, c], truth[:, c]) for c in range(CHANNELS) if c != 3) < 2


@every_backend
@pytest.mark.parametrize("factor", [30, 1e3, 1e6, 1e12] if GPU else [30, 1e12])
@pytest.mark.parametrize("pixel", [0, 2])  # the probes meet only the first
def test_one_huge_pixel_spoils_no_other_window(pixel, factor, backend):
    input, weight = layer((24, 24))
    input[..., 0, pixel] *= factor
    result, is_winograd = run(backend, input, weight, padding=1)
    assert factor > 30 or is_winograd
    assert loss(result[..., 4:], truth_of(input, weight, padding=1)[..., 4:]) < 1.5


@every_backend
@pytest.mark.parametrize("decades", [1, 3, 6, 12] if GPU else [1, 6])
@pytest.mark.parametrize("weights", ["plain", "inverse", "diagonal"])
def test_channels_of_very_different_sizes(weights, decades, backend):
    input, weight = layer((64, 80) if GPU else (16, 20))  # two channels may carry the whole error
    sizes = torch.logspace(-decades, decades, CHANNELS, device=DEVICE).view(-1, 1, 1)
    factors = {"plain": 1, "inverse": 1 / sizes}
    weight *= factors.get(weights, torch.eye(CHANNELS, device=DEVICE)[..., None, None])
    input *= sizes
    result, is_winograd = run(backend, input, weight, padding=1)
    assert decades > 1 or is_winograd
    truth = truth_of(input, weight, padding=1)
    each = truth.square().mean((0, 2, 3), keepdim=True).sqrt()  # so that every channel counts
    errors = [((found.double() - truth) / each).norm() for found in (result, truth.to(BF16))]
    assert errors[0] < 1.5 * errors[1]


@every_backend
@pytest.mark.parametrize("factor", [1e-3, 1e-5, 1e-8, 1e-20] if GPU else [1e-5])
def test_a_faint_image_beside_a_bright_one(factor, backend):
    input, weight = layer((12, 16), images=2)
    input[1] *= factor
    result, _ = run(backend, input, weight, padding=1)
    assert loss(result[1], truth_of(input, weight, padding=1)[1]) < 1.5


@every_backend
@pytest.mark.parametrize("mean", [3, 12, 100])
def test_where_filters_cancel_a_large_mean_the_direct_kernel_runs(mean, backend):
    input, weight = (randn(1, CHANNELS, 18, 18) + mean).to(BF16), layer((3, 3))[1]
    weight[:, 1::2] = -weight[:, ::2]
    result, is_winograd = run(backend, input, weight)
    assert is_winograd == (mean == 3)
    assert loss(result, truth_of(input, weight)) < 2


@every_backend
@pytest.mark.parametrize("mean", [3, 128])
def test_other_filters_do_not_hide_those_that_cancel_a_large_mean(mean, backend):
    input, weight = (randn(1, CHANNELS, 18, 18) + mean).to(BF16), layer((3, 3))[1]
    cancelling = torch.randperm(CHANNELS)[: CHANNELS // 2]
    weight[cancelling] -= weight[cancelling].flip(2, 3)
    result, is_winograd = run(backend, input, weight)
    assert is_winograd == (mean == 3)
    assert loss(result[:, cancelling], truth_of(input, weight)[:, cancelling]) < 2


@every_backend
@pytest.mark.parametrize("factor", [30, 1e2, 1e3, 1e4] if GPU else [30, 1e3])
def test_a_large_flat_channel_under_filters_that_sum_to_zero(factor, backend):
    input, weight = layer((18, 18))
    input[:, 0], weight[:, 0] = factor, torch.tensor([-1.0, 0, 1])
    result, _ = run(backend, input, weight)
    assert accuracy.measure(result, truth_of(input, weight)).rms < 2**-7


@every_backend
@pytest.mark.parametrize("factor", [3, 10, 1e2, 1e4] if GPU else [10, 1e4])
def test_large_taps_that_meet_only_padding(factor, backend):
    input, weight = layer((1, 40))
    weight[:, :, 0] *= factor
    result, _ = run(backend, input, weight, padding=1)
    assert accuracy.measure(result, truth_of(input, weight, padding=1)).rms < 2**-7


@every_backend
@pytest.mark.parametrize("beside", ["a border", "a filter"])
def test_large_outputs_beside_it_do_not_hide_a_cancellation(beside, backend):
    input, weight = layer((18, 18))
    input[:, 0], weight[:, 0] = 1e4, torch.tensor([-1.0, 0, 1])
    if beside == "a filter":
        weight[0, 0] = 1
    padding, small = int(beside == "a border"), (0, slice(1, None), slice(4, 12), slice(4, 12))
    result, _ = run(backend, input, weight, padding=padding)
    assert loss(result[small], truth_of(input, weight, padding=padding)[small]) < 1.5


@every_backend
def test_a_huge_bias_in_one_channel_does_not_hide_a_cancellation(backend):
    input, weight = layer((18, 18))
    input[:, 0], weight[:, 0] = 1e4, torch.tensor([-1.0, 0, 1])
    operands = input, weight[:8], torch.tensor([-1e6, *[0] * 7], device=DEVICE, dtype=BF16)
    result, _ = run(backend, *operands, activation="relu")
    assert accuracy.measure(result, truth_of(*operands, activation="relu")).rms < 2**-8


@every_backend
def test_a_blank_region_under_a_bias_stays_with_winograd(backend):
    input, weight = layer((12, 24))
    input[..., 10:] = 0
    bias = randn(CHANNELS, dtype=BF16).abs() + 1
    result, is_winograd = run(backend, input, weight, bias, padding=1)
    assert is_winograd
    assert (result[..., 12:] == bias.view(-1, 1, 1)).all()


@every_backend
@pytest.mark.parametrize("name", ["bias", "residual"])
def test_a_bias_or_a_residual_that_cancels_the_products(name, backend):
    input, weight = layer((18, 18))
    input, weight = input + 100, weight.abs()
    plain = truth_of(input, weight)
    added = {name: -(plain.mean((0, 2, 3)) if name == "bias" else plain * 0.99).to(BF16)}
    result, _ = run(backend, input, weight, **added)
    assert accuracy.measure(result, truth_of(input, weight, **added)).rms < 2**-8


@every_backend
@pytest.mark.parametrize("filters", [16, CHANNELS + 9])
def test_flat_windows_stay_with_winograd(filters, backend):
    input = randn(40, CHANNELS, 1, 1, dtype=BF16).expand(-1, -1, 6, 6)
    _, is_winograd = run(backend, input, randn(filters, CHANNELS, 3, 3, dtype=BF16))
    assert is_winograd


@pytest.mark.huge
@every_backend
def test_past_two_to_the_31_elements_it_stays_with_winograd(backend):
    """A wrong address could set the flag, and the direct kernel would then hide the fault."""
    plane, weight = layer((1, 64, 64))
    input = channels_last(plane.expand(2**31 // plane.numel() + 1, -1, -1, -1, -1))
    result, is_winograd = run(backend, input, weight, padding=1)
    assert is_winograd
    assert loss(result[-1:], truth_of(plane, weight, padding=1)) < 1.5


@pytest.mark.parametrize("faint", [slice(1), slice(0, None, 2)], ids=["border", "even columns"])
def test_the_probes_find_the_bright_part_of_a_volume(faint):
    column = torch.ones(256, dtype=BF16, device=DEVICE)
    column[faint] = 1e-6
    input, weight = (
        column.expand(1, 3, 256, 256, 256),
        channels_last(randn(8, 3, 3, 3, 3, dtype=BF16)),
    )
    problem = problem_of(input.shape, weight.shape, bias=False)._replace(input=TensorMeta.of(input))
    launch, buffers = winograd_gemm.launches(problem, describe(input.device)).steps[0]
    plan = launch_plan.LaunchPlan("triton", *launch.tensors[1:])
    plan.add(launch, plan.output(buffers[0].layout), *plan.inputs)
    (probes,) = plan(input, None, weight, None)
    assert probes.view(3, -1)[2].max().int().view(torch.float32) == 1


@every_backend
@pytest.mark.parametrize("last", [0, 1])
def test_the_probes_read_both_parts_of_a_cat_and_nothing_beyond(last, backend):
    first, weight = layer((2, 6, 6))
    room = torch.full((2, 2, 6, 6, 8), math.nan, dtype=BF16, device=DEVICE)
    input = room[:1].movedim(-1, 1).normal_().mul_(last)
    weight = channels_last(torch.cat([weight, weight[:, :8]], 1))
    problem = problem_of(input.shape, weight.shape, bias=False, padding=1)
    problem = problem._replace(earlier=TensorMeta.of(first), joins_channels=True)
    plan = select(problem._replace(algorithm="winograd"), describe(input.device), backend)
    with reruns() as has_rerun:
        (result,) = plan(input, weight, None, first, None)
    assert has_rerun == [False]
    assert loss(result, truth_of(torch.cat([first, input], 1), weight, padding=1)) < 1.7


@every_backend
@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("operand", [0, 1])
def test_an_infinity_or_a_nan_reaches_the_outputs_that_it_would_have(operand, value, backend):
    operands = layer((9, 10))
    operands[operand][0, 5, -1, -1] = value
    result, is_winograd = run(backend, *operands)
    assert not is_winograd
    assert_identical(result, run_on("triton", *operands))
    assert not result.isfinite().all()


@every_backend
@pytest.mark.parametrize(
    ("of_input", "of_weight"), [(1e36, 1), (1e-20, 1e-19), (1e-38, 1e30), (0, 1)]
)
def test_the_ends_of_the_range(of_input, of_weight, backend):
    input, weight = layer((8, 8))
    input, weight = input * of_input, weight * of_weight
    result, direct = (
        run(backend, input, weight)[0].double(),
        run_on("triton", input, weight).double(),
    )
    assert (result - direct).abs().max() <= 2**-5 * direct.abs().max()


def test_gradients_are_the_direct_layers():
    operands = [each.requires_grad_() for each in layer((6, 6))]
    gradient = randn(1, CHANNELS, 4, 4, dtype=BF16)
    found = [
        torch.autograd.grad(run_on("triton", *operands, algorithm=name), operands, gradient)
        for name in ("direct", "winograd")
    ]
    assert_identical(*found)


def test_a_compiled_call_keeps_its_algorithm():
    def call(input, weight):
        return voxkern.conv2d(input, weight, algorithm="winograd")

    operands = layer((8, 8))
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    with voxkern.backend("triton"):
        results = compiled(*operands), call(*operands), voxkern.conv2d(*operands)
    assert torch.equal(*results[:2])
    assert not torch.equal(*results[1:])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"algorithm": "fft"}, ValueError, "'direct' or 'winograd', but got 'fft'"),
        ({"dtype": F16}, RuntimeError, "only in bfloat16, but got torch.float16"),
        (
            {"weight": (8, 8, 3, 5)},
            RuntimeError,
            r"3x3 filter, but weight has shape \(8, 8, 3, 5\)",
        ),
        ({"stride": (1, 2)}, RuntimeError, "needs stride=1, but got stride=2"),
        ({"dilation": 2}, RuntimeError, "needs dilation=1"),
        ({"upsample": 2}, RuntimeError, "needs upsample=1"),
        ({"weight": (8, 4, 3, 3), "groups": 2}, RuntimeError, "needs groups=1"),
    ],
)
def test_layers_that_it_cannot_take(change, error, message):
    options = {"algorithm": "winograd", "dtype": BF16, "weight": (8, 8, 3, 3)} | change
    dtype, weight = options.pop("dtype"), options.pop("weight")
    with pytest.raises(error, match=message):
        voxkern.conv2d(randn(1, 8, 9, 9, dtype=dtype), randn(*weight, dtype=dtype), **options)


@pytest.mark.parametrize("gpu", [H100, *OTHER_GPUS], ids=lambda gpu: gpu.architecture)
def test_it_is_chosen_only_when_asked_for_and_keeps_the_promise_on_scratch(gpu):
    draw = random.Random(0)
    for _ in range(12):
        inputs, outputs = draw.choices([20, 96, 256, 1024, 4096], k=2)
        size = draw.choice([(1, 720, 1280), (17, 128, 128), (5, 15, 26), (300, 4, 4)])
        shapes = (draw.choice([1, 3]), inputs, *size), (outputs, inputs, 3, 3, 3)
        problem = problem_of(*shapes, last=draw.random() < 0.5, padding=1)
        assert "winograd" not in getattr(select(problem, gpu, "auto"), "kernel", "")
        problem = problem._replace(algorithm="winograd", grouping=draw.choice([None, Grouping(4)]))
        plan = select(problem, gpu, "auto")
        assert plan.family == "winograd"
        copies = sum(each.nbytes for each in (*problem[:3], problem.output()))
        assert plan.scratch_bytes <= copies + 256 * 2**20
