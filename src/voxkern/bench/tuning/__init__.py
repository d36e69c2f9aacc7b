"""`voxkern tune`: which layers, the trial of their kernels, and what came of it."""
