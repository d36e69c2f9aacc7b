"""A Triton kernel that spills is built again, and still gives right values."""

import pytest
import torch
from support import F32, channels_last, integers, problem_of, python_path
from test_compile import python_without_interpreter
from test_conv_gpu import check_tile
from test_pool import check as check_pool

from voxkern.conv.portable import implicit_gemm_plan
from voxkern.runtime import triton_launch
from voxkern.runtime.activation import SILU
from voxkern.runtime.device import describe

WIDE = problem_of((2, 256, 33, 31), (256, 256, 3, 3), F32, tf32=True, padding=1)
WIDE = WIDE._replace(residual=WIDE.output())
FUSED = problem_of((1, 256, 8, 128, 128), (256, 256, 3, 3, 3), padding=1)
FUSED = FUSED._replace(residual=FUSED.output(), activation=SILU)
WIDE_TILE = implicit_gemm_plan.GemmTile(128, 128, 32, warps=4, stages=3)


def test_what_spills_gets_registers_and_then_warps_except_on_hopper():
    code = """
from dataclasses import replace
from test_triton_spills import FUSED, WIDE, WIDE_TILE, implicit_gemm_plan
from triton_builds import PROBLEMS, GPUTarget, spilled
from voxkern.runtime.specs import SPECS

for problem, tile, arch, registers in (
    (PROBLEMS["thin"], None, 89, None),
    (PROBLEMS["medium"], None, 100, None),
    (WIDE, WIDE_TILE, 89, None),
    (FUSED, None, 100, None),  # with twice the warps, it would lose its tensor memory
    (PROBLEMS["thin"], None, 90, 48),
):
    launch, _ = implicit_gemm_plan.launches(problem, SPECS[f"sm_{arch}"], tile).steps[-1]
    variant, target = replace(launch.variant, registers=registers), GPUTarget("cuda", arch, 32)
    first, last = variant.compile_with(target, launch.warps, registers), variant.compile(target)
    print(spilled(first) > 0, spilled(last) > 0, last.metadata.num_warps // launch.warps)
"""
    printed = python_without_interpreter("-c", code, PYTHONPATH=python_path()).splitlines()
    assert printed == ["True False 1", "True False 1", "True False 2", "True True 1", "True True 1"]


@pytest.fixture
def doubled(monkeypatch):
    """The names of the kernels that run with twice their plan's warps."""
    if describe(torch.device("cuda", 0)).architecture != "sm_89":
        pytest.skip("needs sm_89, or VOXKERN_ARCH=sm_89, where these layers spill")
    names, load = set(), triton_launch._loaded

    def watched(variant, device_index):
        compiled = load(variant, device_index)
        if compiled.metadata.num_warps == 2 * variant.warps:
            names.add(compiled.name)
        return compiled

    monkeypatch.setattr(triton_launch, "_loaded", watched)
    return names


@pytest.mark.gpu
@pytest.mark.usefixtures("guard_bands")
def test_a_convolution_with_twice_the_warps(doubled):
    check_tile(implicit_gemm_plan, WIDE_TILE, WIDE, padding=1)
    assert doubled == {"implicit_gemm"}


@pytest.mark.gpu
@pytest.mark.usefixtures("guard_bands")
def test_a_pool_with_twice_the_warps(doubled):
    check_pool(channels_last(integers(2, 64, 12, 16, 16, dtype=F32)), 7, 1, 3)
    assert "max_pool" in doubled
