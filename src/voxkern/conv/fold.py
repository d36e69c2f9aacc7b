"""Nearest upsampling by two, folded into the filter that follows it.

    upsampled    a  a  b  b      Three taps see only two different pixels. Which two taps share one
    even start   w0 w1 w2        depends on the parity of the first tap's position, so each parity
    odd start       w0 w1 w2     gets a filter of its own: (w0 + w1, w2), and (w0, w1 + w2).

That leaves 4 taps of 9 in a plane and 8 of 27 in a volume, and no upsampled tensor. The sums are
rounded to the working type once, which adds about as much error as rounding the result does.

A sum of taps can overflow that type where no tap does. Such an output channel's filters are divided
by a power of two, its scale, and the convolution multiplies its accumulators by that again. Other
channels keep a scale of 1, since dividing would cost small fp16 weights their last bits.
"""

from itertools import product

import torch
import triton
import triton.language as tl

from voxkern.conv.problem import Problem
from voxkern.permute.portable import round_to_tf32
from voxkern.runtime.axes import axes_of, memory_order, walk
from voxkern.runtime.indexing import offsets
from voxkern.runtime.tensor_meta import TensorMeta, next_power_of_two
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type

_MAX_THREADS = 512  # each takes one input channel at a time
_SCANNED = 16  # taps by each thread at once, in the search for the largest


def fold_launch(problem: Problem) -> TritonLaunch:
    """The launch that writes a 3D problem's folded filters, and each output channel's scale.

    The filters are dense and channels-last, one parity after another.
    """
    weight, params = problem.weight, problem.params
    out_channels, in_channels, *size = weight.shape
    folded_size = params.folded(size)
    shape = (params.phases * out_channels, in_channels, *folded_size)
    folded = TensorMeta.dense(shape, problem.dtype, channels_last=True)

    # On a doubled axis, folded tap p is taps 2p and 2p + 1 for even starts, and one less for odd.
    near = list(product(*(range(1 - factor, factor) for factor in params.upsample)))
    parities = list(product(*map(range, params.upsample)))
    members = [
        near.index(tuple(step - odd for step, odd in zip(steps, parity, strict=True)))
        for parity, steps in product(parities, parities)
    ]
    threads = min(max(next_power_of_two(in_channels), 32), _MAX_THREADS)
    arguments = {
        "safe_tap": torch.finfo(problem.dtype).max / params.phases,
        "filter_axes": walk(axes_of(weight, memory_order(weight, range(1, 5)))),
        "out_channels": out_channels,
        "in_channels": in_channels,
        "strides": weight.strides,
    } | constants(
        FILTER=tuple(size),
        FOLDED=folded_size,
        UPSAMPLE=params.upsample,
        NEAR=tuple(step for steps in near for step in steps),
        MEMBERS=tuple(members),
        ROUND_TO_TF32=problem.tf32,
        THREADS=threads,
        SCAN=_SCANNED * threads,
        INDEX=index_type(weight.span, folded.span + _SCANNED * threads),
    )
    scales = TensorMeta((out_channels,), (1,), torch.float32)
    tensors = folded, scales, weight._replace(aligned=False)
    return TritonLaunch(fold_filters, out_channels, tensors, arguments, threads // 32, outputs=2)


@triton.jit
def fold_filters(
    folded,
    scales,
    weight,
    safe_tap,  # no sum of taps up to this size overflows
    filter_axes,  # of one output channel's weights, in the order of memory
    out_channels,
    in_channels,
    strides,
    FILTER: tl.constexpr,
    FOLDED: tl.constexpr,
    UPSAMPLE: tl.constexpr,
    NEAR: tl.constexpr,  # the taps that a folded one may take, as steps on three axes
    MEMBERS: tl.constexpr,  # for each parity, the indices in NEAR of the taps that it adds up
    ROUND_TO_TF32: tl.constexpr,
    THREADS: tl.constexpr,
    SCAN: tl.constexpr,
    INDEX: tl.constexpr,
):
    PHASES: tl.constexpr = UPSAMPLE[0] * UPSAMPLE[1] * UPSAMPLE[2]
    FOLDED_TAPS: tl.constexpr = FOLDED[0] * FOLDED[1] * FOLDED[2]
    out_channel = tl.program_id(0).to(INDEX)
    weight += out_channel * strides[0]

    count = tl.cast(in_channels, INDEX) * (FILTER[0] * FILTER[1] * FILTER[2])
    largest = tl.zeros((SCAN,), tl.float32)
    for first in range(0, count, SCAN):
        index = first + tl.arange(0, SCAN).to(INDEX)
        scanned = tl.load(weight + offsets(index, filter_axes, INDEX), index < count, 0.0)
        largest = tl.maximum(largest, tl.abs(scanned.to(tl.float32)))
    is_safe = tl.max(largest) <= safe_tap
    tl.store(scales + out_channel, tl.where(is_safe, 1.0, 1.0 * PHASES))
    factor = tl.where(is_safe, 1.0, 1.0 / PHASES)

    for first in range(0, in_channels, THREADS):
        in_channel = first + tl.arange(0, THREADS).to(INDEX)
        exists = in_channel < in_channels
        for tap in range(FOLDED_TAPS):
            place = (tap // (FOLDED[1] * FOLDED[2]), tap // FOLDED[2] % FOLDED[1], tap % FOLDED[2])
            near = ()
            for n in tl.static_range(len(NEAR) // 3):
                source, inside = weight + in_channel * strides[1], exists
                for axis in tl.static_range(3):
                    at = tl.cast(place[axis], INDEX) * UPSAMPLE[axis] + NEAR[3 * n + axis]
                    inside = tl.where((at >= 0) & (at < FILTER[axis]), inside, False)
                    source += at * strides[2 + axis]
                near += (tl.load(source, inside, 0.0).to(tl.float32) * factor,)
            for parity in tl.static_range(PHASES):
                total = near[MEMBERS[parity * PHASES]]
                for member in tl.static_range(1, PHASES):
                    total += near[MEMBERS[parity * PHASES + member]]
                if ROUND_TO_TF32:
                    total = round_to_tf32(total)
                row = (parity * tl.cast(out_channels, INDEX) + out_channel) * FOLDED_TAPS + tap
                tl.store(folded + row * in_channels + in_channel, total, exists)
