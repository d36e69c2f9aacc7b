"""Whether a call may take our kernels. They read memory directly, behind PyTorch's back."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from voxkern.runtime.backend import LeftToTorch, current_backend, decline
from voxkern.runtime.device import Device, describe
from voxkern.runtime.library import is_compiling

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
PLAIN_TYPES: set[type] = {Tensor, torch.nn.Parameter}  # whose ops mean what they say

_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_transforms = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


def obstacle(*tensors: Tensor | None, any_dtype: bool = False) -> str | None:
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
    return bool(
        _dispatch_modes() or _has_transforms() or _is_tracing() or forward_ad._current_level >= 0
    )


def device_obstacle(device: Device, backend: str) -> str | None:
    """Why this backend runs none of our kernels on this device."""
    if backend == "torch":
        return "the torch backend was chosen"
    if backend == "hopper":
        return device.no_hopper
    return (backend == "auto" and device.no_auto) or device.no_triton


def obstacle_on(device: torch.device, backend: str) -> str | None:
    return device_obstacle(describe(device), backend)


# What `torch.compiler.assume_constant_result` does, without the second that importing Dynamo takes.
obstacle_on._dynamo_marked_constant = True  # type: ignore[attr-defined]


def route(input: Tensor, *others: Tensor | None, any_dtype: bool = False) -> LeftToTorch | None:
    """For an op whose one kernel is Triton's: None if it runs, whatever the input's shape."""
    backend = current_backend()
    reason = obstacle(input, *others, any_dtype=any_dtype) or obstacle_on(input.device, backend)
    if reason or backend == "hopper":
        return decline(backend, reason or "only convolutions have a Hopper kernel")
    return LeftToTorch("the input is empty, so no kernel runs") if input.numel() == 0 else None


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a generator is three times slower
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def may_be_recomputing(input: Tensor, *others: Tensor | None) -> bool:
    """A checkpoint cannot see the backend of its first pass, yet must save the same tensors."""
    if torch.compiler.is_compiling() or obstacle(input, *others) or input.numel() == 0:
        return False
    return may_be_in_a_checkpoint() and not obstacle_on(input.device, "triton")


def may_be_in_a_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and torch.is_grad_enabled()


def cannot_run_triton(tensor: Tensor) -> bool:
    return bool(obstacle(tensor, any_dtype=True) or obstacle_on(tensor.device, "triton"))


def backward_needs_torch(*gradients: Tensor | None, any_dtype: bool = False) -> bool:
    """Our backward kernels cannot be differentiated again, or run on a batch of gradients."""
    if is_compiling():
        return False
    return torch.is_grad_enabled() or bool(
        obstacle(*gradients, any_dtype=any_dtype)
        or any(g is not None and not torch._C._has_storage(g) for g in gradients)
    )
