"""Whether a call may take our kernels. They read memory directly, behind PyTorch's back."""

from collections.abc import Iterator

import torch
from torch import Tensor

from voxkern.runtime import torch_internals as internals
from voxkern.runtime.backend import CUDA_BACKENDS, Fallback, current_backend, fall_back
from voxkern.runtime.device import describe
from voxkern.runtime.library import is_compiling
from voxkern.runtime.specs import GpuSpec

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
PLAIN_TYPES: set[type] = {Tensor, torch.nn.Parameter}  # whose ops mean what they say


def unsupported(*tensors: Tensor | None, any_dtype: bool = False) -> str | None:
    """Why only PyTorch's own ops are right for these operands. No backend changes the answer."""
    compiling = torch.compiler.is_compiling()  # then our op is a node that PyTorch can see
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype not in DTYPES:
            if not any_dtype:
                return f"voxkern takes float32, float16 and bfloat16, not {tensor.dtype}"
            if tensor.dtype.itemsize > 8 or tensor.is_quantized:
                return f"voxkern copies plain types of up to 8 bytes, not {tensor.dtype}"
            if not compiling and tensor.is_conj():
                return "an operand is a conjugate view"
        if type(tensor) not in PLAIN_TYPES:
            return f"{type(tensor).__name__} is a tensor subclass"
        if tensor.layout != torch.strided or (not compiling and tensor.is_neg()):
            return "an operand is not plain strided memory"
    if not compiling and is_transformed():
        return "a tracer, a transform or a dispatch mode is active"
    return None


def is_transformed() -> bool:
    """Whether a dispatch mode, a functorch transform, a tracer or forward AD is active."""
    return bool(
        internals.dispatch_modes()
        or internals.has_transforms()
        or internals.is_jit_tracing()
        or internals.has_forward_ad_level()
    )


def unsupported_gpu(gpu: GpuSpec, backend: str) -> str | None:
    """Why this backend runs none of our kernels on this device."""
    if backend == "torch":
        return "the torch backend was chosen"
    if backend == "hopper":
        return gpu.no_hopper
    if backend == "ampere":
        return gpu.no_ampere
    return (backend == "auto" and gpu.no_auto) or gpu.no_triton


@internals.constant_for_dynamo
def unsupported_on(device: torch.device, backend: str) -> str | None:
    return unsupported_gpu(describe(device), backend)


def unsupported_devices(tensors: Iterator[Tensor], backend: str) -> str:
    """Why our kernels cannot run on the first tensor's device, if they can on no other's either."""
    first = next(tensors, None)
    reason = first is not None and unsupported_on(first.device, backend)
    if reason and all(unsupported_on(each.device, backend) for each in tensors):
        return reason
    return ""


def route(input: Tensor, *others: Tensor | None, any_dtype: bool = False) -> Fallback | None:
    """Choose for an op that has only a Triton kernel: None if that runs, or else the fallback."""
    backend = current_backend()
    reason = unsupported(input, *others, any_dtype=any_dtype) or unsupported_on(
        input.device, backend
    )
    if reason or backend in CUDA_BACKENDS:
        return fall_back(backend, reason or "only convolutions have a CUDA kernel")
    return Fallback("the input is empty, so no kernel runs") if input.numel() == 0 else None


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a generator is three times slower
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def may_be_recomputing(input: Tensor, *others: Tensor | None) -> bool:
    """Whether this may be a checkpoint's recomputation. That cannot see the backend of its first
    pass, yet must save the same tensors.
    """
    if torch.compiler.is_compiling() or unsupported(input, *others) or input.numel() == 0:
        return False
    return may_be_in_a_checkpoint() and not unsupported_on(input.device, "triton")


def may_be_in_a_checkpoint() -> bool:
    hooks = internals.saved_tensor_hooks(False)
    return hooks is not None and torch.is_grad_enabled()


def cannot_run_triton(tensor: Tensor) -> bool:
    return bool(unsupported(tensor, any_dtype=True) or unsupported_on(tensor.device, "triton"))


def backward_needs_torch(*gradients: Tensor | None, any_dtype: bool = False) -> bool:
    """Our backward kernels cannot be differentiated again, or run on a batch of gradients."""
    if is_compiling():
        return False
    return torch.is_grad_enabled() or bool(
        unsupported(*gradients, any_dtype=any_dtype)
        or any(g is not None and not internals.has_storage(g) for g in gradients)
    )
