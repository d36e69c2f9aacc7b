"""What any NVIDIA GPU can use: tile schedules, the epilogue, and the stem and head kernels."""
