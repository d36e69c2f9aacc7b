"""Every private name of PyTorch's that we use, each with the reason that no public one serves.

A name is looked up on first use. If a release has dropped it, only the feature that calls it fails,
with an error that says so, and `import voxkern` still works.
"""

import functools
import pkgutil
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function")

PATHS = {
    # The public forms take a microsecond or more, and these are called for every launch.
    "current_device": "torch._C:_accelerator_getDeviceIndex",
    "current_stream": "torch._C:_cuda_getCurrentRawStream",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "cudnn_enabled": "torch._C:_get_cudnn_enabled",
    "cudnn_deterministic": "torch._C:_get_cudnn_deterministic",
    "fp32_precision": "torch._C:_get_fp32_precision_getter",
    # The public setters raise once a program has called `disable_global_flags`.
    "set_cudnn_enabled": "torch._C:_set_cudnn_enabled",
    "set_cudnn_deterministic": "torch._C:_set_cudnn_deterministic",
    "set_fp32_precision": "torch._C:_set_fp32_precision_setter",
    # Nothing public says whether a mode, a transform or a hook would see an op.
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "dispatch_mode": "torch._C:_get_dispatch_mode",
    "FAKE_MODE": "torch._C:_TorchDispatchModeKey.FAKE",
    "has_transforms": "torch._C:_are_functorch_transforms_active",
    "has_storage": "torch._C:_has_storage",
    "is_jit_tracing": "torch._C:_is_tracing",
    "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    # The functions of `torch`, in a namespace that a program cannot patch.
    "functions": "torch._C:_VariableFunctions",
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    try:
        found = pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError):
        found = functools.partial(_missing, PATHS[name])
    globals()[name] = found
    return found


def _missing(path: str, *args: object, **kwargs: object) -> None:
    raise RuntimeError(f"voxkern needs {path}, which torch {torch.__version__} does not have")


def has_forward_ad_level() -> bool:
    """The public `unpack_dual` asks about one tensor, and takes a microsecond for each."""
    return torch.autograd.forward_ad._current_level >= 0


def schema_of(op: Any) -> Any:
    return op._schema


def constant_for_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
