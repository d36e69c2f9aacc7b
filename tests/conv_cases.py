"""Layouts, random calls and edge cases, for convolutions and their gradients."""

import math

from support import F16, channels_last, misaligned, randn


def sliced(tensor):
    """Gaps on every axis."""
    room = tensor.new_full([2 * size + 1 for size in tensor.shape], math.nan)
    return room[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def cropped(tensor):
    """Channels-last, with NaN beside every pixel, row and plane: TMA reads this in place."""
    room = channels_last(tensor.new_full([size + 8 for size in tensor.shape], math.nan))
    inside = [slice(8 if axis == 1 else 3, None) for axis in range(tensor.dim())]
    return room[tuple(inside)][tuple(map(slice, tensor.shape))].copy_(tensor)


def hwio(tensor):
    order = [*range(2, tensor.dim()), 1, 0]
    return tensor.permute(order).contiguous().movedim(list(range(tensor.dim())), order)


LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "channels-last": channels_last,
    "misaligned": misaligned,
    "misaligned channels-last": lambda tensor: misaligned(channels_last(tensor)),
    "sliced": sliced,
    "cropped": cropped,
    "hwio": hwio,
    "expanded batch": lambda tensor: channels_last(tensor)[:1].expand(tensor.shape),
    "expanded channels": lambda tensor: tensor[:, :1].expand(tensor.shape),
}


def random_call(draw):
    rank, groups = draw.choice([2, 3]), draw.choice([1, 1, 2, 3])
    taps = [draw.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    options = {
        "stride": [draw.choice([1, 1, 2, 3]) for _ in range(rank)],
        "padding": [(draw.randint(0, 3), draw.randint(0, 3)) for _ in range(rank)],
        "dilation": [draw.choice([1, 1, 2]) for _ in range(rank)],
        "groups": groups,
        "padding_mode": draw.choice(["zeros", "zeros", "replicate"]),
    }
    size = [
        max(step * (count - 1) + 1 - sum(sides), 1) + draw.randint(0, 4)
        for count, step, sides in zip(taps, options["dilation"], options["padding"], strict=True)
    ]
    in_channels, out_channels = draw.choice([1, 3, 4, 8, 16]), draw.choice([1, 2, 5, 8, 24])
    input = (draw.randint(1, 3), groups * in_channels, *size)
    return input, (groups * out_channels, in_channels, *taps), options


def random_halo_call(draw, filters=((3, 3, 3), (3, 3, 3), (1, 3, 3), (3, 3))):
    taps = draw.choice(filters)
    padding = [(draw.randint(0, 2), draw.randint(0, 2)) for _ in taps]
    size = [
        max(count - sum(sides), 1) + draw.choice([0, 1, 5, 7, 16, 37])
        for count, sides in zip(taps, padding, strict=True)
    ]
    in_channels, out_channels = (draw.choice([8, 16, 24, 32, 48, 96, 160, 320]) for _ in range(2))
    options = {"padding": padding, "padding_mode": draw.choice(["zeros", "zeros", "replicate"])}
    return (draw.randint(1, 3), in_channels, *size), (out_channels, in_channels, *taps), options


EDGE_CASES = {
    "one channel, mixed layout": lambda: (
        (randn(1, 1, 12, 13), channels_last(randn(64, 1, 3, 3))),
        {"padding": 1},
    ),
    "ambiguous strides": lambda: (
        (channels_last(randn(2, 8, 1, 1)), channels_last(randn(4, 8, 1, 1))),
        {},
    ),
    "depthwise": lambda: (
        (randn(2, 6, 5, 7, 9), randn(6, 1, 3, 3, 3)),
        {"padding": 1, "groups": 6},
    ),
    "patch embedding": lambda: (
        (randn(7, 3, 2, 16, 16, dtype=F16), randn(8, 3, 2, 16, 16, dtype=F16)),
        {"stride": (2, 16, 16)},
    ),
    "three-channel stem": lambda: (
        (
            channels_last(randn(2, 3, 28, 28, dtype=F16)),
            channels_last(randn(16, 3, 7, 7, dtype=F16)),
        ),
        {"stride": 2, "padding": 3},
    ),
    "same, even filter": lambda: (
        (randn(1, 4, 6, 7), randn(3, 4, 2, 4)),
        {"padding": "same", "dilation": (3, 1)},
    ),
    "valid": lambda: ((randn(1, 4, 6, 7), randn(3, 4, 2, 4)), {"padding": "valid"}),
    "channels-last input only": lambda: ((channels_last(randn(2, 4, 6, 7)), randn(3, 4, 3, 3)), {}),
    "a long fp32 sum": lambda: ((randn(1, 512, 3, 3, 3) + 1, randn(2, 512, 3, 3, 3) + 1), {}),
}
