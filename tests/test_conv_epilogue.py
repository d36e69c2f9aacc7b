"""The epilogue's gain, pixel shuffle and statistics."""

import itertools
import math

import pytest
import torch
from support import (
    BF16,
    CUDA,
    DEVICE,
    F16,
    F32,
    H100,
    assert_identical,
    channels_last,
    integers,
    preferring,
    problem_of,
    pytorch_conv,
    randn,
)

from voxkern.conv import statistics
from voxkern.conv.cuda.ampere import mma_conv
from voxkern.conv.cuda.common.schedule import Work
from voxkern.conv.cuda.common.tile import PatchTile
from voxkern.conv.cuda.hopper import halo_conv, im2col_conv
from voxkern.conv.portable import implicit_gemm_plan as portable
from voxkern.conv.select import select
from voxkern.norm.problem import Grouping
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta

pytestmark = pytest.mark.usefixtures("guard_bands")

HALO = halo_conv if CUDA == "hopper" else mma_conv

DENSE = [tile for tile in HALO.TILES if tile.side == 3]
SOME = [tile for tile in HALO.TILES if tile.side == 3 or tile.out_channels in (32, 128)]


def planned(planner, tile, problem):
    return planner.launches(problem, describe(torch.device(DEVICE)), tile)


def layer(input, out_channels, side=3, dtype=F16):
    """Its problem and options, and operands whose sums are exact."""
    options = {"padding": 1} | ({"upsample": 2} if side == 2 else {})
    weight = (out_channels, input[1], *[3] * (len(input) - 4), *[3 if side == 2 else side] * 2)
    operands = [channels_last(integers(*shape, dtype=dtype)) for shape in (input, weight)]
    problem = problem_of(input, weight, dtype, **options)
    return problem, options, [*operands, integers(out_channels, dtype=dtype)]


def truth_of(input, weight, bias=None, **options):
    with torch.backends.cudnn.flags(enabled=False):  # some of its algorithms are inexact
        return pytorch_conv(input.float(), weight.float(), bias, **options)


def gain_and_shift(channels):
    """Of two types. A fifth of the gains are zero, and one is infinite."""
    gain = integers(channels)
    gain[1] = -math.inf
    return gain, integers(channels, dtype=BF16)


def scaled(sums, gain, shift):
    return sums * gain.view(-1, 1, 1, 1) + shift.view(-1, 1, 1, 1)


def in_cuda(*cases):
    return [pytest.param(*case, marks=pytest.mark.cuda, id=str(case[1:])) for case in cases]


@pytest.mark.parametrize(
    ("planner", "tile", "extra_channels"),
    [
        (portable, None, 3),
        *in_cuda(*[(HALO, tile, 8) for tile in SOME[::2]], (HALO, DENSE[0], 3)),
        *in_cuda(*[(im2col_conv, tile, 8) for tile in im2col_conv.TILES[::3] if CUDA == "hopper"]),
    ],
)
def test_a_gain_comes_between_the_bias_and_the_shift(planner, tile, extra_channels):
    shape = (2, 16, 3, 35, 29) if tile else (1, 16, 2, 5, 4)
    channels = (tile.out_channels if tile else 16) + extra_channels
    problem, options, (input, weight, bias) = layer(shape, channels, tile.side if tile else 2)
    gain, shift = gain_and_shift(channels)
    residual = channels_last(integers(*problem.output().shape, dtype=F16))
    problem = problem._replace(
        gain=TensorMeta.of(gain), shift=TensorMeta.of(shift), residual=problem.output()
    )
    (result,) = planned(planner, tile, problem)(input, weight, bias, None, residual, gain, shift)
    truth = scaled(truth_of(input, weight, bias.float(), **options), gain, shift)
    assert_identical(result, (truth + residual).half())


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kernel", "weight", "groups"),
    [
        ("depthwise", (40, 1, 3, 3, 3), 40),
        ("stem", (72, 3, 3, 3, 3), 1),
        ("head", (3, 32, 3, 3, 3), 1),
    ],
)
def test_a_gain_in_a_direct_kernel(kernel, weight, groups):
    shapes, options = ((2, weight[1] * groups, 5, 19, 21), weight), {"padding": 1, "groups": groups}
    input, weight = (channels_last(integers(*shape, dtype=F16)) for shape in shapes)
    bias, (gain, shift) = integers(len(weight), dtype=F16), gain_and_shift(len(weight))
    problem = problem_of(*shapes, F16, **options)
    problem = problem._replace(gain=TensorMeta.of(gain), shift=TensorMeta.of(shift))
    with preferring(kernel):
        plan = select(problem, describe(input.device), CUDA)
    assert plan.kernel.startswith(kernel)
    (result,) = plan(input, weight, bias, None, None, gain, shift)
    truth = scaled(truth_of(input, weight, bias.float(), **options), gain, shift)
    assert_identical(result, truth.half())


@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 3, 2), (3, 1, 1)], ids=str)
@pytest.mark.parametrize(
    ("planner", "tile"),
    [(portable, None), *in_cuda(*[(HALO, tile) for tile in DENSE[1::2]])],
)
def test_a_pixel_shuffle(planner, tile, factors):
    shape, channels = ((2, 16, 3, 35, 29), 2 * tile.out_channels) if tile else ((2, 8, 2, 3, 5), 8)
    problem, options, operands = layer(shape, channels * math.prod(factors))
    problem = problem._replace(shuffle=factors)
    problem = problem._replace(residual=problem.shuffled_output())
    residual = channels_last(integers(*problem.residual.shape, dtype=F16))
    (result,) = planned(planner, tile, problem)(*operands, None, residual)
    truth = truth_of(*operands[:2], operands[2].float(), **options).unflatten(1, (*factors, -1))
    truth = truth.permute(0, 4, 5, 1, 6, 2, 7, 3).reshape(residual.shape)
    assert_identical(result, (truth + residual).half())


def assert_statistics_of(stored, found, groups):
    """Under a large mean, the variance may be off by the square of a rounding error."""
    grouped = stored.double().unflatten(1, (groups, -1)).flatten(2)
    variance, mean = (
        each.repeat_interleave(stored.shape[1] // groups, 1)
        for each in torch.var_mean(grouped, 2, correction=0)
    )
    found, unit = found.double(), mean.abs() * torch.finfo(stored.dtype).eps
    assert ((found[0] + found[2] - mean).abs() <= 1e-5 * variance.sqrt() + 1e-9 * unit).all()
    assert ((found[1] - variance).abs() <= 1e-5 * variance + 0.25 * unit**2).all()


@pytest.mark.cuda
@pytest.mark.parametrize("tile", SOME, ids=str)
def test_statistics_in_a_tile(tile):
    """From several images in one item of work, to several waves with a last one cut up."""
    dtype = (BF16, F16)[SOME.index(tile) % 2]
    for shape, groups in (
        ((7, 16, 2, 15, 16), 0),
        ((3, 16, 5, 67, 45), 8),
        ((1, 16, 3, 99, 250), 1),
    ):
        channels = tile.out_channels + 8
        problem, options, operands = layer(shape, channels, tile.side, dtype)
        problem = problem._replace(residual=problem.output(), grouping=Grouping(groups or channels))
        if (
            not HALO.schedule(problem, describe(torch.device(DEVICE)), tile)
            .partials(Work.of(problem))
            .suit(problem)
        ):
            assert shape[0] == 7
            continue
        residual = channels_last(randn(*problem.residual.shape, dtype=dtype))
        result, found = planned(HALO, tile, problem)(*operands, None, residual)
        truth = truth_of(*operands[:2], operands[2].float(), **options) + residual
        assert_identical(result, truth.to(dtype))
        assert_statistics_of(result, found, groups or channels)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_statistics_of_hard_channels(dtype):
    """A large mean, no spread, a variance near overflow, small numbers, and a NaN in one image."""
    problem, _, (input, weight, bias) = layer((2, 16, 4, 64, 72), 16, dtype=dtype)
    problem = problem._replace(residual=problem.output(), grouping=Grouping(16))
    residual = channels_last(randn(*problem.residual.shape))
    large, small = (1e19, 1e-8) if dtype == BF16 else (1e4, 1e-6)
    for channel, (spread, mean) in enumerate([(2, 300), (0, 1234), (large, 0), (small, 0)]):
        residual[:, channel] = residual[:, channel] * spread + mean
    residual[0, 4, 1, 2, 3] = math.nan
    operands = input, weight * 0, bias * 0, None, residual.to(dtype)
    result, found = planned(HALO, DENSE[2], problem)(*operands)
    assert found[:2].isnan().nonzero().tolist() == [[0, 0, 4], [1, 0, 4]]
    assert_statistics_of(result[:, :4], found[:, :, :4], 4)


@pytest.mark.cuda
@pytest.mark.parametrize(("level", "spike"), [(7.5 + 2**-8, 2), (30 + 2**-6, 6), (100.0625, 24)])
def test_statistics_of_a_spike_on_a_flat_channel(level, spike):
    """Each level needs all of fp16's bits, so a sum that truncates its squares is biased."""
    problem, _, operands = layer((1, 16, 16, 128, 128), 32)
    problem = problem._replace(residual=problem.output(), grouping=Grouping(32))
    residual = problem.residual.empty(DEVICE).fill_(level)
    residual[:, :, 3, 5, 7] += spike
    plan = planned(HALO, PatchTile(32, 4, 64 if CUDA == "hopper" else 32), problem)
    result, found = plan(*(each * 0 for each in operands), None, residual)
    variance = result.double().var((2, 3, 4), correction=0)
    torch.testing.assert_close(found[1].double(), variance, rtol=4e-3, atol=0)


def partials_of(stored, problem, schedule):
    """As the halo kernel deals out its work, with each warp's share lumped into the first's."""
    work, full = Work.of(problem), 2 * schedule.tile.patches
    partials = schedule.partials(Work.of(problem)).layout(problem).empty(DEVICE).fill_(math.nan)
    rows = partials.view(-1, work.out_size[0], 8, work.out_channels, 2)
    corners = itertools.product(*(range(0, size, 8) for size in stored.shape[3:]))
    tile_columns = list(itertools.product(range(work.images), list(corners)))
    for group in itertools.count():
        size = full if group < schedule.full_groups else 2
        members, tile_columns = tile_columns[:size], tile_columns[size:]
        if not members:
            return partials
        rows[group + members[0][0] : group + members[-1][0] + 1] = 0
        for image, (top, left) in members:
            patch = stored[image, :, :, top : top + 8, left : left + 8].float()
            patch = patch.flatten(2) * statistics.stats_scale(stored.dtype)
            rows[group + image, :, 0] += torch.stack([patch.sum(2).T, patch.square().sum(2).T], 2)


@pytest.mark.parametrize(("size", "full_groups"), [((9, 30), 2), ((16, 24), 3), ((8, 8), 0)])
@pytest.mark.parametrize("groups", [1, 4, 40])
def test_partials_add_up_to_each_images_statistics(size, full_groups, groups):
    problem = problem_of((3, 16, 9, *size), (40, 16, 3, 3, 3), padding=1)
    problem = problem._replace(grouping=Grouping(groups))
    schedule = halo_conv.schedule(problem, H100, PatchTile(64, 3, 64))
    schedule = schedule._replace(full_groups=full_groups)
    stored = (randn(*problem.output().shape, dtype=F32) + 50).bfloat16()
    plan = LaunchPlan("triton", schedule.partials(Work.of(problem)).layout(problem))
    statistics.add_statistics(plan, plan.inputs[0], schedule.partials(Work.of(problem)), problem)
    (found,) = plan(partials_of(stored, problem, schedule))
    assert_statistics_of(stored, found, groups)


@pytest.mark.parametrize("images", [2, 131])
def test_partials_add_up_to_a_batchs_statistics(images):
    problem = problem_of((images, 16, 1, 8, 9), (8, 16, 3, 3, 3), padding=1)
    problem = problem._replace(grouping=Grouping(8, whole_batch=True))
    schedule = halo_conv.schedule(problem, H100, PatchTile(64, 3, 64))
    stored = (randn(*problem.output().shape, dtype=F32) + 50).bfloat16()
    plan = LaunchPlan("triton", schedule.partials(Work.of(problem)).layout(problem))
    statistics.add_statistics(plan, plan.inputs[0], schedule.partials(Work.of(problem)), problem)
    (found,) = plan(partials_of(stored, problem, schedule))
    assert_statistics_of(stored.transpose(0, 1)[None], found[:, None], 8)
