"""Which of the functions that the recorder cannot translate are sure to change no tensor."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from voxkern.runtime import torch_internals as internals

_PROPERTIES = (
    "shape dtype device layout ndim itemsize is_cuda is_cpu is_xpu is_mps is_meta is_nested "
    "is_sparse is_quantized requires_grad grad_fn is_leaf"
)
_METHODS = (
    "size dim ndimension numel nelement stride storage_offset element_size is_contiguous "
    "is_floating_point is_complex is_conj is_neg is_inference get_device __len__ __hash__"
)
# Queries of metadata, which a placeholder answers as the stock tensor would.
QUESTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.is_floating_point, torch.numel]
)

# No schema says that ops named so update statistics, renormalize a weight, or pass a tensor on.
_UNDECLARED = "norm", "embedding", "rrelu", "observer", "backward", "stream"
_WAITS = "item", "cpu"  # after which a model may free the weights that its layers have read
_READERS = "__get__", "__getitem__", "float", "half", "bfloat16", "double", "cuda", "interpolate"
_PUBLIC_OWNERS = "torch", "torch.nn.functional", "torch.functional"
_OWNERS = *_PUBLIC_OWNERS, internals.NN_MODULE, internals.TENSOR_MODULE, None


def is_pure(function: Any, kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("out") is None and not kwargs.get("inplace") and _reads_only(function)


@functools.lru_cache(maxsize=4096)
def _reads_only(function: Any) -> bool:
    """Whether no schema of the ATen op with the function's name writes to an argument."""
    name = getattr(function, "__name__", "")
    if getattr(function, "__module__", None) not in _OWNERS or name in _READERS:
        return name in _READERS
    if name.startswith("_") or name.endswith("_") or name in _WAITS:
        return False
    if any(word in name for word in _UNDECLARED):
        return False
    schemas = internals.schemas_for(f"aten::{name}")
    arguments = [argument for schema in schemas for argument in schema.arguments]
    return bool(schemas) and not any(each.is_write and not each.is_out for each in arguments)
