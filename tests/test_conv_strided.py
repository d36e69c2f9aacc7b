"""Hopper's kernels for a strided layer's gradients, and for transposed layers."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    F16,
    F32,
    H100,
    assert_identical,
    channels_last,
    gradients_on,
    integers,
    params_of,
    preferring,
    problem_of,
    pytorch_gradients,
    randn,
)
from test_conv_gradients import arranged, assert_all_exact, ops_for

import voxkern
from voxkern.bench.cases import exact
from voxkern.conv.arguments import parse_transposed_params
from voxkern.conv.cuda.hopper import halo_transposed, halo_wgrad, im2col_transposed
from voxkern.conv.operands import after_flipping
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.conv.select import select
from voxkern.runtime.backend import Refusal
from voxkern.runtime.tensor_meta import TensorMeta

STRIDED_TILES = [tile for tile in halo_wgrad.TILES if tile.stride > 1]


def transposed_problem(input, weight, stride, padding=0, output_padding=0, dilation=1):
    params = parse_transposed_params(weight.shape[2:], stride, padding, output_padding, 1, dilation)
    return Problem(input, weight, None, params, input.dtype, input.dtype == F32)


def check_transposed(planner, shape, filters, geometry, dtype, fused):
    input = channels_last(integers(*shape, dtype=dtype))
    weight = integers(shape[1], *filters, dtype=dtype)
    problem = transposed_problem(TensorMeta.of(input), TensorMeta.of(weight), *geometry)
    truth = ops_for(weight, True)[1](input.double(), weight.double(), None, *geometry)
    bias = residual = None
    if fused:
        bias = integers(filters[0], dtype=dtype)
        residual = channels_last(integers(*truth.shape, dtype=dtype))
        truth += residual + bias.double().view(-1, *[1] * len(filters[1:]))
        problem = problem._replace(bias=TensorMeta.of(bias), residual=TensorMeta.of(residual))
    plan = after_flipping(problem, planner(problem.untransposed()))
    assert_identical(plan(input, weight, bias, None, residual), [truth.round().to(dtype)])


@pytest.mark.hopper
@pytest.mark.parametrize(("dtype", "fused"), [(BF16, True), (F32, False)], ids=str)
@pytest.mark.parametrize("tile", im2col_transposed.TILES, ids=str)
@pytest.mark.usefixtures("guard_bands")
def test_every_transposed_tile(tile, dtype, fused):
    """From a few cells to several rounds, with cells that overhang and phases that have no taps."""

    def planner(problem):
        return im2col_transposed.launches(problem, H100, tile)

    channels = tile.pixel_bytes // dtype.itemsize + 8
    for shape, taps, *geometry in (
        ((1, channels, 3, 2), (3, 3), 2, 1, 0),
        ((70, channels, 5, 7), (1, 2), (2, 3), 0, (1, 0)),
        ((2, channels, 9, 21, 19), (2, 2, 2), 2, 0, 0),
        ((3, channels, 9, 37, 45), (3, 4, 5), (1, 2, 3), (1, 5, 2), (0, 1, 2)),
    ):
        check_transposed(planner, shape, (tile.out_channels + 8, *taps), geometry, dtype, fused)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "fused"),
    [(BF16, 64, 32, True), (F16, 24, 72, False), (BF16, 8, 8, False), (F32, 24, 24, True)],
    ids=str,
)
@pytest.mark.parametrize(
    ("size", "taps", "geometry"),
    [
        ((9, 37, 45), (3, 3, 3), (2, 1, 1)),
        ((3, 11, 2), (3, 3, 3), (2, 0, (0, 1, 0))),
        ((5, 21, 19), (3, 2, 1), ((1, 2, 2), (1, 0, 0), (0, 0, 1))),
        ((4, 9, 8), (1, 2, 2), (2, 0, 1)),
        ((130, 123), (4, 4), (2, (1, 6), 0)),
    ],
    ids=str,
)
@pytest.mark.usefixtures("guard_bands")
def test_halo_transposed(size, taps, geometry, dtype, inputs, outputs, fused):
    def planner(problem):
        return halo_transposed.launches(problem, H100)

    check_transposed(planner, (3, inputs, *size), (outputs, *taps), geometry, dtype, fused)


@pytest.mark.hopper
@pytest.mark.seeds(40)
def test_random_transposed_call_on_hopper(seed):
    draw = random.Random(f"phases {seed}")
    rank, make = draw.choice([2, 3]), arranged(draw)
    taps, stride, padding = (
        [draw.choice(choices) for _ in range(rank)]
        for choices in ([1, 2, 3, 3, 4, 5], [1, 2, 2, 2, 3, 4], [0, 0, 1, 1, 3])
    )
    size = [draw.randint(1, 9) + -(-2 * p // s) for p, s in zip(padding, stride, strict=True)]
    options = {"stride": stride, "padding": padding}
    options["output_padding"] = [draw.randrange(step) for step in stride]
    inputs, outputs = draw.choices([8, 24, 64, 136], k=2)
    operands = (
        make(draw.randint(1, 3), inputs, *size, dtype=BF16),
        make(inputs, outputs, *taps, dtype=BF16),
        integers(outputs, dtype=BF16),
    )
    assert_all_exact("hopper", operands, make, transposed=True, **options)


# Of one axis: taps, stride and padding, just within each limit of TMA's and then just past it.
LIMITS = {
    "stride": ((2, 8, 0), (2, 9, 0)),
    "first cell, before the input": ((34, 2, 0), (35, 2, 0)),
    "first cell, inside the input": ((2, 2, 31), (2, 2, 32)),
}


def limit_cases():
    for name, sides in LIMITS.items():
        for within, geometry in zip((True, False), sides, strict=True):
            yield pytest.param(*geometry, within, id=f"{name}-{'within' if within else 'past'}")


@pytest.mark.parametrize(("taps", "stride", "padding", "within"), list(limit_cases()))
def test_both_sides_of_each_limit(taps, stride, padding, within):
    options = {"stride": (2, stride), "padding": (0, padding)}
    input, weight = integers(2, 72, 3, 40, dtype=BF16), integers(72, 16, 2, taps, dtype=BF16)
    problem = transposed_problem(TensorMeta.of(input), TensorMeta.of(weight), **options)
    if not within:
        with pytest.raises(Refusal, match="im2col_transposed"):
            select(problem, H100, "hopper")
        return
    plan = select(problem, H100, "hopper")
    assert plan.family == "im2col_transposed"
    if input.is_cuda and torch.cuda.get_device_capability() == (9, 0):
        truth = F.conv_transpose2d(input.double(), weight.double(), **options)
        assert_identical(plan(input, weight, None, None, None), [truth.round().to(BF16)])


@pytest.mark.parametrize("stride", [2, 3, (1, 2, 2), (2, 3, 5), 8], ids=str)
def test_every_cluster_gets_all_phases(stride):
    input, weight = (
        TensorMeta.dense(s, BF16, channels_last=True) for s in [(32,) * 5, (32,) * 2 + (3,) * 3]
    )
    problem = transposed_problem(input, weight, stride).untransposed()
    clusters = im2col_transposed.best_schedule(problem, H100, im2col_transposed.TILES).clusters
    assert clusters > 60
    assert math.gcd(clusters, math.prod(problem.params.in_dilation)) == 1


@pytest.mark.hopper
@pytest.mark.parametrize("tile", STRIDED_TILES, ids=str)
@pytest.mark.usefixtures("guard_bands")
def test_every_strided_weight_gradient_tile(tile):
    """With either kind of column under the outer taps, and the same bits each time."""
    for dtype, size, depth_stride, padding in (
        (BF16, (11, 77, 83), 2, 1),
        (F16, (12, 64, 48), 2, [(0, 1), (2, 0), (0, 1)]),
        (BF16, (1, 2, 1), 2, [1, (1, 0), (3, 2)]),
        (F16, (7, 31, 50), 1 if tile.depths == 1 else 2, [(2, 0), 0, 2]),
    ):
        input, weight = channels_last(integers(3, 40, *size, dtype=dtype)), randn(40, 40, 3, 3, 3)
        options = {"stride": (depth_stride, 2, 2), "padding": padding}
        output = problem_of(input.shape, weight.shape, **options).output()
        gradient = channels_last(integers(*output.shape, dtype=dtype))
        params = params_of(weight, **options)
        problem = WgradProblem(*map(TensorMeta.of, (input, gradient, weight)), params)
        plan = halo_wgrad.launches(problem, H100, tile)
        truth = exact.gradients(gradient, input, weight, params)[1]
        assert_identical(plan(input, gradient)[0], truth.float())
        operands = input.normal_(), gradient.normal_()
        assert torch.equal(plan(*operands)[0], plan(*operands)[0])


@pytest.mark.hopper
@pytest.mark.parametrize("shape", [(2, 16, 132, 132), (2, 32, 34, 68, 68)], ids=str)
@preferring("halo_transposed", "halo_wgrad")
def test_a_nan_that_the_stride_leaves_unread_reaches_no_gradient(shape):
    input = channels_last(integers(*shape, dtype=F16))
    weight = integers(32, shape[1], *[3] * (len(shape) - 2), dtype=F16)
    gradient = integers(2, 32, *[n // 2 - 1 for n in shape[2:]], dtype=F16)
    ours, theirs = ops_for(weight, False)
    truths = pytorch_gradients(theirs, (input, weight), gradient, stride=2)
    for axis in range(2, len(shape)):
        input.select(axis, -1).fill_(math.nan)
    found = gradients_on("hopper", ours, (input, weight), lambda _: gradient, stride=2)
    leaves = input.requires_grad_(), weight.requires_grad_()
    with voxkern.backend("hopper"):
        calls = voxkern.explain(lambda: ours(*leaves, stride=2).backward(gradient))
    assert [call.kernel.split()[0] for call in calls[1:]] == ["halo_transposed", "halo_wgrad"]
    assert_identical(found, [truth.half() for truth in truths])
