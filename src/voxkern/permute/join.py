"""`torch.cat` along the channels of channels-last tensors, at the speed of a copy."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.runtime import routing, trace
from voxkern.runtime.backend import current_backend
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import is_compiling
from voxkern.runtime.pipeline import Pipeline

_LEAST_ELEMENTS = 2**22  # PyTorch copies at half speed, but starts sooner


def join_channels(*parts: Tensor) -> Tensor:
    """Of batches that match, and have one type."""
    first = parts[0]
    if is_compiling() or first.numel() < _LEAST_ELEMENTS or first.stride(1) > 1:
        return torch.cat(parts, 1)
    if routing.obstacle_on(first.device, current_backend()):
        return torch.cat(parts, 1)
    return _Join.apply(*parts)  # type: ignore[no-any-return]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parts: Tensor) -> Tensor:
        context.channels = [part.shape[1] for part in parts]
        pipeline = _cached_plan(fingerprints(parts))
        trace.note("cat", pipeline, *parts)
        return pipeline(*parts)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient.split_with_sizes(context.channels, 1)


@functools.lru_cache(maxsize=4096)
def _cached_plan(parts: Sequence[Fingerprint]) -> Pipeline:
    from voxkern.permute.plan import copy_launch  # imports Triton, which may be missing

    pipeline = Pipeline("triton", *(Layout(*part) for part in parts))
    (images, _, *size), _, dtype, _ = parts[0]
    channels = sum(shape[1] for shape, *_ in parts)
    joined = pipeline.output(Layout.dense((images, channels, *size), dtype, channels_last=True))
    first = 0
    for source in pipeline.inputs:
        target = joined.part(joined.layout._replace(shape=source.layout.shape), first)
        pipeline.add(copy_launch(target.layout, source.layout), target, source)
        first += source.layout.shape[1]
    pipeline.kernel = "copy_tiles"
    return pipeline
