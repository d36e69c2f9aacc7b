"""GPU kernels for 3D and video networks. The names below are the whole public API."""

from voxkern.capture.accelerate import accelerate, restore
from voxkern.capture.explain import explain
from voxkern.conv.ops import conv2d, conv3d, conv_transpose2d, conv_transpose3d
from voxkern.norm.ops import batch_norm, group_norm, instance_norm, rms_norm
from voxkern.permute.ops import permute
from voxkern.pool.ops import max_pool3d
from voxkern.reduce.ops import amax, amin, argmax, argmin, mean, sum, var_mean
from voxkern.runtime.backend import backend

__version__ = "0.1.0"
__all__ = [
    "accelerate",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "backend",
    "batch_norm",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "conv_transpose3d",
    "explain",
    "group_norm",
    "instance_norm",
    "max_pool3d",
    "mean",
    "permute",
    "restore",
    "rms_norm",
    "sum",
    "var_mean",
]
