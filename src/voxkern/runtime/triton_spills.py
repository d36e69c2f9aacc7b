"""Building a Triton kernel again, with more registers, where it spills.

Left to itself, ptxas may spill to fit another block on an SM, though it cannot know whether shared
memory has room for one. Which variants it does that to changes with the GPU and with its version.
Giving every kernel all registers would cost the others their occupancy.
"""

import re
from collections.abc import Callable
from typing import Any

_COUNTS = 96, 128, 168, 255  # the most for a thread, if an SM is to hold 20, 16, 12 and 8 warps
_SM_REGISTERS = 64 * 1024
_STACK_BYTES, _REGISTERS = b"\x12", b"\x2f"  # attributes in a cubin's .nv.info


def unspilled(compiled: Any, rebuild: Callable[[int], Any]) -> Any:
    """The build with the fewest registers that does not spill, or `compiled` if they all do.

    Hopper's builds stay as they were measured.
    """
    target = compiled.metadata.target
    if target.backend != "cuda" or target.arch == 90 or not _attribute(compiled, _STACK_BYTES):
        return compiled
    used, most = (
        _attribute(compiled, _REGISTERS),
        _SM_REGISTERS // (32 * compiled.metadata.num_warps),
    )
    builds = (rebuild(count) for count in _COUNTS if used <= count <= most)
    return next((build for build in builds if not _attribute(build, _STACK_BYTES)), compiled)


def _attribute(compiled: Any, name: bytes) -> int:
    """A record is its format, name and length, the kernel's symbol, and then the value.

    Reading it takes no process, and no `cuobjdump`, which Triton itself does not need.
    """
    record = re.search(b"\x04" + name + b"\x08\x00....(....)", compiled.asm["cubin"], re.DOTALL)
    return int.from_bytes(record[1], "little") if record else 0
