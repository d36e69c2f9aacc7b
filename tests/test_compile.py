"""Shipped kernels build cleanly."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import BF16, F16, F32, H100, problem_of, python_path, triton_kernels
from test_conv_plans import backward_of
from triton_builds import ARCHITECTURES

from voxkern.bench.cases.suites import SUITES
from voxkern.conv.backward_plan import Backward, plan_backward
from voxkern.conv.cuda.ampere import mma_conv, mma_wgrad
from voxkern.conv.cuda.hopper import (
    fp16_launch,
    halo_fp16,
    halo_transposed,
    halo_wgrad,
    im2col_conv,
    im2col_transposed,
    im2col_wgrad,
    winograd_products,
)
from voxkern.conv.cuda.hopper.halo_conv import TILES
from voxkern.conv.cuda.hopper.halo_launch import tile_source
from voxkern.conv.problem import RmsNorm
from voxkern.conv.select import select
from voxkern.norm.problem import Grouping
from voxkern.runtime.activation import SILU
from voxkern.runtime.cuda import nvrtc
from voxkern.runtime.specs import SPECS

AMPERE_GPUS = [name for name in SPECS if name != "sm_90"]
WEIGHT = (64, 64, 3, 3, 3)
PLAIN = problem_of((1, 64, 4, 8, 8), WEIGHT, padding=1)
VARIANTS = {
    "plain": PLAIN._replace(bias=None),
    "fused": problem_of(
        (1, 64, 4, 8, 8), WEIGHT, F16, padding=1, padding_mode="replicate"
    )._replace(activation=SILU, bias=PLAIN.bias._replace(dtype=F32)),
    "tf32": problem_of((1, 64, 4, 8, 8), WEIGHT, F32, tf32=True),
    "normalized": PLAIN._replace(activation=SILU, rms_norm=RmsNorm(1e-6)),
    "reflected": problem_of((1, 64, 4, 8, 8), WEIGHT, padding=1, padding_mode="reflect"),
    "joined": PLAIN._replace(earlier=PLAIN.input, joins_channels=True),
    "scaled": problem_of((1, 64, 4, 8, 8), WEIGHT, padding=1, upsample=(2, 1, 1)),
    "gain": PLAIN._replace(gain=PLAIN.bias, shift=PLAIN.bias, activation=SILU),
    "shuffled": PLAIN._replace(shuffle=(2, 2, 2)),
    "statistics": PLAIN._replace(grouping=Grouping(8)),
    "ragged": problem_of((1, 64, 4, 8, 8), (3, 64, 3, 3, 3), BF16),
}


DIRECT_LAYERS = [
    pytest.param(case, marks=marks, id=case.name)
    for suite, marks in (("conv-cliffs", ()), ("conv-varied", pytest.mark.gpu))  # for CI's time
    for case in SUITES[suite]
    if min(case.weight[:2]) <= 4 and "backward" not in case.name
]


def builds():
    """CI has time for one variant of each tile, in turn, and for the largest epilogues.

    A machine with a GPU builds them all.
    """
    for tile, turn in zip(TILES, itertools.cycle(VARIANTS)):
        for variant in VARIANTS:
            largest = variant == "normalized" and tile.side == 3 and tile.out_channels >= 128
            marks = () if variant == turn or largest else pytest.mark.gpu
            yield pytest.param(tile, variant, marks=marks, id=f"{tile}-{variant}")


def parked_with_a_gain(tile):
    """Bytes. Beside 128 accumulators or more, ptxas spills while it loads the gains and shifts."""
    return {256: 64, 320: 64, 384: 128}.get(tile.patches * tile.columns, 0)


@pytest.mark.parametrize(("tile", "variant"), list(builds()))
def test_hopper_tile(tile, variant):
    # Beside 192 accumulators, ptxas parks a few addresses while these epilogues read a residual.
    crowded = variant in ("shuffled", "statistics") and tile.patches * tile.columns == 384
    parked = parked_with_a_gain(tile) if variant == "gain" else 64 * crowded
    assert_builds_cleanly(tile_source(tile, VARIANTS[variant]), spilled_bytes=parked)


@pytest.mark.parametrize(
    ("kernel", "tile"),
    [(kernel, tile) for kernel in (halo_wgrad, im2col_wgrad) for tile in kernel.TILES],
    ids=lambda value: getattr(value, "__name__", str(value)).split(".")[-1],
)
def test_hopper_weight_gradient_tile(kernel, tile):
    assert_builds_cleanly(kernel.tile_source(tile, BF16))


@pytest.mark.parametrize("variant", ["fused", pytest.param("gain", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tile", im2col_conv.TILES, ids=str)
def test_im2col_tile(tile, variant):
    parked = parked_with_a_gain(tile) * (variant == "gain")
    assert_builds_cleanly(im2col_conv.tile_source(tile, VARIANTS[variant]), spilled_bytes=parked)


@pytest.mark.parametrize("tile", winograd_products.TILES, ids=str)
def test_winograd_tile(tile):
    assert_builds_cleanly(winograd_products.tile_source(tile))


def fp16_builds():
    variants = [name for name in VARIANTS if name not in ("tf32", "scaled", "fused")]
    for tile, turn in zip(halo_fp16.TILES, variants, strict=False):
        for variant in variants:
            if tile.planes > 1 or variant != "statistics":
                marks = () if variant == turn else pytest.mark.gpu
                yield pytest.param(tile, variant, marks=marks, id=f"{tile}-{variant}")


@pytest.mark.parametrize(("tile", "variant"), list(fp16_builds()))
def test_fp16_tile(tile, variant):
    """Beside 192 accumulators, ptxas parks some while it loads each filter's factor and bias."""
    problem = VARIANTS[variant]._replace(dtype=F32 if tile.planes == 1 else BF16)
    parked = (384 if tile.out_channels == 192 else 128) * (
        2 if variant in ("gain", "ragged") else 1
    )
    assert_builds_cleanly(fp16_launch.tile_source(tile, problem), spilled_bytes=parked)


@pytest.mark.parametrize("tile", im2col_transposed.TILES, ids=str)
def test_transposed_tile(tile):
    assert_builds_cleanly(im2col_transposed.tile_source(tile, PLAIN))


@pytest.mark.parametrize(("inputs", "taps"), [(64, (3, 3, 3)), (32, (4, 4, 4)), (64, (4, 4))])
def test_halo_transposed(inputs, taps):
    layer = problem_of((1, 32, *[20] * len(taps)), (inputs, 32, *taps), stride=2, padding=1)
    dgrad = backward_of(layer).dgrad(BF16).untransposed()
    code = halo_transposed.tile_source(halo_transposed.tiles(dgrad)[0], dgrad)
    assert_builds_cleanly(code)


AMPERE_VARIANTS = VARIANTS | {
    "normalized replicate": VARIANTS["normalized"]._replace(params=VARIANTS["fused"].params)
}


def ampere_builds():
    """Each tile in each variant: for every GPU if it is short of registers, and else for one.

    CI has time for one of each tile's.
    """
    for turn, tile in enumerate(mma_conv.TILES):
        for step, variant in enumerate(AMPERE_VARIANTS):
            one = AMPERE_GPUS[(turn + step) % len(AMPERE_GPUS)]
            for gpu in AMPERE_GPUS if tile.patches * tile.columns >= 240 else [one]:
                marks = () if (step, gpu) == (turn % len(AMPERE_VARIANTS), one) else pytest.mark.gpu
                yield pytest.param(tile, variant, gpu, marks=marks, id=f"{tile}-{variant}-{gpu}")


@pytest.mark.parametrize(("tile", "variant", "gpu"), list(ampere_builds()))
def test_ampere_tile(tile, variant, gpu):
    if gpu not in nvrtc.architectures():
        pytest.skip(f"this NVRTC is older than {gpu}")
    problem = AMPERE_VARIANTS[variant]
    tile = mma_conv.shrunk(tile, problem)
    assert_builds_cleanly(mma_conv.tile_source(tile, problem, SPECS[gpu]))


@pytest.mark.parametrize("gpu", AMPERE_GPUS)
@pytest.mark.parametrize("tile", mma_wgrad.TILES, ids=str)
def test_ampere_weight_gradient_tile(tile, gpu):
    layer = VARIANTS["ragged" if gpu == "sm_86" else "plain"]
    problem = backward_of(layer).wgrad(layer.weight, None)
    assert_builds_cleanly(mma_wgrad.tile_source(tile, problem, SPECS[gpu]))


def direct_builds():
    for turn, layer in enumerate(DIRECT_LAYERS):
        for step, gpu in enumerate(("sm_90", *AMPERE_GPUS)):
            in_ci = step in (0, 1 + turn % len(AMPERE_GPUS))
            marks = layer.marks if in_ci else pytest.mark.gpu
            yield pytest.param(*layer.values, SPECS[gpu], marks=marks, id=f"{layer.id}-{gpu}")


@pytest.mark.parametrize(("case", "gpu"), list(direct_builds()))
def test_the_direct_kernels_of_a_layer(case, gpu):
    geometry = {name: getattr(case, name) for name in ("stride", "padding", "groups")}
    problem = problem_of(case.input, case.weight, **geometry)
    operands = problem.output(), problem.input, problem.weight, problem.params
    backward = plan_backward(Backward(*operands, (BF16, BF16, None)), gpu, gpu.cuda_backend)
    steps = select(problem, gpu, gpu.cuda_backend).steps + backward.plan.steps
    launches = [launch for launch, _ in steps]
    for code in {launch.source for launch in launches if hasattr(launch, "source")}:
        assert_builds_cleanly(code)


@pytest.fixture(autouse=True)
def without_nvrtcs_own_cache(monkeypatch):
    """It has one where there is a driver, and a kernel that comes from it has no report."""
    if nvrtc.version() >= (12, 9):
        monkeypatch.setattr(nvrtc, "_FLAGS", (*nvrtc._FLAGS, "--no-cache"))


@pytest.mark.parametrize("case", DIRECT_LAYERS)
def test_a_direct_kernel_with_a_gain(case):
    geometry = {name: getattr(case, name) for name in ("stride", "padding", "groups")}
    problem = problem_of(case.input, case.weight, **geometry)
    problem = problem._replace(gain=problem.bias._replace(dtype=F32), shift=problem.bias)
    for launch, _ in select(problem, H100, "hopper").steps:
        if hasattr(launch, "source"):
            assert_builds_cleanly(launch.source)


def assert_builds_cleanly(code, spilled_bytes=0):
    _, report = nvrtc.build(code)
    used = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert max(map(int, used.groups())) <= spilled_bytes
    assert "Performance Loss" not in report  # ptxas has serialised the wgmmas


def python_without_interpreter(*arguments, **variables):
    """What it prints. Triton chooses between compiler and interpreter when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


def test_a_flipping_copy_works_out_every_address():
    """The interpreter ignores hints, and a false one could make a load read its neighbour."""
    code = """
import re, torch
from triton.backends.compiler import GPUTarget
from voxkern.permute.plan import copy_launch
from voxkern.runtime.tensor_meta import TensorMeta
shape, dtype = (64, 128, 27), torch.float16
source = TensorMeta(shape, (27, 1728, 1), dtype)
launch = copy_launch(TensorMeta.dense(shape, dtype, channels_last=True), source, flipped=[2])
ptx = launch.variant.compile(GPUTarget("cuda", 90, 32)).asm["ptx"]
print(*set(re.findall(r"ld.global.*\\+ (\\d+) ]", ptx)))
"""
    assert python_without_interpreter("-c", code) == "0\n"


@pytest.mark.parametrize("setting", ["TRITON_KERNEL_DUMP", "TRITON_KERNEL_OVERRIDE"])
def test_the_miscompile_is_avoided_beside_tritons_debugging_aids(setting, tmp_path):
    code = """
from support import H100, problem_of
from triton import knobs
from triton.backends.compiler import GPUTarget
from voxkern.conv.backward_plan import Backward
from voxkern.conv.backward_plan import plan_backward

def replace_a_stage(backend=None, stages=None, options=None, language=None, capability=None):
    if stages is None:
        return "key", "hash"
    stages["llir"] = lambda source, data: backend.make_llir(source, data, options, capability)

geometry = {"stride": (1, 1, 9), "padding": [(2, 1), (15, 16), 2], "dilation": (2, 1, 40)}
layer = problem_of((1, 16, 11, 6, 18), (8, 16, 3, 32, 1), last=False, **geometry)
problem = Backward(layer.output(), *layer[:2], layer.params, (layer.dtype, None, None))
steps = plan_backward(problem, H100, "triton").plan.steps
(launch,) = [launch for launch, _ in steps if "gemm" in launch.kernel.__name__]
knobs.runtime.add_stages_inspection_hook = replace_a_stage
print(launch.variant.compile(GPUTarget("cuda", 90, 32)).asm["ptx"])
"""
    folders = {f"TRITON_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "DUMP", "OVERRIDE")}
    ptx = python_without_interpreter(
        "-c", code, PYTHONPATH=python_path(), **folders, **{setting: "1"}
    )
    assert ".entry" in ptx
    assert not re.search(r"mul.wide.u32.* 2147483648;", ptx)  # one lane spilling into the other


@pytest.mark.parametrize(
    "architecture",
    [
        *ARCHITECTURES,
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("sm_86", "sm_89", "sm_100")),
    ],
)
def test_triton_kernels(architecture):
    script = Path(__file__).with_name("triton_builds.py")
    builds = json.loads(python_without_interpreter(script, architecture))
    # On Hopper, Winograd's transforms are faster under a cap on registers, with a few parked.
    parked = {"transform_input": 128, "transform_output": 136} if architecture == "sm_90" else {}
    spilling = [build for build in builds if build["spilled"] > parked.get(build["kernel"], 0)]
    assert spilling + [build for build in builds if not build["fits"]] == []
    assert {build["kernel"] for build in builds} == triton_kernels()
    assert "wide implicit_gemm" in [build["name"] for build in builds if build["tensor_cores"]]
