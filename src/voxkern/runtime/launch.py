"""What a launch plan asks of a kernel, in Triton or in CUDA C++."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

MAX_BLOCKS = 2**31 - 1  # along a grid's x axis, the only one that we use
# What a CUDA kernel counts in an `int`, and TMA in a coordinate. The rest is room for a last tile.
MAX_COUNT = 2**31 - 2**16


def unsupported_grid(blocks: int) -> str | None:
    if blocks > MAX_BLOCKS:
        return f"needs {blocks:,} thread blocks, but a GPU launches at most {MAX_BLOCKS:,}"
    return None


def check_grid(blocks: int) -> None:
    """Refuse too large a grid while planning, which is before any launch."""
    if reason := unsupported_grid(blocks):
        raise RuntimeError(f"this call {reason}: split the batch")


def require(condition: bool, limit: str, subject: object) -> None:
    """Check what a planner has promised: an error is better than a wrong result."""
    if not condition:
        raise RuntimeError(f"voxkern planned a launch past {limit}, which is a bug: {subject}")


class KernelCall(NamedTuple):
    """A launch as NVIDIA's driver takes it."""

    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    arguments: Sequence[Any]  # ctypes values


class Launch(Protocol):
    """One kernel launch, which takes an address or None for each buffer, on the current device."""

    @property
    def name(self) -> str:
        """The kernel's name."""

    def begin_compiling(self) -> Future[Any] | None:
        """Start to compile, without waiting. None if there is nothing to compile."""

    def __call__(self, device_index: int, *addresses: int | None) -> None:
        """Run on the current stream."""

    def for_driver(self, device_index: int, *addresses: int | None) -> KernelCall | None:
        """The launch as a node of a CUDA graph, or None if it needs more than a driver call."""
