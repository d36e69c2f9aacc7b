"""Which of Hopper's kernels runs a convolution or its weight's gradient, and when none should."""

import math
from operator import itemgetter
from types import ModuleType
from typing import Any

from voxkern.conv import product
from voxkern.conv.hopper import (
    halo,
    halo_transposed,
    halo_wgrad,
    im2col,
    im2col_transposed,
    im2col_wgrad,
)
from voxkern.conv.hopper.direct import plan as direct
from voxkern.conv.hopper.limits import size_obstacle
from voxkern.conv.operands import after_flipping
from voxkern.conv.problem import FEW_FLOPS, Problem, WeightProblem, is_head
from voxkern.runtime.backend import LeftToTorch
from voxkern.runtime.device import Device
from voxkern.runtime.layout import ceil_div
from voxkern.runtime.pipeline import Pipeline


def plan(problem: Problem, device: Device, backend: str) -> Pipeline | LeftToTorch:
    if reason := size_obstacle(problem):
        return LeftToTorch(reason)
    ordinary = problem.ordinary()
    if problem.rms_norm is not None:
        if reason := halo.obstacle(problem) or halo.handicap(problem, device):
            return LeftToTorch(reason)
        return halo.plan(problem, device, halo.schedules(problem, device)[0])
    special = direct.plan(problem, device, backend)
    if isinstance(special, Pipeline):
        return special
    if max(problem.window.spread) > 1:
        return _plan_transposed(problem, device, backend, special)

    no_halo, no_im2col = halo.obstacle(ordinary), im2col.obstacle(ordinary)
    if no_halo and no_im2col:
        return special or LeftToTorch(no_halo if problem.window.groups > 1 else no_im2col)
    cycles, planner, schedule = _best_offer(ordinary, device)
    if backend == "auto" and (
        reason := _product_handicap(problem, planner is im2col)
        or _shuffle_handicap(problem, cycles, device)
        or (im2col.handicap(ordinary) if planner is im2col else halo.handicap(ordinary, device))
        or _wide_handicap(problem, cycles, device)
    ):
        return LeftToTorch(reason)
    return after_flipping(problem, planner.plan(ordinary, device, schedule))


def _plan_transposed(
    problem: Problem, device: Device, backend: str, special: LeftToTorch | None
) -> Pipeline | LeftToTorch:
    ordinary = problem.ordinary()
    if (tiles := halo_transposed.tiles(ordinary)) and halo_transposed.filled_share(ordinary) > 0.3:
        return after_flipping(problem, halo_transposed.plan(ordinary, device, tiles[0]))
    if reason := im2col_transposed.obstacle(ordinary):
        return special or LeftToTorch(reason)
    if backend == "auto" and (reason := im2col.handicap(ordinary)):
        return LeftToTorch(reason)
    schedule = im2col_transposed.schedules(ordinary, device)[0]
    return after_flipping(problem, im2col_transposed.plan(ordinary, device, schedule))


def _best_offer(problem: Problem, device: Device) -> tuple[float, ModuleType, Any]:
    """Its cycles, its planner and its schedule."""
    offers: list[tuple[float, ModuleType, Any]] = []
    if not halo.obstacle(problem):
        patches = halo.schedules(problem, device)[0]
        offers.append((patches.cycles * halo.multiplied_share(problem), halo, patches))
    if not im2col.obstacle(problem):
        runs = im2col.schedules(problem, device)[0]
        offers.append((1.05 * runs.cycles, im2col, runs))  # a tie is the halo's
    return min(offers, key=itemgetter(0))


def plan_weight(problem: WeightProblem, device: Device, backend: str) -> Pipeline | None:
    if size_obstacle(problem):
        return None
    if special := direct.plan_weight(problem, device, backend):
        return special
    if problem.gradient.dtype.itemsize > 2:  # wgmma transposes only 16-bit operands
        return None
    # With a stride and many channels, its small tiles would load the input too often.
    suits_halos = max(problem.window.stride) == 1 or min(problem.result.shape[:2]) <= 32
    planners = [halo_wgrad] * (suits_halos and halo_wgrad.takes(problem))
    if im2col_wgrad.takes(problem) and (backend != "auto" or im2col_wgrad.pays(problem)):
        planners.append(im2col_wgrad)
    if not planners:
        return None
    offers = [(planner.schedules(problem, device)[0], planner) for planner in planners]
    schedule, planner = min(offers, key=lambda offer: offer[0].cycles)
    if backend == "auto" and _cudnn_is_faster(problem, schedule.cycles, device):
        return None
    chosen: Pipeline = planner.plan(problem, schedule)
    return chosen


def _cudnn_is_faster(problem: WeightProblem, cycles: float, device: Device) -> bool:
    """On a wide layer with few pixels, as ours writes its sums in fp32 and then reads them again.

    At its best it keeps the tensor cores 80% busy, on tiles of 128 channels. Its default choice is
    often worse, so a near tie is ours.
    """
    saves_launches = problem.flops <= FEW_FLOPS and not problem.suits_cudnn
    channels = problem.result.shape[:2]
    if min(channels) < 128 or saves_launches:
        return False
    padding = math.prod(ceil_div(count, 128) * 128 / count for count in channels)
    multiplying = problem.flops * min(padding, 1.2) / (0.8 * 4096 * device.processors)
    return cycles > 1.25 * max(multiplying, im2col_wgrad.reading_cycles(problem)) + 4000


def _shuffle_handicap(problem: Problem, cycles: float, device: Device) -> str | None:
    """A tile must divide the shuffled channels. A processor copies about 6 bytes in a cycle."""
    if not problem.shuffle:
        return None
    copying = problem.output().numel * problem.dtype.itemsize / (6 * device.processors)
    apart = _best_offer(problem._replace(shuffle=()), device)[0] + copying
    return "a better tile and a copy are faster than this shuffle" if apart < cycles else None


def _wide_handicap(problem: Problem, cycles: float, device: Device) -> str | None:
    """With many wide tiles and no other pass, cuDNN keeps the tensor cores about 80% busy."""
    out_channels, in_channels, *size = problem.ordinary().weight.shape
    wide = min(out_channels, in_channels) >= 128 and problem.output().numel >= 2**23
    plain = problem.suits_cudnn and not problem.bias and max(problem.window.dilation) == 1
    busy = problem.flops * problem.dtype.itemsize / (8192 * device.processors * cycles)
    if wide and plain and max(size[-2:]) > 1 and busy < 0.82:
        return f"Hopper's tiles would keep its tensor cores only {busy:.0%} busy"
    return None


def _product_handicap(problem: Problem, gathers: bool) -> str | None:
    """A 1x1 filter is cuBLAS's own ground. Ours pays where PyTorch would add passes or launches."""
    ordinary = problem.ordinary()
    out_channels, in_channels, *size = ordinary.weight.shape
    if max(*size[-2:], *problem.window.stride) > 1 or problem.is_fused:
        return None
    if gathers and math.prod(size) > 1:
        return None
    head = is_head(out_channels, in_channels) and problem.dtype.itemsize == 2
    wide = problem.suits_cudnn and product.suits(problem) and min(in_channels, out_channels) >= 256
    saves_a_pass = bool(problem.bias) and not wide
    saves_launches = problem.weight.dtype != problem.dtype and problem.flops <= FEW_FLOPS
    channels_last = problem.output().is_dense(channels_last=True)
    if (saves_a_pass or saves_launches) and channels_last and out_channels > 4 and not head:
        return None
    return "Hopper is no faster on this 1x1 filter"
