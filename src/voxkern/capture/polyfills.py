"""Functions of PyTorch's that Dynamo stops at, in a form that it can trace."""

from contextlib import suppress
from typing import Any

import torch
from torch._dynamo.trace_rules import get_torch_obj_rule_map


def _script_isinstance(obj: Any, target_type: Any) -> Any:
    """Dynamo stops at the original, which MONAI's networks call on plain tensors."""
    if isinstance(target_type, type):
        return isinstance(obj, target_type)
    return torch._jit_internal._isinstance(obj, target_type)


with suppress(ValueError):  # someone else has told it
    get_torch_obj_rule_map().pop(torch.jit.isinstance, None)
    torch.compiler.substitute_in_graph(torch.jit.isinstance)(_script_isinstance)
