"""The Hopper backend: the halo kernels for dense, stride-1 filters: 3x3 or 1x1 in a plane."""
