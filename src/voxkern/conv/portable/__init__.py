"""The Triton backend: every valid convolution, on any GPU that Triton drives."""
