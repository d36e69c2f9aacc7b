"""The versions of other libraries' code that the recipes were written against.

A digest covers a method's arguments and statements, but not its comments, annotations or layout.
To admit a new release, compare its method with the recipe, and add what `digest` returns for it.
"""

import ast
import functools
import hashlib
import inspect
from types import CodeType
from typing import Any

from torch import nn

from voxkern.capture.attach import unwrapped
from voxkern.models.stand_in import is_pytorchs

# For each class, the digests of its `forward` and its helpers.
_DIGESTS = {
    "dynamic_network_architectures": {
        "BasicBlockD": "58aac3673160",
        "ConvDropoutNormReLU": "a35d940cfda2",
    },  # 0.3.1, 0.4.4
    "monai": {  # 1.4 to 1.6
        "ADN": "",
        "Convolution": "",
        "MedNeXtBlock": "1368562ccc10",
        "MedNeXtDownBlock": "a8cc91a506c2",
        "MedNeXtUpBlock": "9e3f852feb11",
        "UpCat": "44e936e19c2d",
    },
}


def name_of(module: object) -> str:
    """Of its class. Empty for one that is not listed, such as a subclass or a namesake."""
    kind: type = type(module)
    return kind.__name__ if is_listed(kind) else ""


def is_listed(kind: type) -> bool:
    return _digests_of(kind) is not None


@functools.lru_cache(maxsize=1024)
def _digests_of(kind: type) -> str | None:
    return _DIGESTS.get(kind.__module__.partition(".")[0], {}).get(kind.__name__)


def has_known_code(module: object) -> bool:
    """Asked on every call, since a program may patch a class, or an instance, at any time."""
    kind: type = type(module)
    for owner, name, digests in _forward_methods(kind):
        method = unwrapped(getattr(owner, name))
        if digests:
            replaced = name != "forward" and name in vars(module)  # block.py looks at `forward`
            if replaced or digest(getattr(method, "__code__", None)) not in digests:
                return False
        elif not is_pytorchs(method):
            return False
    return True


@functools.cache
def _forward_methods(kind: type) -> list[tuple[type, str, list[str]]]:
    """Each one's class, name and digests. Those that come from PyTorch have no digests."""
    return [
        (owner, name, (_digests_of(owner) or "").split())
        for owner in kind.__mro__[: kind.__mro__.index(nn.Module)]
        for name, method in vars(owner).items()
        if name == "forward" or (name.endswith("_forward") and callable(method))
    ]


@functools.cache
def digest(code: CodeType) -> str | None:
    """None where the source is missing, or is not that of a method."""
    try:
        tree: Any = ast.parse(f"class Owner:\n{inspect.getsource(code)}")
    except (OSError, TypeError, SyntaxError):
        return None
    method = tree.body[0].body[0]
    if not isinstance(method, ast.FunctionDef):
        return None
    if ast.get_docstring(method):
        del method.body[0]
    method.returns = None
    for node in ast.walk(method.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return hashlib.sha256(ast.unparse(method).encode()).hexdigest()[:12]
