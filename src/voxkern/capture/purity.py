"""Which of the functions that the recorder does not know cannot change a tensor."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_PROPERTIES = (
    "shape dtype device layout ndim itemsize is_cuda is_cpu is_xpu is_mps is_meta is_nested "
    "is_sparse is_quantized requires_grad grad_fn is_leaf"
)
_METHODS = (
    "size dim ndimension numel nelement stride storage_offset element_size is_contiguous "
    "is_floating_point is_complex is_conj is_neg is_inference get_device __len__ __hash__"
)
# A placeholder answers these as the stock tensor would.
QUESTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.is_floating_point, torch.numel]
)

# No schema says that these update statistics, renormalize a weight, or pass a tensor on.
_UNDECLARED = "norm", "embedding", "rrelu", "observer", "backward", "stream"
_WAITS = "item", "cpu"  # after which a model may free the weights that its layers have read
_READERS = {
    "__get__",
    "__getitem__",
    "float",
    "half",
    "bfloat16",
    "double",
    "cuda",
    "interpolate",
}
_OWNERS = "torch", "torch._C._nn", "torch.nn.functional", "torch.functional", "torch._tensor", None


def is_pure(function: Any, kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("out") is None and not kwargs.get("inplace") and _reads_only(function)


@functools.lru_cache(maxsize=4096)
def _reads_only(function: Any) -> bool:
    """By the schemas of the ATen op of the same name."""
    name = getattr(function, "__name__", "")
    if getattr(function, "__module__", None) not in _OWNERS or name in _READERS:
        return name in _READERS
    if name.startswith("_") or name.endswith("_") or name in _WAITS:
        return False
    if any(word in name for word in _UNDECLARED):
        return False
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    arguments = [argument for schema in schemas for argument in schema.arguments]
    return bool(schemas) and not any(each.is_write and not each.is_out for each in arguments)
