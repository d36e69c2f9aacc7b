"""What a pipeline asks of a kernel, in Triton or in CUDA C++."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

MAX_BLOCKS = 2**31 - 1  # along a grid's x axis, the only one that we use
# What a CUDA kernel counts in an `int`, and TMA in a coordinate. The rest is room for a last tile.
MAX_COUNT = 2**31 - 2**16


def check_grid(blocks: int) -> None:
    """While planning, so before any launch."""
    if blocks > MAX_BLOCKS:
        raise RuntimeError(
            f"this call needs {blocks:,} thread blocks, but a GPU launches at most "
            f"{MAX_BLOCKS:,}: split the batch"
        )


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
    """It is given an address or None for each buffer. The device is current."""

    @property
    def name(self) -> str:
        """The kernel's."""

    def begin_compiling(self) -> Future[Any] | None:
        """It does not wait. None if there is nothing to compile."""

    def __call__(self, device_index: int, *addresses: int | None) -> None:
        """Run on the current stream."""

    def for_driver(self, device_index: int, *addresses: int | None) -> KernelCall | None:
        """The same launch, for a graph. None if there is more to it than such a call."""
