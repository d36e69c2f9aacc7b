"""What only the `hopper` backend needs: NVRTC, the driver API, and the shared CUDA headers."""
