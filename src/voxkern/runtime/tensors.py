"""Which tensors our kernels may touch. They read memory directly, behind PyTorch's back."""

import torch
from torch.autograd import forward_ad

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
PLAIN_TYPES: set[type] = {torch.Tensor, torch.nn.Parameter}  # whose ops mean what they say


def obstacle(*tensors: torch.Tensor | None) -> str | None:
    """Why only PyTorch's own ops are right for these operands. No backend changes the answer."""
    compiling = torch.compiler.is_compiling()  # then our op is a node that PyTorch can see
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype not in DTYPES:
            return f"voxkern takes float32, float16 and bfloat16, not {tensor.dtype}"
        if type(tensor) not in PLAIN_TYPES:
            return f"{type(tensor).__name__} is a tensor subclass"
        if tensor.layout != torch.strided or (not compiling and tensor.is_neg()):
            return "an operand is not plain strided memory"
    if not compiling and is_intercepted():
        return "a tracer, a transform or a dispatch mode is active"
    return None


def is_intercepted() -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )
