"""Kernels in CUDA C++, which NVRTC compiles."""
