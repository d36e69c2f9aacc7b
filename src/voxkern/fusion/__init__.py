"""From a graph of ops to a program of fused kernels. It knows nothing of models."""
