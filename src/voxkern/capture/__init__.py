"""Turning a model's calls into a graph: `accelerate`, `explain` and the torch.compile backend."""
