"""The limits of sm_90a, from NVIDIA's driver API and PTX manuals.

Planners keep within these. The driver reports only some breaches: an im2col offset or a kernel's
integer that is too large just loses its upper bits. include/ring.cuh asserts the limits of
barriers and matrix descriptors, which depend only on the tile.
"""

MOST_THREADS = 1024
MOST_SHARED_BYTES = 227 * 1024

# TMA's coordinates are signed 32-bit integers. The rest is room for a tile that overhangs.
MOST_COUNT = 2**31 - 2**16

# Any tensor map
MOST_STRIDE_BYTES = 2**40 - 16
MOST_BOX_SIDE = 256
SWIZZLE_BYTES = (32, 64, 128)

# A 5D im2col map. Its three spatial axes share 16 bits, so each gets five.
IM2COL_CORNERS = range(-16, 16)
MOST_IM2COL_OFFSET = 31  # from the filter's first tap to its last
MOST_IM2COL_STRIDE = 8
MOST_IM2COL_PIXELS = 1024


def require(condition: bool, limit: str, subject: object) -> None:
    """For what a planner has promised: an error is better than a wrong result."""
    if not condition:
        raise RuntimeError(f"voxkern planned a launch past {limit}, which is a bug: {subject}")
