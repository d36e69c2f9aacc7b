"""Plans, for GPUs that need not be here."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest
from support import BF16, F16, F32, H100, OTHER_GPUS, UPSTREAM, options_of, problem_of

from voxkern.conv.backward_plan import Backward, plan_backward
from voxkern.conv.cuda.common.schedule import Work, tile_schedules
from voxkern.conv.cuda.common.tile import CONSUMERS
from voxkern.conv.cuda.hopper.halo_conv import TILES
from voxkern.conv.portable.implicit_gemm_plan import choose_tile
from voxkern.conv.select import select
from voxkern.runtime.backend import Fallback, Refusal
from voxkern.runtime.specs import spec_for


@pytest.mark.parametrize("device", [H100, *OTHER_GPUS], ids=lambda device: device.architecture)
def test_every_case_gets_a_legal_triton_plan(device):
    for case in UPSTREAM:
        for dtype, tf32 in ((F16, False), (F32, False), (F32, True)):
            problem = problem_of(
                case["input"], case["weight"], dtype, tf32=tf32, **options_of(case)
            )
            assert choose_tile(problem, device).fits(dtype, device)
            assert all(
                0 < launch.programs < 2**31 for launch, _ in select(problem, device, "triton").steps
            )


@pytest.mark.parametrize(
    ("input", "weight", "options", "outcome"),
    [
        ((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), {}, "marching"),
        ((2, 32, 20, 320, 256), (32, 32, 1, 3, 3), {}, "halo_conv"),
        ((1, 320, 64, 64), (160, 320, 3, 3), {}, "halo_conv"),
        ((2, 1, 64, 64, 64), (32, 1, 3, 3, 3), {}, "stem"),
        ((2, 1, 64, 64, 64), (30, 1, 3, 3, 3), {}, "implicit_gemm"),
        ((1, 3, 99, 720, 1280), (96, 3, 3, 3, 3), {"padding": [(2, 0), 1, 1]}, "stem"),
        ((2, 32, 64, 64, 64), (3, 32, 1, 1, 1), {}, "head"),
        ((2, 32, 64, 64, 64), (14, 32, 1, 1, 1), {}, "implicit_gemm"),
        ((1, 128, 512, 512), (3, 128, 3, 3), {}, "head"),
        ((1, 128, 64, 64), (128, 128, 3, 3), {"upsample": 2}, "folded"),
        ((1, 128, 64, 64), (128, 128, 3, 3), {"upsample": (1, 2)}, "implicit_gemm"),
        ((1, 512, 64, 64), (256, 512, 1, 1), {"padding": 0}, "cuBLAS"),
        ((1, 128, 64, 64), (256, 128, 1, 1), {"padding": 0, "bias": False}, "cuDNN"),
        ((512, 3, 2, 14, 14), (1280, 3, 2, 14, 14), {"stride": 14, "padding": 0}, "cuBLAS"),
        ((4, 96, 256, 256), (96, 96, 3, 3), {"stride": 2, "padding": [(0, 1)]}, "im2col"),
        ((2, 32, 64, 64), (64, 32, 3, 3), {"dtype": F32, "tf32": True}, "halo_conv"),
        ((2, 32, 64, 64, 64), (64, 32, 3, 3, 3), {"stride": 2}, "im2col"),
        ((2, 320, 8, 8, 8), (320, 320, 3, 3, 3), {"stride": 2}, "split-K"),
        ((8, 128, 128, 128), (128, 128, 3, 3), {"dilation": 2}, "im2col"),
        ((2, 512, 64, 64), (256, 512, 3, 3), {"dilation": 24, "padding": 24}, "implicit"),
        ((2, 32, 64, 64), (64, 32, 5, 5), {}, "under 5x5"),
        ((2, 16, 64, 64, 64), (16, 16, 5, 5, 5), {}, "under 5x5"),
        ((2, 16, 64, 64, 64), (32, 16, 3, 3, 3), {"stride": 2}, "implicit_gemm"),
        ((128, 128, 56, 56), (128, 128, 3, 3), {"stride": 2, "bias": False}, "cuDNN"),
        ((128, 256, 14, 14), (256, 256, 3, 3), {"bias": False}, "im2col_conv 192x256"),
        ((16, 64, 256, 256), (3, 64, 1, 1), {"padding": 0, "last": False}, "cuDNN"),
        ((256, 512, 10, 10), (512, 512, 3, 3), {}, "im2col"),
        ((2, 32, 64, 64), (32, 1, 3, 3), {"groups": 32}, "depthwise"),
        ((2, 128, 32, 32, 32), (128, 32, 3, 3, 3), {"groups": 4}, "halo_conv"),
        ((2, 32, 64, 64), (64, 32, 3, 3), {"dtype": F32}, "cuDNN"),
    ],
)
def test_what_auto_picks_on_an_h100(input, weight, options, outcome):
    chosen = select(problem_of(input, weight, **{"padding": 1} | options), H100, "auto")
    assert outcome in (chosen.reason if isinstance(chosen, Fallback) else chosen.kernel)


def backward_of(problem):
    operands = problem.output(), problem.input, problem.weight, problem.params
    return Backward(*operands, (problem.dtype,) * 3, problem.tf32)


@pytest.mark.parametrize("device", [H100, *OTHER_GPUS], ids=lambda device: device.architecture)
def test_gradients_get_legal_plans_within_the_promised_scratch(device):
    for case in UPSTREAM[::3]:
        problem = problem_of(case["input"], case["weight"], last=False, **options_of(case))
        copies = 2 * (2 * problem.input.numel + 2 * problem.weight.numel + problem.output().numel)
        plan = plan_backward(backward_of(problem), device, "triton").plan
        assert all(0 < launch.programs < 2**31 for launch, _ in plan.steps)
        assert plan.scratch_bytes <= copies + 256 * 2**20


@pytest.mark.parametrize("backend", ["auto", "hopper", "triton"])
def test_scratch_memory_of_huge_random_layers(backend):
    draw = random.Random(0)
    for _ in range(150):
        groups, taps, side = (draw.choice(n) for n in ([1, 1, 8, 32], [1, 3, 5], [2, 4, 64, 512]))
        inputs, outputs = (groups * n for n in draw.choices([1, 3, 4, 8, 20, 33, 64], k=2))
        images = max(2**30 // (max(inputs, outputs) * side**2), 1)
        forward = problem_of(
            (images, inputs, side, side),
            (outputs, inputs // groups, taps, taps),
            last=draw.random() < 0.5,
            stride=draw.choice([1, 1, 2]),
            padding=taps // 2,
            groups=groups,
        )
        replicating = forward._replace(params=forward.params._replace(replicate=(True, True)))
        copies = [2 * layout.numel for layout in (forward.output(), *forward[:2])]
        backward = plan_backward(backward_of(forward), H100, backend).plan
        assert backward.scratch_bytes <= sum(copies + copies[1:]) + 256 * 2**20
        for problem in (forward, replicating):
            with suppress(Refusal):
                chosen = select(problem, H100, backend)
                assert getattr(chosen, "scratch_bytes", 0) <= sum(copies) + 256 * 2**20


@pytest.mark.parametrize(
    ("input", "weight", "options", "outcomes"),
    [
        ((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), {}, ("marching", "halo_wgrad 32x32x27")),
        ((2, 64, 64, 64, 64), (64, 64, 3, 3, 3), {}, ("halo_conv", "halo_wgrad 64x32x9")),
        ((1, 16, 96, 96, 96), (16, 16, 3, 3, 3), {}, ("marching", "halo_wgrad 16x16x27")),
        ((2, 32, 20, 320, 256), (32, 32, 1, 3, 3), {}, ("halo_conv", "halo_wgrad 32x32x9")),
        ((2, 32, 128, 128, 128), (64, 32, 3, 3, 3), {"stride": 2}, ("transposed", "strided")),
        (
            (2, 32, 128, 128, 128),
            (64, 32, 2, 2, 2),
            {"stride": 2, "padding": 0},
            ("transposed", "weight_gemm"),
        ),
        ((2, 256, 16, 16, 16), (3, 256, 1, 1, 1), {"padding": 0}, ("stem", "thin_wgrad")),
        ((2, 32, 64, 64, 64), (14, 32, 1, 1, 1), {"padding": 0}, ("implicit_gemm", "weight_gemm")),
        ((256, 512, 10, 10), (512, 512, 3, 3), {}, ("", "im2col_wgrad 128x256")),
        ((4, 1280, 8, 8), (1280, 1280, 3, 3), {}, ("conv", "cuDNN")),
        ((16, 256, 64, 64), (256, 256, 3, 3), {"dilation": 2}, ("im2col_conv", "im2col_wgrad")),
        ((2, 32, 64, 64), (32, 1, 3, 3), {"groups": 32}, ("depthwise", "depthwise_wgrad")),
        ((8, 3, 224, 224), (64, 3, 7, 7), {"stride": 2}, ("head", "thin_wgrad")),
    ],
)
def test_what_auto_picks_for_gradients(input, weight, options, outcomes):
    problem = backward_of(problem_of(input, weight, **{"padding": 1} | options))
    for part, outcome in zip(plan_backward(problem, H100, "auto").parts, outcomes, strict=False):
        assert outcome in (part.reason if isinstance(part, Fallback) else part.kernel)


@pytest.mark.parametrize("device", OTHER_GPUS, ids=lambda device: device.architecture)
def test_other_gpus_take_ours_for_thin_layers_and_pytorch_for_wide_ones(device):
    thin, wide = (problem_of((2, n, 512, 512), (n, n, 3, 3), bias=n < 64) for n in (32, 256))
    assert select(thin, device, "auto").backend == ("ampere" if device.kind == "cuda" else "triton")
    assert isinstance(select(wide, device, "auto"), Fallback)
    with pytest.raises(RuntimeError, match="H100"):
        select(thin, device, "hopper")


def test_auto_leaves_older_gpus_to_pytorch():
    problem, turing = (
        problem_of((2, 32, 64, 64), (32, 32, 3, 3)),
        spec_for("cuda", "sm_75", 40),
    )
    assert "sm_75" in select(problem, turing, "auto").reason
    assert not turing.has_tf32


def test_a_missing_compiler_is_the_reason():
    problem = problem_of((2, 128, 64, 64), (128, 128, 3, 3), bias=False)
    with pytest.raises(Refusal, match="no NVRTC"):
        select(problem, replace(H100, no_hopper="no NVRTC"), "hopper")
    assert select(problem, replace(H100, no_triton="no Triton"), "auto").reason == "no Triton"


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_operands_are_copied_only_when_they_must_be(backend):
    for last in (True, False):
        chosen = select(problem_of((2, 32, 9, 9), (32, 32, 3, 3), last=last), H100, backend)
        assert len(chosen.steps) == (1 if last else 4)


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_fusions_copy_nothing(backend):
    options = {"padding": [(2, 0), 1, 1], "padding_mode": "replicate"}
    problem = problem_of((2, 32, 4, 9, 9), (32, 32, 3, 3, 3), **options)
    problem = problem._replace(earlier=problem.input)
    problem = problem._replace(residual=problem.output())
    assert select(problem, H100, backend).scratch_bytes == 0

    upsampling = problem_of((2, 32, 4, 9, 9), (32, 32, 3, 3, 3), upsample=2, **options)
    assert select(upsampling, H100, backend).scratch_bytes == 8 * 8 * 32 * 32 * 2 + 512  # folded


def test_new_sizes_need_no_new_triton_kernel():
    problems = [
        problem_of((images, 64, depth, side, side + 1), (64, 64, 3, 3, 3), BF16, padding=1)
        for images, depth, side in ((1, 16, 64), (2, 1, 255), (16, 5, 33))
    ]
    assert len({select(problem, H100, "triton").steps[0][0].variant for problem in problems}) == 1


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_hopper_schedule_deals_each_tile_column_once(tile):
    draw = random.Random(0)
    for _ in range(200):
        size = tuple(draw.randint(1, most) for most in (40, 300, 300))
        work = Work(draw.randint(1, 4), 64, draw.randrange(8, 400, 8), size, 3, tile.side)
        schedule = draw.choice([*tile_schedules(work, tile, H100.sms, float)])
        per_group = -(-work.out_channels // tile.out_channels) * -(
            -size[0] // schedule.segment_planes
        )
        groups, rest = divmod(schedule.work_tiles, per_group * work.phases)
        sizes = [
            CONSUMERS * (tile.patches if i < schedule.full_groups else 1) for i in range(groups)
        ]
        assert rest == 0
        assert sum(sizes[:-1]) < work.tile_columns <= sum(sizes)
