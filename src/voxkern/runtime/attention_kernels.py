"""Which of its attention kernels PyTorch may use. The choice is one for the whole process."""

from contextlib import AbstractContextManager, nullcontext

from torch.nn.attention import SDPBackend, sdpa_kernel

from voxkern.runtime import torch_internals as internals


def allowed() -> tuple[SDPBackend, ...]:
    return tuple(internals.attention_kernels())


def allowing(kernels: tuple[SDPBackend, ...]) -> AbstractContextManager[object]:
    """A choice that is in force is not set again, as restoring it could undo another thread's."""
    return nullcontext() if kernels == allowed() else sdpa_kernel(list(kernels))
