"""Functions of PyTorch's that Dynamo stops at, in a form that it can trace."""

from contextlib import suppress
from typing import Any

import torch

from voxkern.runtime import torch_internals as internals

_isinstance = internals.script_isinstance  # looked up here, as Dynamo traces the function below


def _script_isinstance(obj: Any, target_type: Any) -> Any:
    """Dynamo stops at `torch.jit.isinstance`, which MONAI's networks call on plain tensors."""
    if isinstance(target_type, type):
        return isinstance(obj, target_type)
    return _isinstance(obj, target_type)


with suppress(ValueError):  # another library has registered a substitute
    internals.dynamo_rules().pop(torch.jit.isinstance, None)
    torch.compiler.substitute_in_graph(torch.jit.isinstance)(_script_isinstance)
