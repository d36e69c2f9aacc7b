"""What any NVIDIA GPU can use: NVRTC, launches and CUDA graphs."""
