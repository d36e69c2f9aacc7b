"""PyTorch's ops under names that nobody patches.

A model's call has already been through any patch of `F.conv2d`, such as one for seamless tiles.
What we then leave to PyTorch must not go through it again. A patch may also be one of our own ops.
"""

from typing import Any

import torch

from voxkern.runtime import torch_internals as internals

ops: Any = internals.functions
aten: Any = torch.ops.aten  # the rest, which take a little longer to call
