"""What only a GPU can show: every shipped tile, TF32 and huge tensors."""

from itertools import product

import pytest
import torch
from support import (
    BF16,
    CUDA,
    F16,
    F32,
    H100,
    OUR_BACKENDS,
    assert_accurate,
    assert_exact,
    assert_fused_exact,
    assert_identical,
    channels_last,
    integers,
    problem_of,
    pytorch_conv,
    randn,
    run_on,
    triton_tiles,
)

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.cases import exact
from voxkern.conv.backward_plan import Backward
from voxkern.conv.cuda.ampere import mma_conv
from voxkern.conv.cuda.common.tile import PatchTile
from voxkern.conv.cuda.hopper import halo_conv, im2col_conv
from voxkern.conv.operands import after_flipping
from voxkern.conv.portable import implicit_gemm_plan as portable
from voxkern.conv.portable import transposed_gemm_plan as transposed
from voxkern.conv.portable import weight_gemm_plan as weight_gradient
from voxkern.conv.problem import RmsNorm, WgradProblem
from voxkern.runtime.activation import SILU
from voxkern.runtime.device import describe
from voxkern.runtime.tensor_meta import TensorMeta

pytestmark = pytest.mark.gpu

HALO = halo_conv if CUDA == "hopper" else mma_conv


def plan_with(planner, tile, problem):
    tile = mma_conv.shrunk(tile, problem) if planner is mma_conv else tile
    return planner.launches(problem, describe(torch.device("cuda")), tile)


def check_tile(planner, tile, problem, **options):
    input, weight = (
        channels_last(integers(*operand.shape, dtype=problem.dtype)) for operand in problem[:2]
    )
    bias = integers(weight.shape[0], dtype=problem.dtype) if problem.bias else None
    fused = {
        name: layout and channels_last(integers(*layout.shape, dtype=problem.dtype))
        for name, layout in (("earlier", problem.earlier), ("residual", problem.residual))
    }
    plan = plan_with(planner, tile, problem)
    (result,) = plan(input, weight, bias, *fused.values())
    assert_fused_exact(result, input, weight, bias, **fused, **options)


def with_fused_operands(problem):
    problem = problem._replace(earlier=problem.input)
    return problem._replace(residual=problem.output())


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "bias", "mode", "extra_channels"),
    [
        (BF16, False, "zeros", 8),
        (F16, True, "replicate", 8),
        (F32, True, "replicate", 8),
        (BF16, True, "zeros", 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("tile", HALO.TILES, ids=str)
@pytest.mark.usefixtures("guard_bands")
def test_every_halo_tile(tile, dtype, bias, mode, extra_channels):
    """Ragged on every axis, from less than one wave of blocks to several."""
    block, side = tile.pixel_bytes // dtype.itemsize, 3 if tile.side == 2 else tile.side
    calls = [
        ((1, block + 8, 1, 3, 2), 3, max(2, side // 2), False),
        ((3, block + 8, 5, 67, 45), 3, [(2, 0), (1, 1), (0, 2)], True),
        ((2, 2 * block, 7, 130, 123), 3, [(0, 0), (2, 1), (1, 0)], False),
    ]
    if not tile.marching:
        calls.append(((2, block + 8, 3, 50, 61), 1, [(2, 1), (1, 1), (1, 1)], True))
    if tile.side != 2 and not tile.marching:
        calls.append(((1, block + 8, 6, 20, 21), 5, [(2, 3), (1, 1), (0, 1)], False))
    for input, depth, padding, fused in calls:
        options = {"padding": padding, "padding_mode": mode}
        if tile.side == 2:
            options["upsample"] = (2 if fused else 1, 2, 2)
        elif extra_channels % 8:
            input = (input[0], input[1] - 5, *input[2:])
        weight = (tile.out_channels + extra_channels, input[1], depth, side, side)
        problem = problem_of(input, weight, dtype, bias=bias, tf32=dtype == F32, **options)
        check_tile(HALO, tile, with_fused_operands(problem) if fused else problem, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("tile", [tile for tile in HALO.TILES if tile.side == 3], ids=str)
@pytest.mark.usefixtures("guard_bands")
def test_reflect_padding_and_a_cat_of_channels_in_every_halo_tile(tile):
    block, options = tile.pixel_bytes // 2, {"padding": 1, "padding_mode": "reflect"}
    for size in ((2, 2, 2), (5, 65, 41)):
        first, second = (
            channels_last(integers(2, n, *size, dtype=BF16)) for n in (block, block + 8)
        )
        weight = channels_last(integers(tile.out_channels + 8, 2 * block + 8, 3, 3, 3, dtype=BF16))
        problem = problem_of(second.shape, weight.shape, bias=False, **options)
        problem = problem._replace(earlier=TensorMeta.of(first), joins_channels=True)
        (result,) = plan_with(HALO, tile, problem)(second, weight, None, first, None)
        assert_fused_exact(result, torch.cat([first, second], 1), weight, **options)


@pytest.mark.hopper
@pytest.mark.parametrize(("dtype", "bias"), [(BF16, True), (F32, False)], ids=str)
@pytest.mark.parametrize("tile", im2col_conv.TILES, ids=str)
@pytest.mark.usefixtures("guard_bands")
def test_every_im2col_tile(tile, dtype, bias):
    """From a few pixels, which leave a cluster's second block idle, to several waves."""
    channels = tile.pixel_bytes // dtype.itemsize + 8
    for input, taps, options in (
        ((1, channels, 3, 2), (3, 3), {"padding": 1}),
        ((700, channels, 5, 7), (1, 1), {}),
        ((3, channels, 41, 47), (5, 2), {"padding": [(12, 0), (1, 9)], "dilation": (3, 7)}),
        (
            (5, channels, 9, 67, 145),
            (3, 2, 3),
            {"padding": [(2, 0), 1, (0, 3)], "stride": (1, 2, 3)},
        ),
    ):
        weight = (tile.out_channels * (1 + tile.patches // 3) + 8, channels, *taps)
        problem = problem_of(input, weight, dtype, bias=bias, tf32=dtype == F32, **options)
        check_tile(
            im2col_conv,
            tile,
            problem._replace(residual=problem.output()) if bias else problem,
            **options,
        )


@pytest.mark.hopper
@pytest.mark.parametrize(("patches", "last"), [(2, True), (2, False), (3, True)])
@pytest.mark.usefixtures("guard_bands")
def test_im2col_in_every_number_of_splits(patches, last):
    shapes, options = ((3, 72, 5, 21, 19), (136, 72, 3, 3, 3)), {"stride": 2, "padding": 1}
    input, weight = (channels_last(integers(*shape, dtype=BF16)) for shape in shapes)
    bias, device = integers(136, dtype=BF16), describe(input.device)
    problem = problem_of(*shapes, **options)._replace(channels_last=last)
    for splits in (1, 2, 3, 4, 5, 6, 7, 9):  # each leaves no split without a tap
        plan = im2col_conv.launches(problem, device, PatchTile(128, patches, 128, side=1), splits)
        (result,) = plan(input, weight, bias, None, None)
        assert_fused_exact(result, input, weight, bias, **options)


@pytest.mark.hopper
def test_no_block_of_an_im2col_cluster_ends_before_its_partner_is_done_with_it():
    """The last arrival is slowest behind many stores, as with one step for each tile."""
    shapes = (2, 64, 64, 64, 64), (64, 64, 1, 1, 1)
    input, weight = (channels_last(integers(*shape, dtype=BF16)) for shape in shapes)
    problem, truth = problem_of(*shapes, bias=False), pytorch_conv(input, weight, None)
    for tile in (tile for tile in im2col_conv.TILES if tile.out_channels == 64):
        plan = plan_with(im2col_conv, tile, problem)
        for _ in range(1000):
            (result,) = plan(input, weight, None, None, None)
        assert torch.equal(result, truth)


@pytest.mark.cuda
@pytest.mark.parametrize("tile", [tile for tile in HALO.TILES if tile.side == 3], ids=str)
@pytest.mark.usefixtures("guard_bands")
def test_an_rms_norm_in_every_halo_tile(tile):
    for channels in (tile.out_channels, tile.out_channels - 8):
        shapes = (2, 24, 3, 21, 19), (channels, 24, 3, 3, 3)
        input, weight = (channels_last(randn(*shape, dtype=BF16)) for shape in shapes)
        bias, gain = randn(2, channels, dtype=BF16)
        problem = problem_of(*shapes, padding=1)
        problem = problem._replace(activation=SILU, rms_norm=RmsNorm(100.0), gain=problem.bias)
        plan = plan_with(HALO, tile, problem)
        sums = pytorch_conv(input.double(), weight.double(), bias.double(), padding=1)
        for factors in (gain, None):
            (result,) = plan(input, weight, bias, None, None, factors)
            wide = None if factors is None else factors.double()
            truth = voxkern.rms_norm(sums, wide, eps=100.0, activation="silu")
            assert accuracy.measure(result, truth).is_within(accuracy.Error(2**-8, 2**-7))


@pytest.mark.parametrize(("tile", "problem"), triton_tiles())
@pytest.mark.usefixtures("guard_bands")
def test_every_triton_tile(tile, problem):
    if not tile.fits(problem.dtype, describe(torch.device("cuda", 0))):
        pytest.skip("this GPU never gets the tile")
    check_tile(portable, tile, problem, padding=1)
    if problem.dtype == BF16 and problem.weight.shape[0] >= 56:
        options = {"padding": 1, "padding_mode": ["replicate", "zeros", "zeros"], "upsample": 2}
        problem = problem_of(problem.input.shape, problem.weight.shape, **options)
        check_tile(portable, tile, with_fused_operands(problem), **options)


def gradient_tiles():
    """Each that the rules can choose, with a ragged layer that it is offered for."""
    found, kinds = {}, [(BF16, False), (F32, True), (F32, False)]
    for (dtype, tf32), inputs, outputs, taps in product(
        kinds, (3, 8, 24, 56, 128), (3, 16, 24, 64, 136), (1, 2, 3)
    ):
        shapes = (2, inputs, 6, 18, 22), (outputs, inputs, taps, taps, taps)
        layer = problem_of(*shapes, dtype, bias=False, tf32=tf32, stride=2)
        backward = Backward(layer.output(), *layer[:2], layer.params, (dtype, dtype, None), tf32)
        dgrad = backward.dgrad(dtype)
        summing = WgradProblem(layer.input, layer.output(), layer.weight, layer.params, tf32)
        offers = [(transposed, tile) for tile in transposed.tiles(dgrad.untransposed())]
        for planner, tile in (
            *offers,
            (weight_gradient, weight_gradient.choose_tile(summing, H100)),
        ):
            kernel = planner.__name__.split(".")[-1] + "-scattered" * (
                planner is transposed and taps == 2
            )
            name = f"{kernel}-{'tf32' if tf32 else dtype}-{'-'.join(map(str, tile))}"
            problem = dgrad if planner is transposed else summing
            found.setdefault(name, pytest.param(tile, problem, layer, id=name))
    return list(found.values())


@pytest.mark.usefixtures("guard_bands")
@pytest.mark.parametrize(("tile", "problem", "layer"), gradient_tiles())
def test_every_triton_tile_of_a_gradient(tile, problem, layer):
    input, weight, gradient = (
        channels_last(integers(*layout.shape, dtype=layer.dtype))
        for layout in (*layer[:2], layer.output())
    )
    device, truths = describe(input.device), exact.gradients(gradient, input, weight, layer.params)
    if isinstance(problem, WgradProblem):
        found, truth = weight_gradient.launches(problem, device, tile)(input, gradient), truths[1]
    else:
        plan = after_flipping(problem, transposed.launches(problem.untransposed(), device, tile))
        found, truth = plan(gradient, weight, None, None, None), truths[0]
    assert_identical(found, [truth.to(layer.dtype)])


@pytest.mark.cuda
@pytest.mark.parametrize("upsample", [1, 2])
def test_cuda_rounds_fp32_to_tf32(upsample):
    """Truncation would shrink every product of positive numbers, by 0.03% for each operand."""
    torch.backends.cudnn.allow_tf32 = True
    input, weight = randn(2, 36, 6, 20, 20).abs(), randn(48, 36, 3, 3, 3).abs()
    result = run_on(CUDA, input, weight, upsample=upsample)
    assert_accurate(result, input, weight, upsample=upsample)
    truth = pytorch_conv(input.double(), weight.double(), upsample=upsample)
    assert abs(result.double().sum() / truth.sum() - 1) < 1e-4


def test_tf32_follows_cudnns_setting():
    input, weight = randn(2, 64, 6, 20, 20), randn(48, 64, 3, 3, 3)
    precise = run_on("triton", input, weight)
    assert_accurate(precise, input, weight)
    torch.backends.cudnn.allow_tf32 = True
    fast = run_on("triton", input, weight)
    assert_accurate(fast, input, weight)
    assert not torch.equal(fast, precise)


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.huge
def test_offsets_past_two_to_the_31(last, backend):
    shape = (1, 16, 130, 1024, 1024)
    layout = torch.channels_last_3d if last else torch.contiguous_format
    input = torch.empty(shape, dtype=F16, device="cuda", memory_format=layout).random_(-2, 3)
    weight = integers(16, 16, 3, 3, 3, dtype=F16)
    result = run_on(backend, input, weight, padding=1)
    assert result.numel() > 2**31
    assert not result.sum(dtype=F32).isnan()
    corner = input[..., -4:, -20:, -20:]
    assert_exact(result[..., -3:, -19:, -19:], corner, weight, padding=[(0, 1)] * 3)


@pytest.mark.huge
@pytest.mark.parametrize("backend", OUR_BACKENDS)
def test_an_untiled_720p_hunyuan_layer(backend):
    shape, options = (1, 128, 33, 720, 1280), {"padding_mode": "replicate"}
    input = torch.empty(shape, dtype=BF16, device="cuda", memory_format=torch.channels_last_3d)
    input.random_(-2, 3)
    weight = integers(128, 128, 3, 3, 3, dtype=BF16)
    result = run_on(backend, input, weight, padding=[(2, 0), 1, 1], **options)
    assert not result.sum(dtype=F32).isnan()
    corner, padding = input[..., -5:, -20:, -20:], [0, (0, 1), (0, 1)]
    assert_exact(result[..., -3:, -19:, -19:], corner, weight, padding=padding, **options)
