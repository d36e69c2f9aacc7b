"""`torch.cat` along the channels of channels-last tensors, at the speed of a copy."""

from typing import Any

import torch
from torch import Tensor

from voxkern.runtime import routing, trace
from voxkern.runtime.backend import current_backend
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import is_compiling
from voxkern.runtime.precompile import plan_cache
from voxkern.runtime.tensor_meta import TensorMeta, cache_keys

_MIN_ELEMENTS = 2**22  # PyTorch copies at half speed, but starts sooner


def join_channels(*parts: Tensor) -> Tensor:
    """Concatenate along the channels. The parts must match in dtype and on every other axis."""
    first = parts[0]
    if is_compiling() or first.numel() < _MIN_ELEMENTS or first.stride(1) > 1:
        return torch.cat(parts, 1)
    if routing.unsupported_on(first.device, current_backend()):
        return torch.cat(parts, 1)
    return _Join.apply(*parts)  # type: ignore[no-any-return]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parts: Tensor) -> Tensor:
        context.channels = [part.shape[1] for part in parts]
        plan = _cached_plan(cache_keys(parts))
        trace.note("cat", plan, *parts)
        return plan(*parts)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient.split_with_sizes(context.channels, 1)


@plan_cache
def _cached_plan(parts: list[TensorMeta]) -> LaunchPlan:
    from voxkern.permute.plan import copy_launch  # imports Triton, which may be missing

    plan = LaunchPlan("triton", *parts)
    (images, _, *size), _, dtype, _ = parts[0]
    channels = sum(part.shape[1] for part in parts)
    joined = plan.output(TensorMeta.dense((images, channels, *size), dtype, channels_last=True))
    first = 0
    for source in plan.inputs:
        target = joined.part(joined.layout._replace(shape=source.layout.shape), first)
        plan.add(copy_launch(target.layout, source.layout), target, source)
        first += source.layout.shape[1]
    plan.kernel = "copy_tiles"
    return plan
