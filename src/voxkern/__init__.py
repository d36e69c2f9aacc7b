"""GPU kernels for 3D and video networks. The names below are the whole public API."""

from voxkern.conv.ops import conv2d, conv3d
from voxkern.models.accelerate import accelerate, restore
from voxkern.models.explain import explain
from voxkern.runtime.backend import backend

__version__ = "0.1.0"
__all__ = ["accelerate", "backend", "conv2d", "conv3d", "explain", "restore"]
