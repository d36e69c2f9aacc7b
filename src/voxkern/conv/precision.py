"""When PyTorch's own convolution would give up precision, which is the only time that ours may."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Self

import torch

from voxkern.conv.params import ConvParams
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.arguments import autocast_dtype
from voxkern.runtime.device import describe


class CudnnSettings(NamedTuple):
    """The global cuDNN settings that change a result. A deferred call must run under its own."""

    enabled: bool
    deterministic: bool
    # `allow_tf32` raises once a program has used this newer setting, which reflects both.
    fp32_precision: str

    @classmethod
    def now(cls) -> Self:
        precision = internals.fp32_precision("cuda", "conv")
        return cls(internals.cudnn_enabled(), internals.cudnn_deterministic(), precision)

    @property
    def allows_tf32(self) -> bool:
        """NVIDIA_TF32_OVERRIDE outranks all of PyTorch's settings, as in NVIDIA's libraries."""
        allowed = self.enabled and self.fp32_precision == "tf32"
        return allowed and os.environ.get("NVIDIA_TF32_OVERRIDE", "1") == "1"

    @contextmanager
    def in_force(self) -> Iterator[None]:
        present = self.now()
        if present == self:
            yield
            return
        self._apply()
        try:
            yield
        finally:
            present._apply()

    def _apply(self) -> None:
        internals.set_cudnn_enabled(self.enabled)
        internals.set_cudnn_deterministic(self.deterministic)
        internals.set_fp32_precision("cuda", "conv", self.fp32_precision)


def allows_tf32(dtype: torch.dtype) -> bool:
    """Whether the program's settings let a convolution of this type use TF32."""
    return dtype == torch.float32 and CudnnSettings.now().allows_tf32


def uses_tf32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether PyTorch would use TF32 on this device, in a layer that `always_runs_on_cudnn`."""
    return allows_tf32(dtype) and describe(device).has_tf32


def always_runs_on_cudnn(weight: Sequence[int], params: ConvParams) -> bool:
    """Whether PyTorch gives this layer to cuDNN. If not, it may take a full-precision kernel."""
    if not params.transposed:
        return params.groups == 1 or weight[1] > 1  # not depthwise
    stride, _, output_padding = params.for_torch(weight[2:])
    return all(added < step for added, step in zip(output_padding, stride, strict=True))


def autocast_only_to(dtype: torch.dtype, tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Suspend an autocast to another type, as around `backward` or an exported program."""
    is_harmless = autocast_dtype(tensor) in (None, dtype)
    return nullcontext() if is_harmless else torch.autocast(tensor.device.type, enabled=False)


def cublas_sums_in_fp32(dtype: torch.dtype) -> bool:
    """A program may let matmuls accumulate in fp16, as ComfyUI can. Convolutions may not."""
    return dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation
