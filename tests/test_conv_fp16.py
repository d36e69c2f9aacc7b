"""halo_fp16.cu: Winograd along depth for bf16, and fp32 narrowed to fp16, under their guard."""

import math
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from guarded import loss, reruns
from support import (
    BF16,
    DEVICE,
    F32,
    H100,
    assert_identical,
    channels_last,
    problem_of,
    randn,
    scattered,
    truth_of,
)
from test_conv_epilogue import assert_statistics_of

from voxkern.conv.cuda.hopper import halo_conv, halo_fp16
from voxkern.conv.problem import RmsNorm
from voxkern.conv.select import select
from voxkern.conv.winograd.depth import matrices
from voxkern.norm.problem import Grouping
from voxkern.runtime.activation import SILU
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta

pytestmark = pytest.mark.usefixtures("guard_bands")
every_tile = pytest.mark.parametrize("tile", halo_fp16.TILES, ids=str)
ONE_OF_EACH = list({tile.planes: tile for tile in reversed(halo_fp16.TILES)}.values())
every_window = pytest.mark.parametrize("tile", ONE_OF_EACH, ids=str)


def dtype_of(tile):
    return F32 if tile.planes == 1 else BF16


def problem_for(input, weight, bias=None, earlier=None, residual=None, **options):
    problem = problem_of(input.shape, weight.shape, input.dtype, tf32=input.dtype == F32, **options)
    given = {
        "input": input,
        "weight": weight,
        "bias": bias,
        "earlier": earlier,
        "residual": residual,
    }
    layouts = {name: None if each is None else TensorMeta.of(each) for name, each in given.items()}
    return problem._replace(**layouts, algorithm="any")


def run(tile, input, weight, bias=None, earlier=None, residual=None, fused=None, **options):
    """Its results, the direct kernel's, and whether the guard handed over to that."""
    operands = input, weight, bias, earlier, residual
    problem = problem_for(*operands, **options)._replace(**fused or {})
    assert halo_fp16.unsupported(problem, H100) is None
    with reruns() as found:
        results = halo_fp16.launches(problem, H100, tile)(*operands)
    (has_rerun,) = found
    return results, halo_conv.launches(problem, H100)(*operands)[0], has_rerun


def error_ratio(result, direct, truth):
    scale = truth.abs().max()
    ours, theirs = (((each.double() - truth) / scale).norm() for each in (result, direct))
    return (ours / theirs).item()


def layer(tile, size=(6, 20, 28), images=1, channels=96):
    dtype = dtype_of(tile)
    input = channels_last(randn(images, channels, *size, dtype=dtype))
    return input, randn(tile.out_channels, channels, 3, 3, 3, dtype=dtype)


def ratio_on(tile, input, weight, where=..., **options):
    (result,), direct, has_rerun = run(tile, input, weight, padding=1, **options)
    truth = truth_of(input, weight, padding=1, **options)
    return error_ratio(result[where], direct[where], truth[where]), has_rerun


@pytest.mark.parametrize("planes", [2, 3, 4])
def test_the_matrices_convolve(planes):
    draw, (mix, inner, edge, weight) = numpy.random.default_rng(0), matrices(planes)
    input, taps = draw.normal(size=planes + 2), draw.normal(size=3)
    mix, points = numpy.reshape(mix, (planes, -1)), numpy.reshape(weight, (-1, 3)) @ taps
    products = numpy.reshape(inner, (planes, -1)) @ input[1:-1] * points[:planes]
    ones = numpy.eye(planes)
    output = (numpy.tril(mix, -1) + ones) @ (numpy.triu(mix, 1) + ones) @ products
    output[0] += edge @ input[:-1] * points[-2]
    output[-1] += edge @ input[1:] * points[-1]
    numpy.testing.assert_allclose(output, numpy.correlate(input, taps))
    assert numpy.linalg.norm(numpy.reshape(weight, (-1, 3)), axis=1).max() * 2**14 < 65504


@every_window
def test_the_weights_points_lie_as_the_kernel_reads_them(tile):
    input, weight = layer(tile, (2, 3, 4), channels=40)
    weight, bias = channels_last(weight[:24]), randn(24)
    steps = halo_fp16.launches(problem_for(input, weight, bias, padding=1), H100, tile).steps
    probes = torch.ones(3, 64, dtype=torch.float64, device=DEVICE)
    probes[2] = input.abs().max().float().view(torch.int32)
    launch, buffers = next(step for step in steps if step[0].name == "transform_taps")
    plan = LaunchPlan("triton", *launch.tensors[4:])
    plan.add(launch, *(plan.output(buffer.layout) for buffer in buffers[:4]), *plan.inputs)
    points, restoring, input_scale, failed = plan(weight, bias, probes)
    run = 16 // input.element_size()  # neighbouring filters go to one lane's columns
    order = torch.arange(tile.out_channels).view(-1, run // 2, 4, 2).transpose(1, 2).flatten()
    factors, biases = restoring.view(-1, 2)[order].T
    assert (failed.item(), biases.tolist()) == (
        0,
        F.pad(bias, (0, tile.out_channels - 24)).tolist(),
    )

    rows = order.to(DEVICE)[:, None]
    vectors = points.view(-1, 9, tile.out_channels, 4, 8)[
        :, :, rows, torch.arange(4, device=DEVICE) ^ rows // 2 % 4
    ]
    if tile.planes == 1:
        vectors = vectors.unflatten(-1, (2, 4)).transpose(-3, -2)
    inner = 2 * tile.planes * (tile.planes > 1)  # in two steps of channels
    swept = (
        vectors[:inner].unflatten(0, (2, inner // 2)).transpose(0, 1),
        vectors[inner:].unflatten(0, (-1, 2)),
    )
    found = torch.cat(swept).flatten(4).permute(3, 1, 4, 0, 2).flatten(1, 2).double()
    found *= (factors * input_scale).view(-1, 1, 1, 1)
    matrix = matrices(tile.planes).weight if tile.planes > 1 else torch.eye(3).tolist()
    expected = torch.tensor(matrix, device=DEVICE).double().view(-1, 3) @ weight.double().flatten(3)
    expected = F.pad(expected, (0, 0, 0, 0, 0, 24, 0, tile.out_channels - 24))
    torch.testing.assert_close(found, expected, rtol=2**-10, atol=1e-6)


@pytest.mark.hopper
@every_tile
@pytest.mark.parametrize("activated", [False, True])
def test_its_error_over_several_waves_of_ragged_tiles(tile, activated):
    input, _ = layer(tile, (7, 61, 75), images=3, channels=72)
    weight = randn(tile.out_channels + 24, 72, 3, 3, 3, dtype=input.dtype)
    ratio, has_rerun = ratio_on(tile, F.silu(input) if activated else input, weight)
    assert not has_rerun
    assert 0.95 < ratio < (1.01 if tile.planes == 1 else 1.15)


@pytest.mark.hopper
@pytest.mark.seeds(48)
def test_random_calls(seed):
    draw = random.Random(seed)
    tile = halo_fp16.TILES[seed % len(halo_fp16.TILES)]
    dtype, depth = dtype_of(tile), draw.choice([1, 2, 3, 5]) if tile.planes == 1 else 3
    inputs, outputs = draw.choices([3, 8, 20, 32, 72, 96, 136, 200], k=2)
    size = [draw.randint(depth, 11), draw.randint(3, 40), draw.randint(3, 40)]
    in_plane = draw.choice(["zeros", "zeros", "replicate", "reflect"])
    modes = [draw.choice(["zeros", "replicate", "reflect"]), in_plane, in_plane]
    padding = [[min(draw.choice([0, 1, 1, 2]), n - 1) for _ in "ab"] for n in size]
    padding[1:] = (
        [[min(each, 1) for each in sides] for sides in padding[1:]]
        if in_plane == "reflect"
        else padding[1:]
    )
    options = {"padding": padding, "padding_mode": modes}
    input = randn(draw.randint(1, 3), inputs, *size, dtype=dtype)
    weight = randn(outputs, inputs, depth, 3, 3, dtype=dtype)
    bias = randn(outputs, dtype=dtype) if draw.random() < 0.6 else None
    if draw.random() < 0.4:
        options["earlier"] = torch.randn_like(input[:, :, : draw.randint(1, 2)])
    if draw.random() < 0.4:
        options["residual"] = torch.randn_like(truth_of(input, weight, **options), dtype=dtype)

    def laid_out(value):
        if not isinstance(value, torch.Tensor):
            return value
        return channels_last(value) if draw.random() < 0.5 else scattered(value, draw)

    options = {name: laid_out(value) for name, value in options.items()}
    (result,), direct, has_rerun = run(tile, laid_out(input), laid_out(weight), bias, **options)
    assert not has_rerun or (bias is None and max(padding[0]) >= depth)  # a plane of zeros
    assert error_ratio(result, direct, truth_of(input, weight, bias, **options)) < 1.3
    assert result.stride() == direct.stride()


@pytest.mark.hopper
@every_window
@pytest.mark.parametrize("fusion", ["rms_norm", "gain", "shuffle", "cat"])
def test_the_direct_kernels_fusions(fusion, tile):
    input, weight = layer(tile, (5, 17, 21), images=2, channels=64)
    per_channel = [randn(tile.out_channels) for _ in range(2)]
    layouts = list(map(TensorMeta.of, per_channel))
    operands = [input, weight, per_channel[0], None, None]
    if fusion == "shuffle":
        operands[1:3] = torch.cat([weight, -weight]), None
    if fusion == "cat":
        operands[3], operands[0] = map(channels_last, input.chunk(2, 1))
    fused = {
        "rms_norm": {"rms_norm": RmsNorm(1e-6), "activation": SILU, "gain": layouts[0]},
        "gain": {"gain": layouts[0], "shift": layouts[1], "activation": SILU},
        "shuffle": {"shuffle": (1, 2, 1)},
        "cat": {"joins_channels": True},
    }[fusion]
    problem = problem_for(*operands, padding=1)._replace(**fused)
    operands += per_channel[: len(problem.operands) - 5]
    with reruns() as found:
        (result,) = halo_fp16.launches(problem, H100, tile)(*operands)
    (direct,) = halo_conv.launches(problem, H100)(*operands)
    assert found == [False]
    assert (result - direct).float().norm() < (
        1e-5 if tile.planes == 1 else 3e-3
    ) * direct.float().norm()


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [tile for tile in halo_fp16.TILES if tile.planes > 1], ids=str)
@pytest.mark.parametrize("spike", [1, 1e9])
def test_the_next_norms_statistics(spike, tile):
    input, weight = layer(tile, (7, 23, 37), images=3)
    input[1, :, 3, 1, 2] *= spike
    fused = {"grouping": Grouping(8)}
    (result, found), _, has_rerun = run(tile, input, weight, fused=fused, padding=1)
    assert has_rerun == (spike > 1)
    assert_statistics_of(result, found, 8)


@pytest.mark.hopper
@every_window
def test_any_scale_stays_in_fp16(tile):
    input, weight = layer(tile)
    sizes = torch.logspace(-8, 8, len(weight), device=DEVICE).view(-1, 1, 1, 1, 1)
    for of_input in (1e-15, 1e-4, 1e6, 1e15):
        for of_weight in (1e-15, 1, 1e15):
            ratio, has_rerun = ratio_on(tile, input * of_input, weight * of_weight)
            assert (ratio < 1.15, has_rerun) == (True, False)
    weight *= sizes
    weight[3] = 0
    ratio, has_rerun = ratio_on(tile, input, weight, where=(slice(None), slice(8)))
    assert (ratio < 1.15, has_rerun) == (True, False)


@pytest.mark.hopper
@every_window
@pytest.mark.parametrize("pixel", [0, 2])  # the probes meet only the first
def test_one_huge_pixel_spoils_no_other_window(pixel, tile):
    for factor in (30, 1e3, 1e4, 1e5, 1e6, 1e12):
        input, weight = layer(tile)
        input[..., 0, 0, pixel] *= factor
        ratio, has_rerun = ratio_on(tile, input, weight, where=(..., slice(4, None)))
        assert ratio < 1.2
        assert factor > 30 or not has_rerun


@pytest.mark.hopper
@every_window
@pytest.mark.parametrize("weights", ["plain", "inverse", "diagonal"])
def test_channels_of_very_different_sizes(weights, tile):
    for decades in (1, 2, 3, 6, 12):
        input, weight = layer(tile, channels=tile.out_channels)
        sizes = torch.logspace(-decades, decades, len(weight), device=DEVICE).view(-1, 1, 1, 1)
        diagonal = torch.eye(len(weight), device=DEVICE)[..., None, None, None]
        weight *= {"plain": 1, "inverse": 1 / sizes}.get(weights, diagonal)
        input *= sizes
        (result,), direct, has_rerun = run(tile, input, weight, padding=1)
        truth = truth_of(input, weight, padding=1)
        each = truth.square().mean((0, 2, 3, 4), keepdim=True).sqrt()  # so every channel counts
        assert error_ratio(result / each, direct / each, truth / each) < 1.3
        assert decades > 1 or not has_rerun


@pytest.mark.hopper
@every_window
def test_a_faint_image_beside_a_bright_one(tile):
    for factor in (1e-3, 1e-4, 3e-5, 1e-5, 1e-6, 1e-8, 1e-20):
        input, weight = layer(tile, images=2)
        input[1] *= factor
        assert ratio_on(tile, input, weight, where=1)[0] < 1.2


@pytest.mark.hopper
@every_window
def test_faint_pixels_between_bright_ones(tile):
    for factor in (1e3, 1e5, 1e6, 1e7, 1e9, 1e12):
        input, weight = layer(tile)
        input[..., ::8] *= factor
        assert ratio_on(tile, input, weight, where=(..., slice(4, None, 8)))[0] < 1.2


@pytest.mark.hopper
@every_window
@pytest.mark.parametrize("across", ["channels", "planes"])
def test_where_filters_cancel_a_large_mean_it_keeps_promise_2(across, tile):
    for mean in (3, 12, 30, 100, 1e4):
        input, weight = layer(tile)
        if across == "channels":
            weight[:, 1::2] = -weight[:, ::2]
        else:
            weight[:, :, 1], weight[:, :, 2] = -2 * weight[:, :, 0], weight[:, :, 0]
        input = input * (mean < 1e4) + mean
        (result,), direct, has_rerun = run(tile, input, weight)
        assert has_rerun == (mean > 16) or tile.planes == 1 or mean == 12
        truth = truth_of(input, weight)
        allowed = 2**-7 * truth.norm() + 1.01 * (direct - truth).norm()
        assert (result - truth).norm() <= allowed or (tile.planes == 1 and mean == 1e4)


@pytest.mark.hopper
@every_window
def test_a_blank_region_under_a_bias_stays_in_fp16(tile):
    input, weight = layer(tile)
    input[..., 10:] = 0
    bias = randn(len(weight), dtype=input.dtype).abs() + 1
    (result,), direct, has_rerun = run(tile, input, weight, bias, padding=1)
    assert not has_rerun
    assert_identical(result[..., 11:], direct[..., 11:])


@pytest.mark.hopper
@every_window
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_infinity_or_a_nan_reaches_the_outputs_that_it_would_have(value, tile):
    places = [(0, (0, 5, plane, -1, 3)) for plane in range(6)] + [(1, (7, 9, 2, 1, 0))]
    for operand, place in places:
        operands = layer(tile)
        operands[operand][place] = value
        (result,), direct, has_rerun = run(tile, *operands)
        assert has_rerun
        assert_identical(result, direct)


@pytest.mark.hopper
@every_window
def test_the_ends_of_the_range(tile):
    for of_input, of_weight in ((1e36, 1), (1e-20, 1e-19), (1e-38, 1e30), (1e30, 1e-38), (0, 1)):
        input, weight = layer(tile, (4, 8, 8), channels=32)
        (result,), direct, _ = run(tile, input * of_input, weight * of_weight)
        assert (result.double() - direct).abs().max() <= 2**-5 * direct.abs().max()


@pytest.mark.huge
@pytest.mark.hopper
def test_past_two_to_the_31_elements():
    image, weight = layer(tile := halo_fp16.TILES[0], (4, 64, 64))
    input = channels_last(image.expand(2**31 // image.numel() + 1, -1, -1, -1, -1))
    (result,), _, has_rerun = run(tile, input, weight, padding=1)
    assert not has_rerun
    assert loss(result[-1:], truth_of(image, weight, padding=1)) < 1.15


@pytest.mark.parametrize("algorithm", ["direct", "any"])
def test_statistics_beside_two_copies_keep_the_promise_on_scratch(algorithm):
    problem = problem_of((1, 96, 81, 480, 832), (96, 96, 3, 3, 3), last=False, padding=1)
    plan = select(problem._replace(algorithm=algorithm, grouping=Grouping(32)), H100, "auto")
    assert plan.scratch_bytes <= 2 * problem.input.nbytes + 256 * 2**20


@pytest.mark.parametrize(
    ("dtype", "tf32"), [(BF16, False), (F32, True), (F32, False), (torch.float16, False)]
)
@pytest.mark.parametrize("algorithm", ["direct", "any"])
def test_it_runs_only_where_it_is_allowed_and_keeps_the_precision(algorithm, dtype, tf32):
    shapes = (1, 96, 6, 480, 832), (96, 96, 3, 3, 3)
    problem = problem_of(*shapes, dtype, tf32=tf32, padding=(0, 1, 1))._replace(algorithm=algorithm)
    kernel = getattr(select(problem, H100, "auto"), "kernel", "")
    assert ("halo_fp16" in kernel) == (algorithm == "any" and (dtype == BF16 or tf32))
    assert ("winograd" in kernel) == (algorithm == "any" and dtype == BF16)
