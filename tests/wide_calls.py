"""Random convolutions, well past what any one kernel takes.

A layer fixes what kernels are compiled for, and its calls draw the rest, so many share a compile.
"""

import math
from typing import NamedTuple

import torch
from support import BF16, F16, F32

MAX_FILTER, MAX_DILATION, MAX_STRIDE, MAX_PADDING = 33, 40, 16, 40


class Call(NamedTuple):
    input: tuple
    weight: tuple
    options: dict
    transposed: bool
    dtype: torch.dtype
    last: bool  # channels-last
    biased: bool


def draw_channels(draw):
    """A group's inputs and outputs, and the groups."""
    thin, wide = draw.choice([1, 3, 4]), draw.choice([8, 32])
    dense = draw.choice([(8, 16, 1), (16, 8, 1), (32, 32, 1), (64, 72, 1)])
    depthwise = *draw.choice([(1, 1), (1, 1), (1, 2), (4, 4)]), draw.choice([8, 40])
    others = (thin, wide, 1), (wide, thin, 1), depthwise, depthwise, (16, 32, 2), (5, 7, 3)
    return dense if draw.random() < 0.55 else draw.choice(others)


def draw_number(draw, usual, edges, most, chance):
    """Edges lie on both sides of a limit of the hardware."""
    if draw.random() > chance:
        return draw.choice(usual)
    return draw.choice([*edges, most]) if draw.random() < 0.4 else draw.randint(1, most)


def draw_dilation(draw, taps):
    edge = 31 // max(taps - 1, 1)
    return draw_number(draw, [1, 1, 1, 2], [max(edge, 1), edge + 1], MAX_DILATION, 0.3)


def draw_padding(draw, reach):
    if draw.random() < 0.35 and reach <= 2 * MAX_PADDING:
        return reach // 2, reach - reach // 2
    return tuple(draw_number(draw, [0, 1, 2], [15, 16, 17], MAX_PADDING, 0.3) for _ in range(2))


def draw_calls(draw, count, max_products):
    """Of one layer. Those that would be too much work are drawn again."""
    while True:
        rank, transposed, last = draw.choice([2, 3]), draw.random() < 0.2, draw.random() < 0.8
        inputs, outputs, groups = draw_channels(draw)
        taps = [draw_number(draw, [1, 2, 3, 3, 3], [32], MAX_FILTER, 0.3) for _ in range(rank)]
        stride = [draw_number(draw, [1, 1, 1, 2], [8, 9], MAX_STRIDE, 0.25) for _ in taps]
        dilation = [draw_dilation(draw, n) for n in taps]
        if draw.random() < 0.1:  # the halo kernel's filters
            taps[-2:], stride, dilation = [draw.choice([1, 3, 3, 5, 7])] * 2, [1] * rank, [1] * rank
        # Only dense kernels without a stride take the dilation as an argument.
        varies = min(inputs, outputs) >= 8 and max(stride) == 1 < max(dilation)
        dtype = draw.choice([F16, BF16, BF16, BF16, F32])
        # Few wide calls would come near what TMA can gather, so some layers draw only those.
        near = groups == 1 and min(inputs, outputs) >= 8 and draw.random() < 0.75
        biased = draw.random() < 0.3
        weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)

        calls = []
        for _ in range(8 * count):
            dilation = [draw_dilation(draw, n) for n in taps] if varies else dilation
            size, options, pixels = draw_geometry(draw, taps, stride, dilation, transposed)
            # A 16-bit gradient of replicate padding is rounded twice, and so is not exact.
            if dtype == F32 and not transposed and draw.random() < 0.4:
                options["padding_mode"] = "replicate"
            images = draw.randint(1, 2)
            products = images * pixels * math.prod(taps) * groups * max(inputs, 8) * max(outputs, 8)
            if products <= max_products and (not near or is_near_the_gather(taps, options)):
                shapes = (images, groups * inputs, *size), (*weight, *taps)
                options["groups"] = groups
                calls.append(Call(*shapes, options, transposed, dtype, last, biased))
            if len(calls) == count:
                return calls


def is_near_the_gather(taps, options):
    """Within its limits, or at most one past them."""
    for count, gap, sides in zip(taps, options["dilation"], options["padding"], strict=True):
        before, after = sides if isinstance(sides, tuple) else (sides, sides)
        reach = (count - 1) * gap
        if reach > 32 or before > 17 or not -17 <= after - reach <= 16:
            return False
    return max(options["stride"]) <= 9


def draw_geometry(draw, taps, stride, dilation, transposed):
    """The input's size, the options, and the pixels of the larger side once it is padded."""
    size, padding, added, padded = [], [], [], []
    for count, step, gap in zip(taps, stride, dilation, strict=True):
        reach, more = (count - 1) * gap, draw.choice([0, 1, 2, 5, 9, 20])
        before, after = draw_padding(draw, reach)
        if transposed:
            size.append(max(-((reach - 2 * before) // step), 0) + 1 + more // step)
            padding.append(before)
            added.append(draw.randrange(max(step, gap)))
            padded.append((size[-1] - 1) * step + reach + 1 + added[-1])
        else:
            size.append(max(reach + 1 - before - after, 1) + more + draw.randrange(step))
            padding.append((before, after))
            padded.append(size[-1] + before + after)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return size, options | ({"output_padding": added} if transposed else {}), math.prod(padded)
