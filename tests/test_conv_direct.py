"""The CUDA kernels for depthwise layers, stems and heads, in both passes, against float64."""

import math
import random

import pytest
import torch
from support import (
    BF16,
    CUDA,
    CUDA_GPU,
    F16,
    F32,
    assert_fused_exact,
    assert_identical,
    channels_last,
    integers,
    op_for,
    preferring,
    problem_of,
    pytorch_conv,
    pytorch_gradients,
    randn,
    run_on,
)
from test_conv_gradients import arranged, assert_all_accurate, assert_all_exact

import voxkern
from voxkern.conv import forward as conv_forward
from voxkern.conv.cuda.common import depthwise, depthwise_tile, depthwise_wgrad, stem, thin_wgrad
from voxkern.conv.problem import WgradProblem

pytestmark = pytest.mark.cuda

FAMILIES = {  # the kernels of the result, the input's gradient and the weight's
    "depthwise": ["depthwise", "depthwise", "depthwise_wgrad"],
    "stem": ["stem", "head", "thin_wgrad"],
    "head": ["head", "stem", "thin_wgrad"],
}
LAYERS = {
    "depthwise 3x3x3": ((2, 40, 5, 19, 21), (40, 1, 3, 3, 3), {"groups": 40}),
    "depthwise 5x5x5": ((1, 32, 6, 9, 17), (32, 1, 5, 5, 5), {"groups": 32}),
    "depthwise 7x7x7, stride 2": ((1, 16, 9, 9, 17), (16, 1, 7, 7, 7), {"groups": 16, "stride": 2}),
    "depthwise 7x7": ((9, 48, 14, 14), (48, 1, 7, 7), {"groups": 48}),
    "depthwise, groups of 4": ((2, 48, 11, 18), (48, 4, 3, 3), {"groups": 12}),
    "stem 3x3x3": ((2, 1, 7, 19, 21), (32, 1, 3, 3, 3), {}),
    "stem 7x7, stride 2": ((2, 3, 45, 38), (64, 3, 7, 7), {"stride": 2}),
    "stem 3x7x7, stride 2": ((1, 3, 4, 33, 38), (64, 3, 3, 7, 7), {"stride": (1, 2, 2)}),
    "stem 7x7x7, stride 2": ((1, 1, 11, 20, 35), (64, 1, 7, 7, 7), {"stride": 2}),
    "head 3x3x3": ((1, 96, 5, 19, 21), (3, 96, 3, 3, 3), {}),
    "head 1x1": ((2, 32, 19, 21), (2, 32, 1, 1), {}),
}


@pytest.fixture(autouse=True)
def at_any_size():
    with preferring(*FAMILIES["depthwise"], *FAMILIES["stem"]):
        yield


def layer(name, make, dtype):
    input, weight, options = LAYERS[name]
    operands = [make(*shape, dtype=dtype) for shape in (input, weight, weight[:1])]
    return operands, options | {"padding": [taps // 2 for taps in weight[2:]]}


def kernels_of(operands, **options):
    leaves = [operand.detach().requires_grad_() for operand in operands[:2]]
    calls = voxkern.explain(lambda: op_for(leaves[1])(*leaves, **options).sum().backward())
    return [call.kernel.partition(" ")[0] for call in calls]


@pytest.mark.parametrize("name", LAYERS)
def test_all_three_passes_of_a_layer(name):
    operands, options = layer(name, integers, BF16)
    operands[0] = channels_last(operands[0])
    assert kernels_of(operands, **options) == FAMILIES[name.split()[0].rstrip(",")]
    assert_all_exact(CUDA, operands, **options)


@pytest.mark.parametrize("name", LAYERS)
def test_accuracy(name):
    fits_in_fp32 = "7x7x7" not in name or CUDA_GPU.shared_bytes > 99 * 1024
    operands, options = layer(name, randn, F32 if "depthwise" in name and fits_in_fp32 else BF16)
    assert_all_accurate(CUDA, operands, **options)


@pytest.mark.parametrize("name", LAYERS)
def test_an_infinite_pixel_reaches_only_its_own_outputs(name):
    (input, weight, bias), options = layer(name, integers, BF16)
    input[(0, -1, *(size // 2 for size in input.shape[2:]))] = math.inf
    weight = weight.abs() + 1
    assert_fused_exact(run_on(CUDA, input, weight, bias, **options), input, weight, bias, **options)


@pytest.mark.parametrize("name", ["depthwise 3x3x3", "stem 7x7, stride 2", "head 3x3x3"])
def test_fp32_operands_under_autocast_and_fusions(name):
    operands, options = layer(name, integers, F32)
    options["activation"] = "leaky_relu", 0.5
    if "depthwise" in name:
        options["residual"] = integers(*operands[0].shape, dtype=F16)
    with torch.autocast(operands[0].device.type, F16):
        result = run_on(CUDA, *operands, **options)
    assert result.dtype == F16
    assert_fused_exact(result, *operands, **options)


def random_layer(draw, family):
    rank = draw.choice([2, 3])
    taps = [draw.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    stride = [1 if family == "head" else draw.choice([1, 1, 2]) for _ in taps]
    dilation = [draw.choice([1, 1, 2]) if count < 5 else 1 for count in taps]
    padding = [(draw.randint(0, 3), draw.randint(0, 3)) for _ in taps]
    size = [
        max(step * (count - 1) + 1 - sum(sides), 1) + draw.choice([0, 1, 4, 9, 30])
        for count, step, sides in zip(taps, dilation, padding, strict=True)
    ]
    size[0] = min(size[0], 12) if rank == 3 else size[0]
    thin, wide, groups = draw.randint(1, 4), draw.choice([8, 24, 32, 64, 72]), 1
    inputs, outputs = (thin, wide) if family == "stem" else (wide, thin)
    if family == "depthwise":
        inputs, outputs = draw.choice([(1, 1), (1, 1), (1, 1), (1, 2), (2, 1), (4, 4), (8, 8)])
        groups = draw.choice([3, 8, 20, 33])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (draw.randint(1, 3), groups * inputs, *size), (groups * outputs, inputs, *taps), options


@pytest.mark.seeds(20)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_layer(family, seed):
    draw = random.Random(f"{family} {seed}")
    (input, weight, options), make = random_layer(draw, family), arranged(draw)
    dtype = draw.choice([F16, BF16, F32] if family == "depthwise" else [F16, BF16])
    operands = [make(*shape, dtype=dtype) for shape in (input, weight)]
    assert_all_exact(CUDA, [*operands, integers(weight[0], dtype=dtype)], make, **options)


@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((2, 40, 4, 9, 7), (40, 1, 3, 3, 3), {"groups": 40, "padding": 1}),
        ((1, 32, 3, 5, 9), (32, 1, 5, 5, 5), {"groups": 32, "padding": 2, "output_padding": 1}),
        ((1, 16, 9, 9), (16, 2, 7, 7), {"groups": 16, "padding": (3, 8)}),
        ((2, 64, 17, 19), (64, 3, 4, 4), {"padding": 1}),
        ((1, 32, 5, 9, 18), (32, 2, 1, 1, 1), {"output_padding": 1}),
    ],
)
def test_a_transposed_layer(input, weight, options):
    shapes = input, weight, (weight[1] * options.get("groups", 1),)
    operands = [integers(*shape, dtype=F16) for shape in shapes]
    assert_all_exact(CUDA, operands, transposed=True, stride=2, **options)


def every_tile():
    """Ragged on every axis."""
    for kernels, input, weight, options in (
        ((depthwise, depthwise_wgrad), (9, 40, 3, 37, 19), (40, 1, 3, 3, 3), {"groups": 40}),
        ((stem, thin_wgrad), (2, 2, 5, 37, 19), (88, 2, 3, 3, 3), {}),
    ):
        forward = problem_of(input, weight, bias=False, padding=1, **options)
        backward = WgradProblem(forward.input, forward.output(), forward.weight, forward.params)
        for kernel, problem in zip(kernels, (forward, backward), strict=True):
            if options:
                offered = depthwise_tile.tiles(depthwise_tile.DepthwiseLayer.of(problem, CUDA_GPU))
            else:
                offered = kernel.tiles(problem, CUDA_GPU)
            for tile in offered:
                name = f"{kernel.__name__.rpartition('.')[2]} {tile} {tile.resident}"
                yield pytest.param(kernel.launches, tile, problem, forward, id=name)


@pytest.mark.parametrize(("planner", "tile", "problem", "forward"), list(every_tile()))
@pytest.mark.usefixtures("guard_bands")
def test_every_tile(planner, tile, problem, forward):
    input, weight, gradient = (
        channels_last(integers(*layout.shape, dtype=BF16))
        for layout in (forward.input, forward.weight, forward.output())
    )
    options = {"padding": 1, "groups": forward.params.groups}
    output, _, of_weight = pytorch_gradients(pytorch_conv, (input, weight), gradient, **options)
    plan = planner(problem, conv_forward.describe(input.device), tile)
    if problem is forward:
        assert_identical(plan(input, weight, None, None, None)[0], output.round().to(BF16))
    else:
        assert_identical(plan(input, gradient)[0], of_weight.round().to(BF16))


@pytest.mark.huge
@pytest.mark.parametrize(("channels", "weight"), [(32, (32, 1)), (1, (32, 1)), (32, (1, 32))])
def test_offsets_past_two_to_the_31(channels, weight):
    """Only the far corner is not zero, so a crop of it gives the truth."""
    options = {"padding": 1, "groups": channels // weight[1]}
    corner = (..., slice(-4, None), slice(-20, None), slice(-20, None))

    def far(channels):
        shape, layout = (1, channels, 66, 1024, 1024), torch.channels_last_3d
        tensor = torch.empty(shape, dtype=F16, device="cuda", memory_format=layout).zero_()
        tensor[..., -2:, -18:, -18:] = integers(1, channels, 2, 18, 18)
        return tensor

    leaves = (
        far(channels).requires_grad_(),
        channels_last(integers(*weight, 3, 3, 3, dtype=F16)).requires_grad_(),
    )
    gradient = far(weight[0])
    with voxkern.backend(CUDA):
        output = voxkern.conv3d(*leaves, **options)
        of_input, of_weight = torch.autograd.grad(output, leaves, gradient)
    truths = pytorch_gradients(
        pytorch_conv, (leaves[0][corner], leaves[1]), gradient[corner], **options
    )
    assert_identical(
        [output[corner], of_input[corner], of_weight], [t.round().half() for t in truths]
    )
