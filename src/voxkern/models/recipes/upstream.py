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

from voxkern.models.stand_in import is_pytorchs

# For each class, the digests of its `forward` and its helpers.
_DIFFUSERS = {  # 0.35 to 0.43
    "AvgDown3D": "81ca0a4a6f1b",
    "CogVideoXCausalConv3d": "d46c77c94931 d633c513d65e",
    "CogVideoXDownsample3D": "bbf14f2974d3",
    "CogVideoXResnetBlock3D": "1d4a8d52e34c",
    "CogVideoXSafeConv3d": "0db4263b6669",
    "CogVideoXSpatialNorm3D": "7627f8c445a5",
    "CogVideoXUpsample3D": "36985006c5b3",
    "Downsample2D": "17488995ff51",
    "DupUp3D": "dbb351d1c1c9",
    "HunyuanVideoCausalConv3d": "b5d6453c0b4b",
    "HunyuanVideoResnetBlockCausal3D": "b91d8a4442c8",
    "HunyuanVideoUpsampleCausal3D": "4c14fed7645c",
    "LTXVideoCausalConv3d": "c0545a31653c",
    "LTXVideoDecoder3d": "ababed33579c",
    "LTXVideoResnetBlock3d": "a873c165d511",
    "LTXVideoUpsampler3d": "f9abc03c1f5c",
    "RMSNorm": "8486c8e24319 ae09ce5e224c",
    "ResnetBlock2D": "bf042f9657f3 b1e19b913119",
    "Upsample2D": "6c3d50ed9548 cd9e6af13624",
    "WanCausalConv3d": "32ed46919f4f",
    "WanDecoder3d": "f9b87c911f9d 0cc912ad0b1c",
    "WanRMS_norm": "f0d69c05bc41 db9ab7efbe1d",
    "WanResample": "d1f15c272c20",
    "WanResidualBlock": "6ae026e00ab4",
    "WanResidualDownBlock": "a4261b19b193 381d69eb275c",
    "WanResidualUpBlock": "ea41209d6a5e 71bc304e943d",
    "WanUpBlock": "19f4f585a6fd 2dc0c3495122",
    "WanUpsample": "0eb1fb3384f7",
}
_DIGESTS = {
    "diffusers": _DIFFUSERS,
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
    return "" if _digests_of(kind) is None else kind.__name__


def ranks_of(kind: type) -> tuple[int, ...]:
    """Of the batches that it takes."""
    if kind.__name__ not in _DIFFUSERS:
        return 4, 5
    return (4,) if kind.__name__.endswith("2D") else (5,)


@functools.lru_cache(maxsize=1024)
def _digests_of(kind: type) -> str | None:
    return _DIGESTS.get(kind.__module__.partition(".")[0], {}).get(kind.__name__)


def has_known_code(module: object) -> bool:
    """Asked on every call, since a program may patch a class, or an instance, at any time."""
    kind: type = type(module)
    for owner, name, digests in _forward_methods(kind):
        method = getattr(owner, name)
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
