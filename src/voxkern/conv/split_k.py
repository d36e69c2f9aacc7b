"""Split-K: a kernel divides K among blocks to fill the GPU, and a second adds them in order."""

import math
from typing import Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from voxkern.conv.problem import WgradProblem
from voxkern.runtime.launch import Launch
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_MAX_BYTES = 96 * 2**20

AnyTile = TypeVar("AnyTile")


class SplitK(NamedTuple, Generic[AnyTile]):
    """A schedule: a kernel's tile, and how many splits K is cut into."""

    cycles: float  # by the kernel's model
    tile: AnyTile
    splits: int


def max_splits(result: TensorMeta) -> int:
    return max(_MAX_BYTES // (4 * result.numel), 1)


def split_counts(result: TensorMeta, blocks: int, steps: int, gpu: GpuSpec) -> set[int]:
    """The numbers of splits that fill whole waves, at `blocks` per split, and leave none empty."""
    most = min(steps, max_splits(result))
    return {min(max(waves * gpu.sms // blocks, 1), most) for waves in range(1, 6)}


def splits_layout(result: TensorMeta, count: int) -> TensorMeta:
    return TensorMeta((count * result.numel,), (1,), torch.float32)


def finish_wgrad(
    plan: LaunchPlan,
    problem: WgradProblem,
    kernel: str,
    count: int,
    launch: Launch,
    *operands: Buffer | None,
) -> LaunchPlan:
    """Name a wgrad's plan, and add its kernel and the reduction of that kernel's `count` splits."""
    plan.kernel = f"{kernel} split-K {count}"
    add_split_k(plan, plan.output(problem.weight), count, launch, *operands)
    return plan


def add_split_k(
    plan: LaunchPlan, result: Buffer, count: int, launch: Launch, *operands: Buffer | None
) -> None:
    """Add `launch`, which writes `count` dense, channels-last fp32 results, and then their sum."""
    splits = plan.scratch(splits_layout(result.layout, count))
    plan.add(launch, splits, *operands)

    out_channels, in_channels, *size = result.layout.shape
    taps = math.prod(size)
    # Threads share out the splits only where they are many, which means a small weight.
    tile_splits, unroll = (1, 1) if count < 3 else (1, 4) if count < 24 else (32, 1)
    step, tile_taps = tile_splits * unroll, min(next_power_of_two(taps), 32)
    tile_channels = min(next_power_of_two(in_channels), 4096 // (step * tile_taps))
    tile_channels = max(tile_channels, min(next_power_of_two(in_channels), 8))
    arguments = {
        "count": count,
        "out_channels": out_channels,
        "in_channels": Multiple(in_channels, math.gcd(in_channels, 4)),
    } | constants(
        TAPS=taps,
        CHANNELS_LAST=not result.layout.is_dense(channels_last=False),
        TILE=(tile_splits, tile_taps, tile_channels),
        UNROLL=unroll,
        INDEX=index_type((count + step) * result.layout.numel),
    )
    programs = out_channels * ceil_div(taps, tile_taps) * ceil_div(in_channels, tile_channels)
    tensors = result.layout, splits.layout
    plan.add(TritonLaunch(sum_splits, programs, tensors, arguments, warps=8), result, splits)


@triton.jit
def sum_splits(
    result,  # dense
    splits,
    count,
    out_channels,
    in_channels,
    TAPS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TILE: tl.constexpr,  # splits, taps, in channels
    UNROLL: tl.constexpr,
    INDEX: tl.constexpr,
):
    program, channel_tiles = tl.program_id(0).to(INDEX), tl.cdiv(in_channels, TILE[2])
    channel = (program % channel_tiles * TILE[2] + tl.arange(0, TILE[2]))[None, :]
    program //= channel_tiles
    tap = (program % tl.cdiv(TAPS, TILE[1]) * TILE[1] + tl.arange(0, TILE[1]))[:, None]
    row = program // tl.cdiv(TAPS, TILE[1]) * TAPS * in_channels
    at, exists = row + tap * in_channels + channel, (tap < TAPS) & (channel < in_channels)

    acc = tl.zeros(TILE, tl.float32)
    for first in range(0, count, UNROLL * TILE[0]):
        for step in tl.static_range(UNROLL):
            split = (first + step * TILE[0] + tl.arange(0, TILE[0]).to(INDEX))[:, None, None]
            source = splits + split * out_channels * TAPS * in_channels + at[None]
            acc += tl.load(source, (split < count) & exists[None], 0.0)
    target = result + (at if CHANNELS_LAST else row + channel * TAPS + tap)
    tl.store(target, tl.sum(acc, 0), exists)
