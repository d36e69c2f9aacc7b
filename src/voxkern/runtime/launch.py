"""What a pipeline asks of a kernel, in Triton or in CUDA C++."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

MOST_BLOCKS = 2**31 - 1  # along a grid's x axis, the only one that we use


def check_grid(blocks: int) -> None:
    """While planning, so before any launch."""
    if blocks > MOST_BLOCKS:
        raise RuntimeError(
            f"this call needs {blocks:,} thread blocks, but a GPU launches at most "
            f"{MOST_BLOCKS:,}: split the batch"
        )


class KernelCall(NamedTuple):
    """A launch as NVIDIA's driver takes it."""

    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    arguments: Sequence[Any]  # ctypes values


class Launch(Protocol):
    """It is given an address or None for each buffer. The device is current."""

    def begin_compiling(self) -> Future[Any] | None:
        """It does not wait. None if there is nothing to compile."""

    def __call__(self, device_index: int, *addresses: int | None) -> None:
        """Run on the current stream."""

    def for_driver(self, device_index: int, *addresses: int | None) -> KernelCall | None:
        """The same launch, for a graph. None if there is more to it than such a call."""
