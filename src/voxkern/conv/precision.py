"""When PyTorch's own convolution would give up precision, which is the only time that ours may."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from voxkern.conv.arguments import Window
from voxkern.runtime.device import describe


def allows_tf32(dtype: torch.dtype) -> bool:
    """By the program's settings. NVIDIA's libraries put their variable above all of PyTorch's."""
    cudnn: Any = torch.backends.cudnn
    return (
        dtype == torch.float32
        and cudnn.enabled
        # `allow_tf32` raises once a program has used the newer setting, but this one reflects both.
        and cudnn.conv.fp32_precision == "tf32"
        and os.environ.get("NVIDIA_TF32_OVERRIDE", "1") == "1"
    )


def uses_tf32(dtype: torch.dtype, device: torch.device) -> bool:
    """In a layer that `always_runs_on_cudnn`."""
    return allows_tf32(dtype) and describe(device).has_tf32


def always_runs_on_cudnn(weight: Sequence[int], window: Window) -> bool:
    """For the others, PyTorch may choose a full-precision kernel of its own."""
    if not window.transposed:
        return window.groups == 1 or weight[1] > 1  # not depthwise
    axes = zip(window.padding, window.spread, strict=True)
    return all(after - before < stride for (before, after), stride in axes)  # the output padding


def cublas_sums_in_fp32(dtype: torch.dtype) -> bool:
    """A program may trade that for speed, as ComfyUI can. Its convolutions still sum in fp32."""
    return dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation
