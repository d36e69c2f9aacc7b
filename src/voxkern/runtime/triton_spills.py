"""Building a Triton kernel again, with more registers or more warps, where it spills.

Left to itself, ptxas may spill to fit another block on an SM, though it cannot know whether shared
memory has room for one. Which variants it does that to changes with the GPU and with its version.
Giving every kernel all registers would cost the others their occupancy. A tile that needs more
than a thread can have is spread over twice the warps.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

_REGISTER_CAPS = 96, 128, 168, 255  # for a thread, if an SM is to hold 20, 16, 12 and 8 warps
_SM_REGISTERS = 64 * 1024
_SHARED_BYTES = 64 * 1024  # that a block may take on any GPU
_STACK_BYTES, _REGISTERS = b"\x12", b"\x2f"  # attributes in a cubin's .nv.info


def unspilled(compiled: Any, rebuild: Callable[[int, int], Any]) -> Any:
    """The first build that does not spill, or else `compiled`. `rebuild` takes warps and registers.

    Hopper's builds stay as they were measured.
    """
    target = compiled.metadata.target
    if target.backend != "cuda" or target.arch == 90 or not _attribute(compiled, _STACK_BYTES):
        return compiled
    for warps, registers in _roomier(compiled.metadata.num_warps, _attribute(compiled, _REGISTERS)):
        build = rebuild(warps, registers)
        if not _attribute(build, _STACK_BYTES) and _can_replace(build.metadata, compiled.metadata):
            return build
    return compiled


def _can_replace(build: Any, first: Any) -> bool:
    """The plan has made sure only of the first build's shared memory. With 16 warps, Triton gives
    up sm_100's tensor memory for the older `mma.sync`.
    """
    fits = build.shared <= max(first.shared, _SHARED_BYTES)
    return fits and bool(build.tmem_size) == bool(first.tmem_size)


def _roomier(warps: int, registers: int) -> Iterator[tuple[int, int]]:
    """Warps and registers that give a block no fewer registers, and that fit an SM."""
    for more_warps in (warps, 2 * warps):
        for cap in _REGISTER_CAPS:
            if warps * registers <= more_warps * cap <= _SM_REGISTERS // 32:
                yield more_warps, cap


def _attribute(compiled: Any, name: bytes) -> int:
    """A record is its format, name and length, the kernel's symbol, and then the value.

    Reading it takes no process, and no `cuobjdump`, which Triton itself does not need.
    """
    record = re.search(b"\x04" + name + b"\x08\x00....(....)", compiled.asm["cubin"], re.DOTALL)
    return int.from_bytes(record[1], "little") if record else 0
