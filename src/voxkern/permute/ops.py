"""Layout changes for the rest of the library."""

import functools
from collections.abc import Callable

import torch

from voxkern.runtime import tensors
from voxkern.runtime.device import describe, made_current
from voxkern.runtime.layout import Layout


def channels_first(tensor: torch.Tensor) -> torch.Tensor:
    """The same values with a new tensor's strides, unit axes included. Autograd does not see it."""
    target = Layout.dense(tensor.shape, tensor.dtype, channels_last=False)
    if tensor.is_contiguous():
        return tensor.as_strided(target.shape, target.strides)
    device = tensor.device
    if tensor.dim() not in (4, 5) or describe(device).no_triton or tensors.obstacle(tensor):
        return tensor.contiguous()
    with made_current(device):
        return _plan_channels_first(Layout.of(tensor))(tensor)


@functools.lru_cache(maxsize=4096)
def _plan_channels_first(source: Layout) -> Callable[[torch.Tensor], torch.Tensor]:
    from voxkern.permute.plan import plan_channels_first  # imports Triton, which may be missing

    return plan_channels_first(source)
