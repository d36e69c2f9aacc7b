"""Kernels for layers whose channels are too few to fill a wgmma: depthwise, stems and heads."""
