"""Both sides of each limit of the hardware: in plans anywhere, and in values on a GPU."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    F16,
    H100,
    assert_fused_exact,
    assert_identical,
    channels_last,
    gradients_on,
    integers,
    op_for,
    preferring,
    problem_of,
    pytorch_conv,
    pytorch_gradients,
    ran_on,
    run_on,
)
from test_conv_plans import backward_of

import voxkern
from voxkern.conv.backward_plan import plan_backward
from voxkern.conv.cuda.common import depthwise, depthwise_tile
from voxkern.conv.select import rank, select
from voxkern.norm.plan import plan as plan_norm
from voxkern.norm.problem import Norm
from voxkern.norm.problem import Problem as Normalization
from voxkern.runtime.cuda.hopper.tensor_map import Corners, TensorMap
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.launch import MAX_COUNT
from voxkern.runtime.tensor_meta import TensorMeta

# Of one axis: taps, stride, dilation and padding, just within each limit and then just past it.
IM2COL_LIMITS = {
    "offset, by dilation": ((2, 1, 31, (16, 15)), (3, 1, 16, (16, 16))),
    "offset, by filter": ((32, 1, 1, (15, 16)), (33, 1, 1, (16, 16))),
    "lower corner": ((2, 1, 2, (16, 0)), (2, 1, 2, (17, 0))),
    "upper corner, inside": ((2, 1, 16, (0, 0)), (2, 1, 17, (0, 0))),
    "upper corner, outside": ((2, 1, 2, (0, 17)), (2, 1, 2, (0, 18))),
    "stride": ((2, 8, 1, (0, 0)), (2, 9, 1, (0, 0))),
}


def im2col_layers():
    for name, sides in IM2COL_LIMITS.items():
        for within, geometry in zip((True, False), sides, strict=True):
            for axis in range(3):
                taps, stride, dilation, padding = (
                    [value if i == axis else usual for i in range(3)]
                    for value, usual in zip(geometry, (2, 1, 1, (0, 0)), strict=True)
                )
                size = [45 if i == axis else 5 for i in range(3)]
                options = {"stride": stride, "dilation": dilation, "padding": padding}
                layer = (2, 64, *size), (72, 64, *taps), options, within
                yield pytest.param(*layer, id=f"{name}-{'within' if within else 'past'}-{axis}")


@pytest.mark.parametrize(("input", "weight", "options", "within"), list(im2col_layers()))
@preferring("im2col_conv", "im2col_wgrad")
def test_im2col_is_planned_up_to_each_limit(input, weight, options, within):
    problem = problem_of(input, weight, **options)
    forward = select(problem, H100, "auto")
    of_weight = plan_backward(backward_of(problem), H100, "hopper").parts[1]
    assert ["im2col" in getattr(part, "kernel", "") for part in (forward, of_weight)] == [
        within
    ] * 2


def assert_both_passes_exact(backend, operands, ours, theirs, **options):
    made = []

    def gradient(result):
        made.append(integers(*result.shape, dtype=result.dtype))
        return made[0]

    found = gradients_on(backend, ours, operands, gradient, **options)
    truths = pytorch_gradients(theirs, operands, made[0], **options)
    assert_identical(found, [truth.to(operands[0].dtype) for truth in truths])


@pytest.mark.hopper
@pytest.mark.parametrize(("input", "weight", "options", "within"), list(im2col_layers()))
@pytest.mark.usefixtures("guard_bands")
@preferring("im2col_conv", "im2col_wgrad")
def test_values_on_both_sides_of_each_im2col_limit(input, weight, options, within):
    operands = [channels_last(integers(*shape, dtype=BF16)) for shape in (input, weight)]
    if not within:
        with pytest.raises(RuntimeError, match="im2col_conv gathers"):
            run_on("hopper", *operands, **options)
    backend = "hopper" if within else "triton"
    assert_both_passes_exact(backend, operands, voxkern.conv3d, pytorch_conv, **options)


@pytest.mark.hopper
@pytest.mark.parametrize("padding", [15, 16])
def test_a_transposed_layers_corners_lie_inside_its_input(padding):
    """Its padding crops, so the lower corner is positive, and 16 is past its limit."""
    input, weight = integers(2, 64, 40, 40, dtype=BF16), integers(64, 72, 2, 1, dtype=BF16)
    calls = voxkern.conv_transpose2d, F.conv_transpose2d
    backend = "hopper" if padding < 16 else "triton"
    assert_both_passes_exact(backend, (input, weight), *calls, padding=padding)


@pytest.mark.gpu
@pytest.mark.parametrize("dilation", [15, 16, 24])
def test_an_atrous_layer_on_the_default_backend(dilation):
    shapes = (8, 256, 64, 64), (256, 256, 3, 3)
    operands = [channels_last(torch.randn(s, device=DEVICE).bfloat16()) for s in shapes]
    gradient, options = operands[0].flip(0), {"padding": dilation, "dilation": dilation}
    found = pytorch_gradients(voxkern.conv2d, operands, gradient, BF16, **options)
    truths = pytorch_gradients(F.conv2d, operands, gradient, torch.float32, **options)
    for result, truth in zip(found, truths, strict=True):
        assert (result - truth).norm() < 2**-7 * truth.norm()


def depthwise_of_stride(stride):
    return (1, 8, 3, 600), (8, 1, 1, 4), {"groups": 8, "stride": (1, stride)}


def test_a_depthwise_box_is_at_most_256_pixels_wide():
    """The last tile that fits has eight columns: 7 strides and 4 taps."""
    within, past = (
        problem_of(*layer[:2], **layer[2]) for layer in map(depthwise_of_stride, (36, 37))
    )
    assert depthwise_tile.best_tile(within, H100).input_box[1] == 256
    assert "so large" in depthwise.unsupported(past, H100)


@pytest.mark.hopper
@pytest.mark.parametrize(("stride", "backend"), [(36, "hopper"), (37, "triton")])
def test_values_at_the_widest_depthwise_box(stride, backend):
    *shapes, options = depthwise_of_stride(stride)
    operands = [integers(*shape, dtype=F16) for shape in shapes]
    assert_fused_exact(run_on(backend, *operands, **options), *operands, **options)


# Layers of a size n, which is planned for Hopper up to the number beside it.
COUNTS = {
    "columns": (lambda n: ((1, 16, 1, n), (16, 16, 3, 3), {"padding": 1}), MAX_COUNT - 2),
    "images": (lambda n: ((n, 8, 1, 1), (16, 8, 1, 1), {}), MAX_COUNT),
    "gathered pixels": (lambda n: ((n, 8, 1, 2), (8, 8, 1, 2), {}), MAX_COUNT // 2),
    "padding": (
        lambda n: ((1, 8, 1, 1), (8, 8, 1, 1), {"padding": [0, (n, 0)]}),
        MAX_COUNT // 2 - 1,
    ),
    "patches": (lambda n: ((n, 16, 1, 1), (20, 16, 3, 3), {"padding": 1}), MAX_COUNT // 2),
    "weights": (lambda n: ((1, 2**16, 1, 1), (n, 2**16, 1, 1), {}), MAX_COUNT // 2**16),
    "dilation": (lambda n: ((1, 8, 4, 4), (8, 8, 1, 2), {"dilation": (n, 1)}), MAX_COUNT),
    "depthwise": (lambda n: ((n, 8, 1, 1), (8, 1, 1, 1), {"groups": 8}), MAX_COUNT),
    "stem": (lambda n: ((n, 1, 1, 1), (8, 1, 1, 1), {}), MAX_COUNT),
    "head": (lambda n: ((n, 8, 1, 1), (1, 8, 1, 1), {}), MAX_COUNT),
    "a stem's planes": (lambda n: ((1, 1, 2, 1, n), (8, 1, 1, 1, 1), {}), MAX_COUNT // 16),
}


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.usefixtures("strict_integers")
def test_hopper_is_planned_only_where_its_32_bit_counts_hold(name):
    layer_of, most = COUNTS[name]
    within, past = (problem_of(*layer[:2], **layer[2]) for layer in map(layer_of, (most, most + 1)))
    forward = [offer.plan for offer in rank(within, H100, "hopper")[0]]
    assert len(forward) > len(rank(past, H100, "hopper")[0])
    backward = [plan_backward(backward_of(side), H100, "hopper")[0] for side in (within, past)]
    for launch, buffers in (step for plan in (*forward, *backward) for step in plan.steps):
        if isinstance(launch, CudaLaunch):
            launch.arguments(*[512] * len(buffers))


@pytest.mark.parametrize(("image_bytes", "within"), [(2**40 - 2**12, True), (2**40, False)])
def test_a_tensor_maps_strides_have_40_bits(image_bytes, within):
    problem = problem_of((2, 16, 8, 8), (16, 16, 3, 3))
    input = problem.input._replace(strides=(image_bytes // 2, *problem.input.strides[1:]))
    assert bool(rank(problem._replace(input=input), H100, "hopper")[0]) == within


@pytest.mark.huge
@pytest.mark.hopper
@pytest.mark.parametrize(("more", "backend"), [(0, "hopper"), (2**16 + 8, "triton")])
@pytest.mark.parametrize("taps", [3, 2], ids=["halo", "im2col"])
def test_values_in_a_row_of_two_to_the_31_pixels(taps, more, backend):
    shape = (1, 8, 1, MAX_COUNT - 2 + more)
    input = torch.empty(shape, dtype=F16, device="cuda", memory_format=torch.channels_last).zero_()
    for end in (input[..., :99], input[..., -99:]):
        end.random_(-2, 3)
    weight, options = integers(8, 8, taps, taps, dtype=F16), {"padding": [(0, taps - 1), 0]}
    result = run_on(backend, input, weight, **options)
    assert_fused_exact(result[..., : 100 - taps], input[..., :99], weight, **options)
    assert_fused_exact(result[..., taps - 100 :], input[..., -99:], weight, **options)
    assert result[..., 99:-99].amax() == 0


LEGAL_MAP = TensorMap(BF16, (64, 9, 9, 9, 2), (64, 576, 5184, 46656), (64, 256, 1, 1, 1))
LEGAL_GATHER = Corners((-16,) * 3, (15,) * 3, (8,) * 3, (31,) * 3)


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"sizes": (64, 2**31, 1, 1, 1)}, "sizes"),
        ({"strides": (64, 576, 5184, 2**39)}, "strides"),
        ({"strides": (68, 576, 5184, 46656)}, "alignment"),
        ({"box": (64, 257, 1, 1, 1)}, "box"),
        ({"box": (128, 1, 1, 1, 1)}, "swizzle"),
        ({"box": (64, 1025), "gather": LEGAL_GATHER}, "im2col"),
        ({"gather": LEGAL_GATHER._replace(reach=(0, 0, 32))}, "im2col"),
    ],
)
def test_a_tensor_map_past_a_limit_cannot_be_made(changes, limit):
    replace(LEGAL_MAP, box=(64, 1024), gather=LEGAL_GATHER)
    with pytest.raises(RuntimeError, match=limit):
        replace(LEGAL_MAP, **changes)


@pytest.mark.parametrize(
    "changes", [{"blocks": 2**31}, {"threads": 1025}, {"shared_bytes": 232_449}]
)
def test_a_launch_past_a_limit_cannot_be_made(changes):
    launch = select(problem_of((1, 16, 8, 8), (16, 16, 3, 3)), H100, "hopper").steps[0][0]
    largest = replace(launch, blocks=2**31 - 1, threads=1024, shared_bytes=232_448)
    with pytest.raises(RuntimeError, match="block"):
        replace(largest, **changes)


def test_a_call_past_the_largest_grid_is_refused_as_it_is_planned():
    def planned(images):
        input = TensorMeta.dense((images, 1, 2), BF16, channels_last=False)
        return plan_norm(Normalization(Norm("instance_norm", 1e-5), input, False, input), H100)

    assert planned(2**31 - 1).steps[-1][0].programs == 2**31 - 1
    with pytest.raises(RuntimeError, match="2,147,483,648 thread blocks"):
        planned(2**31)


@pytest.mark.parametrize("step", [17, 2**11, 2**31 - 1, 2**33])
@pytest.mark.parametrize("name", ["stride", "dilation"])
def test_steps_far_past_the_input(name, step):
    """Each has no effect beyond a small one's."""
    taps = 2 if name == "stride" else 1
    operands = integers(1, 8, 2, 3, 3, dtype=F16), integers(8, 8, taps, taps, taps, dtype=F16)

    def pytorch(*tensors, **_):
        return F.conv3d(*tensors, **{name: 3})

    assert_both_passes_exact("triton", operands, op_for(operands[1]), pytorch, **{name: step})


@pytest.mark.parametrize(
    "window",
    [(2, 8, 8), (1, 3, 43), *(pytest.param((32, 32, n), marks=pytest.mark.gpu) for n in (32, 33))],
    ids=str,
)
def test_a_pools_last_tap_fits_the_integer_that_holds_it(window):
    input = torch.zeros(1, 1, *window, device=DEVICE)
    input[..., -1, -1, -1] = 1
    ran_on("triton", voxkern.max_pool3d, input.requires_grad_(), window).backward()
    assert_identical(input.grad, input.detach())


def test_a_pool_of_more_taps_than_32_bits_count_is_refused():
    with voxkern.backend("triton"), pytest.raises(RuntimeError, match="1,073,741,824 taps"):
        voxkern.max_pool3d(integers(1, 1, 2, 2, 2), 1026, padding=512)
