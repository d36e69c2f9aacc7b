"""Other GPUs than Hopper: posing as one, the `ampere` backend, and the cautious defaults."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    F16,
    H100,
    OTHER_GPUS,
    assert_exact,
    integers,
    preferring,
    problem_of,
    python_path,
    randn,
    run_on,
)
from test_compile import python_without_interpreter
from test_conv_gradients import assert_all_exact
from test_conv_plans import backward_of
from torch import nn

import voxkern
from voxkern.capture import stretch
from voxkern.conv import reference
from voxkern.conv.cuda.ampere import mma_conv, mma_wgrad
from voxkern.conv.select import rank, select
from voxkern.fusion import fuse
from voxkern.runtime.backend import Refusal
from voxkern.runtime.cuda import nvrtc
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.device import describe
from voxkern.runtime.launch import MAX_COUNT
from voxkern.runtime.specs import SPECS, posing_as, spec_for

RTX_4090, MI300X = SPECS["sm_89"], spec_for("hip", "gfx942", 304)
THIN = problem_of((2, 32, 64, 64, 64), (32, 32, 3, 3, 3), F16, padding=1)
WIDE = problem_of((2, 256, 32, 32, 32), (256, 256, 3, 3, 3), padding=1, bias=False)


def passes_of(layer):
    backward = backward_of(layer)
    return layer, backward.dgrad(layer.dtype), backward.wgrad(layer.weight, None)


def chosen(problem, gpu, backend="auto"):
    return rank(problem, gpu, backend)[0][0].cost.kernel


def test_a_posing_gpu_keeps_only_its_own_sms():
    gpu = posing_as("sm_89", H100)
    assert (gpu.architecture, gpu.runs_on, gpu.sms) == ("sm_89", "sm_90", H100.sms)
    assert (gpu.shared_bytes, gpu.tensor_flops, gpu.cuda_backend) == (99 * 1024, 512, "ampere")
    assert posing_as("sm_80", RTX_4090).shared_bytes == RTX_4090.shared_bytes
    assert posing_as("sm_90", H100) is H100


@pytest.mark.parametrize(
    ("architecture", "real", "message"),
    [
        ("8.9", H100, "must be one of .* but is '8.9'"),
        ("sm_120", H100, "must be one of"),
        ("sm_89", SPECS["sm_80"], "sm_80 cannot run"),
        ("sm_80", MI300X, "gfx942 cannot run"),
    ],
)
def test_a_pose_that_cannot_work_is_refused(architecture, real, message):
    with pytest.raises(ValueError, match=message):
        posing_as(architecture, real)


@pytest.mark.parametrize("name", ["cpu", "meta"])
def test_a_device_that_is_no_gpu_does_not_pose(name, monkeypatch):
    monkeypatch.setenv("VOXKERN_ARCH", "sm_89")
    assert describe.__wrapped__(torch.device(name)).architecture == name


def test_a_posing_gpu_runs_the_older_ones_cuda_code(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXKERN_CACHE_DIR", str(tmp_path))
    gpus = posing_as("sm_89", H100), RTX_4090
    posed, own = (mma_conv.tile_source(mma_conv.TILES[0], THIN, gpu) for gpu in gpus)
    assert b".target sm_89" in nvrtc.build(posed)[0]
    assert b"-arch sm_90" in nvrtc.cubin(posed)
    assert b"-arch sm_89" in nvrtc.cubin(own)


def test_a_posing_gpu_runs_the_older_ones_triton_code(tmp_path):
    code = """
import os
from dataclasses import replace
from triton.backends.compiler import GPUTarget
from voxkern.conv.portable import winograd_gemm_plan
from voxkern.runtime.specs import SM90, posing_as
from voxkern.runtime.triton_posing import built_posing
from support import problem_of
gpu, target = posing_as("sm_89", SM90), GPUTarget("cuda", 90, 32)
steps = winograd_gemm_plan.launches(problem_of((1, 128, 32, 32), (128, 128, 3, 3)), gpu).steps
(variant,) = {launch.variant for launch, _ in steps if launch.name == "winograd_gemm"}
ELF_FLAGS = slice(48, 50)  # they hold the architecture
built = built_posing(variant.compile, target, gpu)
print(90 in built.kernel[ELF_FLAGS], "mma.sync" in built.asm["ptx"], "wgmma" in built.asm["ptx"])
try:
    built_posing(variant.compile, target, replace(gpu, shared_bytes=1024))
except RuntimeError as error:
    print(error)
os.environ["TRITON_STORE_BINARY_ONLY"] = "1"
try:
    built_posing(replace(variant, stages=1).compile, target, gpu)
except RuntimeError as error:
    print(error)
"""
    folders = {"TRITON_CACHE_DIR": str(tmp_path), "VOXKERN_CACHE_DIR": str(tmp_path)}
    assert re.match(
        "True True False\n.* shared memory.*\n"
        f".* Unset TRITON_STORE_BINARY_ONLY, and delete {re.escape(str(tmp_path))}/\\w+\n",
        python_without_interpreter("-c", code, PYTHONPATH=python_path(), **folders),
    )


@pytest.mark.parametrize(("architecture", "like"), [("sm_87", "sm_86"), ("sm_121", "sm_120")])
def test_an_unknown_nvidia_gpu_gets_the_ampere_kernels(architecture, like):
    gpu = spec_for("cuda", architecture, 16)
    assert gpu.tensor_flops == SPECS[like].tensor_flops
    (launch, _), *_ = select(THIN, gpu, "ampere").steps
    assert f"-arch={architecture}" in launch.source.flags


@pytest.mark.parametrize("gpu", [MI300X, spec_for("cuda", "sm_75", 40)], ids=["AMD", "Turing"])
def test_ampere_says_which_gpus_it_needs(gpu):
    with pytest.raises(Refusal, match="an NVIDIA GPU of sm_80 or later"):
        select(THIN, gpu, "ampere")


def test_an_h100_gets_the_ampere_kernels_only_when_asked():
    assert all("mma" not in offer.cost.kernel for offer in rank(THIN, H100, "auto")[0])
    depthwise = problem_of((2, 32, 16, 16), (32, 1, 3, 3), groups=32)
    for layer in (THIN, depthwise):
        plan = select(layer, H100, "ampere")
        assert plan.backend == "ampere"
        assert {"sm80.cuh", "sm90.cuh"} & set(plan.steps[0][0].source.files()) == {"sm80.cuh"}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_120"])
def test_thin_layers_are_ours_and_wide_ones_cudnns(architecture):
    gpu = SPECS[architecture]
    assert [chosen(each, gpu) for each in passes_of(THIN)] == ["mma_conv", "mma_conv", "mma_wgrad"]
    assert [chosen(each, gpu) for each in passes_of(WIDE)] == ["cudnn"] * 3


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_120"])
@pytest.mark.parametrize(
    ("input", "weight", "stride"),
    [
        ((2, 1, 128, 128, 128), (32, 1, 3, 3, 3), 1),
        ((8, 3, 16, 112, 112), (64, 3, 3, 7, 7), (1, 2, 2)),
        ((64, 3, 224, 224), (64, 3, 7, 7), 2),
    ],
)
def test_a_stem_gets_its_own_kernels(input, weight, stride, architecture):
    layer = problem_of(input, weight, stride=stride, padding=[n // 2 for n in weight[2:]])
    kernels = [chosen(each, SPECS[architecture]) for each in passes_of(layer)]
    assert kernels == ["stem", "head", "thin_wgrad"]


@pytest.mark.parametrize("gpu", OTHER_GPUS, ids=lambda gpu: gpu.architecture)
def test_a_wide_layer_gets_winograd_or_the_vendors_kernel(gpu):
    assert chosen(WIDE, gpu) == "cudnn"
    assert chosen(WIDE._replace(algorithm="any"), gpu) == "winograd_gemm"


@pytest.mark.parametrize(
    "gpu", [gpu for gpu in OTHER_GPUS if gpu.tensor_flops < 4096], ids=lambda gpu: gpu.architecture
)
def test_no_cost_promises_more_than_the_peak(gpu):
    for problem in (*passes_of(THIN), *passes_of(WIDE)):
        at_peak = 0.95 * problem.flops / gpu.tensor_flops / gpu.sms  # the padding needs none
        assert all(offer.cost.cycles(gpu) > at_peak for offer in rank(problem, gpu, "auto")[0])


def test_every_dense_tile_fits_in_99_kb():
    for tile in mma_conv.TILES:
        options = {"upsample": (1, 2, 2)} if tile.side == 2 else {}
        side = 3 if options else tile.side
        layer = problem_of((1, 16, 4, 16, 16), (16, 16, 3, side, side), **options)
        assert (
            mma_conv.launches(layer, H100.without_hopper, tile).steps[-1][0].shared_bytes
            <= 99 * 1024
        )
    for tile in mma_wgrad.TILES:
        plan = mma_wgrad.launches(passes_of(THIN)[2], H100.without_hopper, tile)
        assert plan.steps[0][0].shared_bytes <= 99 * 1024


@pytest.mark.parametrize(("more", "within"), [(0, True), (1, False)])
@pytest.mark.parametrize("channels", [255, 256])
@pytest.mark.usefixtures("strict_integers")
def test_cp_async_takes_planes_under_2_gib_apart(channels, more, within):
    """In a copy too, whose pixels are whole vectors."""
    size, padding = (1, channels, 2, 1, MAX_COUNT // 512 + more), (0, 1, 1)
    dense = problem_of(size, (channels, channels, 1, 3, 3), padding=padding)
    depthwise = problem_of(size, (channels, 1, 1, 3, 3), padding=padding, groups=channels)
    for problem in (*passes_of(dense), *passes_of(depthwise)):
        offers, refusals = rank(problem, RTX_4090, "ampere")
        assert bool(offers) == within
        assert within or any("2 GiB apart" in reason for reason in refusals)
        for launch, buffers in (step for offer in offers for step in offer.plan.steps):
            if isinstance(launch, CudaLaunch):
                launch.arguments(*[512] * len(buffers))


@pytest.mark.parametrize("gpu", [RTX_4090, H100], ids=lambda gpu: gpu.architecture)
@pytest.mark.parametrize(("filters", "groups"), [(128, 1), (3, 1), (128, 128)])
@pytest.mark.usefixtures("strict_integers")
def test_an_image_has_one_plane_and_so_may_exceed_2_gib(filters, groups, gpu):
    layer = problem_of((1, 128, 4096, 4096), (filters, 128 // groups, 3, 3), groups=groups)
    for problem in passes_of(layer):
        offers, refusals = rank(problem, gpu, gpu.cuda_backend)
        assert offers
        assert not any("2 GiB apart" in reason for reason in refusals)
        for launch, buffers in (step for offer in offers for step in offer.plan.steps):
            if isinstance(launch, CudaLaunch):
                launch.arguments(*[512] * len(buffers))


def test_ampere_says_that_it_has_no_winograd():
    with pytest.raises(Refusal, match="no kernel of this algorithm"):
        select(WIDE._replace(algorithm="winograd"), RTX_4090, "ampere")


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv3d(8, 8, 3), nn.Conv3d(8, 8, 3, padding=1)

    def forward(self, input):
        hidden = self.first(F.pad(input, (1, 1, 1, 1, 2, 0)))
        return F.silu(self.second(F.silu(hidden))) + input


@pytest.fixture
def around_cudnn(monkeypatch):
    """Programs are planned as for a GPU whose vendor's kernel is the best for a plain layer."""
    gpu = replace(MI300X, margin=1e3)
    monkeypatch.setattr(fuse, "describe", lambda _: gpu)
    monkeypatch.setattr("voxkern.capture.signature.routing.unsupported_on", lambda *_: None)
    stretch.plan.cache_clear()
    yield
    stretch.plan.cache_clear()


@pytest.mark.parametrize("planes", [1, 3])
@pytest.mark.usefixtures("around_cudnn")
@torch.no_grad()
def test_our_passes_do_all_the_work_around_cudnn(planes, monkeypatch):
    input, seen = randn(1, 8, planes, 6, 7), []
    model = Causal().to(input.device)
    expected, convolve = model(input), reference.convolve

    def watched(input, weight, bias, params, dtype):
        seen.append((bias, params.needs_padded_copy, weight.shape[2]))
        return convolve(input, weight, bias, params, dtype)

    monkeypatch.setattr(reference, "convolve", watched)
    torch.testing.assert_close(voxkern.accelerate(model)(input), expected)
    assert seen == [(None, False, planes)] * 2  # one plane meets only one of the depth's taps
    passes = [call.fused for call in voxkern.explain(model, input) if call.op == "pointwise"]
    assert passes[-2:] == ["conv3d silu", "conv3d silu add"]


@pytest.mark.hopper
@pytest.mark.parametrize("groups", [1, 32])
def test_the_ampere_backend_runs_on_hopper_too(groups):
    operands = integers(2, 32, 5, 19, 21, dtype=F16), integers(32, 32 // groups, 3, 3, 3, dtype=F16)
    assert_all_exact("ampere", operands, padding=1, groups=groups)


@pytest.mark.ampere
@pytest.mark.parametrize("mode", ["replicate", "reflect"])
@pytest.mark.parametrize("side", [3, 5, 7])
@pytest.mark.usefixtures("guard_bands")
def test_rows_and_columns_are_padded_in_place_by_any_amount(side, mode):
    input, weight = integers(2, 24, 13, 11, dtype=BF16), integers(16, 24, side, side, dtype=BF16)
    for modes in (mode, (mode, "zeros"), ("replicate", mode)):
        options = {"padding": [(9, 2), (0, 10)], "padding_mode": modes}
        with preferring("mma_conv"):
            assert_exact(run_on("ampere", input, weight, **options), input, weight, **options)


@pytest.mark.ampere
@torch.no_grad()
def test_a_models_strided_layers_do_not_stop_the_ampere_backend():
    layers = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3, 2, groups=8), nn.Conv2d(8, 8, 3)
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, 2), nn.ConvTranspose2d(8, 8, 2, 2))
    input = randn(1, 3, 39, 41, dtype=F16)
    expected = model.to(input)(input)
    with voxkern.backend("ampere"):
        torch.testing.assert_close(voxkern.accelerate(model)(input), expected, atol=1e-2, rtol=1e-2)
        calls = [call for call in voxkern.explain(model, input) if "conv" in call.op]
    assert [call.backend for call in calls] == ["ampere"] * 3 + ["triton"] * 2
