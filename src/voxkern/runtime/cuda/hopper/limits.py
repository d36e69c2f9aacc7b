"""The limits of sm_90a's TMA unit, from NVIDIA's driver API and PTX manuals.

Planners keep within these. The driver reports only some breaches: an im2col offset or a kernel's
integer that is too large just loses its upper bits. ring.cuh asserts the limits of
barriers and matrix descriptors, which depend only on the tile.
"""

# Any tensor map
MAX_STRIDE_BYTES = 2**40 - 16
MAX_BOX_SIDE = 256
SWIZZLE_BYTES = (32, 64, 128)

# A 5D im2col map. Its three spatial axes share 16 bits, so each gets five.
IM2COL_CORNERS = range(-16, 16)
MAX_IM2COL_OFFSET = 31  # from the filter's first tap to its last
MAX_IM2COL_STRIDE = 8
MAX_IM2COL_PIXELS = 1024
