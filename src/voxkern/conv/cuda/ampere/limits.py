"""The kernels here fit the smallest GPU that they run on."""

from voxkern.runtime.specs import SPECS

SHARED_BYTES = min(spec.shared_bytes for spec in SPECS.values())
MMA_FLOPS = 2 * 16 * 8 * 16  # of one instruction. In TF32 it does half, in the same time.
LDMATRIX_CYCLES = 4  # for which one instruction holds shared memory
