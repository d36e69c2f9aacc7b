"""The backward pass at an input's borders: earlier frames, and padding that repeats its pixels.

The backward kernels pad only with zeros. So dgrad is taken for the padded input, whose borders are
then folded back in place. Wgrad is linear in the input, so it is a sum: over the unpadded input,
and over a thin slab for each border.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from voxkern.conv import reference
from voxkern.conv.params import ConvParams
from voxkern.runtime.tensor_meta import ceil_div

# Under so many elements, a padded copy should cost less than the slabs' launches: about 35 in 3D.
_MIN_ELEMENTS = 2**25
_THIN = 8  # a slab's outputs are multiplied twice, so they may be only this share of an axis

Value = TypeVar("Value")


class Part(NamedTuple):
    """One term of a wgrad: the operands of a layer that pads only with zeros."""

    gradient: Tensor
    input: Tensor
    params: ConvParams


def split(params: ConvParams) -> tuple[ConvParams, ConvParams]:
    """Split a layer into its replicate or reflect padding, and the layer that is left.

    The padding counts pixels before any upsampling. The other layer pads with zeros, or crops.
    """
    axes = range(len(params.stride))
    written, left = [], []
    for sides in (params.before, params.after):
        small = [ceil_div(sides[i], params.upsample[i]) if params.replicate[i] else 0 for i in axes]
        written.append(tuple(small))
        left.append(tuple([sides[i] - small[i] * params.upsample[i] for i in axes]))
    padding = params._replace(before=written[0], after=written[1], upsample=(1,) * len(axes))
    zeros = (False,) * len(axes)
    return padding, params._replace(before=left[0], after=left[1], replicate=zeros, reflect=None)


def bordered_shape(joined_shape: Sequence[int], padding: ConvParams) -> list[int]:
    sizes = [joined_shape[2 + i] + sum(sides) for i, sides in enumerate(padding.padding)]
    return [*joined_shape[:2], *sizes]


def bordered(input: Tensor, earlier: Tensor | None, padding: ConvParams) -> Tensor:
    result = reference.joined(input, earlier, input.dtype)
    if "reflect" in padding.modes:
        result, padding = reference.reflected(result, padding)
    return reference.pad(result, padding).to(input.dtype)  # autocast may widen it


def folded(gradient: Tensor, padding: ConvParams) -> Tensor:
    """Backpropagate through the padding, in place, to a view. PyTorch's way is nondeterministic."""
    for i, (before, after) in enumerate(padding.padding):
        axis, size = 2 + i, gradient.shape[2 + i] - before - after
        for first, count, edge, mirrored in (
            (0, before, before, before + 1),
            (before + size, after, before + size - 1, before + size - 1 - after),
        ):
            border = gradient.narrow(axis, first, count)
            if count and padding.modes[i] == "reflect":
                gradient.narrow(axis, mirrored, count).add_(border.flip(axis))
            elif count:
                gradient.narrow(axis, edge, 1).add_(border.sum(axis, keepdim=True))
        gradient = gradient.narrow(axis, before, size)
    return gradient


def are_thin(gradient: Tensor, input: Tensor, earlier: Tensor | None, params: ConvParams) -> bool:
    """Whether `parts` is faster than a copy of the input with its borders."""
    if input.numel() < _MIN_ELEMENTS or max(*params.stride, *params.upsample) > 1:
        return False
    for i, sides in enumerate(params.padding):
        frames = 0 if earlier is None or i else earlier.shape[2]
        length = torch.sym_min(input.shape[2 + i], gradient.shape[2 + i])
        if (frames or params.replicate[i]) and _THIN * (frames + sum(sides)) > length:
            return False
    return True


def parts(
    gradient: Tensor, input: Tensor, earlier: Tensor | None, taps: Sequence[int], params: ConvParams
) -> list[Part]:
    """Layers whose wgrads add up to this one's. A corner belongs to its first axis's slab."""
    slabs = []
    for i, (before, after) in enumerate(params.padding):
        axis, reach = 2 + i, (taps[i] - 1) * params.dilation[i]
        lead = before + (0 if earlier is None else earlier.shape[2])
        padding, rest = split(params)
        if thickness := lead - rest.before[i]:
            head = input.narrow(axis, 0, before + 1)
            edge = bordered(head, earlier, _padded(padding, i, after=0))
            slab, outputs = edge.narrow(axis, 0, thickness), gradient.narrow(axis, 0, lead)
            slabs.append(Part(outputs, slab, _padded(rest, i, after=reach)))
        if padding.after[i]:
            edge = input.narrow(axis, -after - 1, after + 1)
            slab = bordered(edge, None, _padded(padding, i, before=0)).narrow(axis, -after, after)
            slabs.append(Part(gradient.narrow(axis, -after, after), slab, _padded(rest, i, reach)))
        params, earlier = _padded(params, i, before=lead), None
        params = params._replace(
            replicate=_with(params.replicate, i, False),
            reflect=params.reflect and _with(params.reflect, i, False),
        )
    return [Part(gradient, input, params._replace(reflect=None)), *slabs]


def _padded(
    params: ConvParams, i: int, before: int | None = None, after: int | None = None
) -> ConvParams:
    return params._replace(
        before=params.before if before is None else _with(params.before, i, before),
        after=params.after if after is None else _with(params.after, i, after),
    )


def _with(values: tuple[Value, ...], i: int, value: Value) -> tuple[Value, ...]:
    return (*values[:i], value, *values[i + 1 :])
