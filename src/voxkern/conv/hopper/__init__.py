"""The Hopper backend: the halo kernel for dense, stride-1 filters that are 3x3 in each plane."""
