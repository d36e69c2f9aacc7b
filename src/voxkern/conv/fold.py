"""Nearest upsampling by two, folded into the filter that follows it.

    upsampled    a  a  b  b      Three taps see only two different pixels. Which two taps share one
    even start   w0 w1 w2        depends on the parity of the first tap's position, so each parity
    odd start       w0 w1 w2     gets a filter of its own: (w0 + w1, w2), and (w0, w1 + w2).

That leaves 4 taps of 9 in a plane and 8 of 27 in a volume, and no upsampled tensor. The sums are
rounded to the working type once, which adds about as much error as rounding the result does.
"""

import math
from itertools import product

import triton
import triton.language as tl

from voxkern.conv.problem import Problem
from voxkern.permute.portable import round_to_tf32
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type

_PAIRS = 128  # of channels, one a thread


def fold_launch(problem: Problem) -> tuple[Layout, TritonLaunch]:
    """The folded filters of a 3D problem, dense and channels-last, one parity after another."""
    weight, window = problem.weight, problem.window
    out_channels, in_channels, *size = weight.shape
    folded_size = window.folded(size)
    shape = (window.phases * out_channels, in_channels, *folded_size)
    folded = Layout.dense(shape, problem.dtype, channels_last=True)

    taps = list(product(*map(range, size)))
    members, ends = [], [0]
    for parity in product(*map(range, window.upsample)):
        reached = [
            tuple((p + t) // f for p, t, f in zip(parity, tap, window.upsample, strict=True))
            for tap in taps
        ]
        for pixel in product(*map(range, folded_size)):
            members += [index for index, at in enumerate(reached) if at == pixel]
            ends.append(len(members))
    arguments = {
        "out_channels": out_channels,
        "in_channels": in_channels,
        "strides": weight.strides,
    } | constants(
        FILTER=tuple(size),
        FOLDED_TAPS=math.prod(folded_size),
        MEMBERS=tuple(members),
        ENDS=tuple(ends),
        ROUND_TO_TF32=problem.tf32,
        PAIRS=_PAIRS,
        INDEX=index_type(weight.span, folded.span + _PAIRS),
    )
    programs = ceil_div(out_channels * in_channels, _PAIRS)
    tensors = folded, weight._replace(aligned=False)
    return folded, TritonLaunch(fold_filters, programs, tensors, arguments, warps=_PAIRS // 32)


@triton.jit
def fold_filters(
    folded,
    weight,
    out_channels,
    in_channels,
    strides,
    FILTER: tl.constexpr,
    FOLDED_TAPS: tl.constexpr,
    MEMBERS: tl.constexpr,  # the taps that add up to each folded one, in a row
    ENDS: tl.constexpr,  # where each folded tap's members begin and end
    ROUND_TO_TF32: tl.constexpr,
    PAIRS: tl.constexpr,
    INDEX: tl.constexpr,
):
    pair = tl.program_id(0).to(INDEX) * PAIRS + tl.arange(0, PAIRS)
    out_channel, in_channel = pair // in_channels, pair % in_channels
    exists = out_channel < out_channels
    weight += out_channel * strides[0] + in_channel * strides[1]
    taps = ()
    for tap in tl.static_range(FILTER[0] * FILTER[1] * FILTER[2]):
        at = tl.cast(tap // (FILTER[1] * FILTER[2]), INDEX) * strides[2]
        at += tl.cast(tap // FILTER[2] % FILTER[1], INDEX) * strides[3]
        at += tl.cast(tap % FILTER[2], INDEX) * strides[4]
        taps += (tl.load(weight + at, exists).to(tl.float32),)

    for i in tl.static_range(len(ENDS) - 1):
        total = taps[MEMBERS[ENDS[i]]]
        for member in tl.static_range(tl.constexpr(ENDS[i] + 1), tl.constexpr(ENDS[i + 1])):
            total += taps[MEMBERS[member]]
        if ROUND_TO_TF32:
            total = round_to_tf32(total)
        row = (out_channel + i // FOLDED_TAPS * out_channels) * FOLDED_TAPS + i % FOLDED_TAPS
        tl.store(folded + row * in_channels + in_channel, total, exists)
