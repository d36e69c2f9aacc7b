"""PyTorch's private names are all in one module, and losing them cannot break `import voxkern`."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import voxkern
from voxkern.runtime import torch_internals as internals

PACKAGE = Path(voxkern.__file__).parent
SOURCES = {
    path: ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
    if path != Path(internals.__file__)
}
ONLY_IN_CUDA_BUILDS = {"current_stream"}
OF_THE_STANDARD_LIBRARY = {"_asdict", "_fields", "_make", "_replace"}
OF_THE_STANDARD_LIBRARY |= {"_GeneratorContextManager", "_reconstructor", "_exit"}
OF_TRITON = {"_load_module_from_path"}

IMPORT_WITH_EVERY_PATH_MISSING = """
import importlib.util, sys

name = "voxkern.runtime.torch_internals"
spec = importlib.util.spec_from_file_location(name, sys.argv[1])
sys.modules[name] = internals = importlib.util.module_from_spec(spec)
spec.loader.exec_module(internals)
internals.PATHS.update({name: f"{path}_dropped" for name, path in internals.PATHS.items()})

import torch, voxkern

try:
    voxkern.accelerate(torch.nn.Conv2d(1, 1, 1))(torch.ones(1, 1, 1, 1))
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize("name", internals.PATHS)
def test_each_path_resolves(name):
    if name in ONLY_IN_CUDA_BUILDS and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build")
    pkgutil.resolve_name(internals.PATHS[name])


def test_the_private_attributes_exist():
    tensor, layer = torch.ones(2), torch.nn.ReLU()
    assert internals.base_of(tensor[:1]) is tensor
    assert internals.version_of(tensor.add_(1)) == 1
    assert internals.schema_of(torch.ops.aten.relu.default).name == "aten::relu"
    assert internals.default_validate_args(torch.distributions.Distribution) in (True, False)
    assert type(internals.replica_of(layer)) is torch.nn.ReLU
    assert not internals.is_compiled(layer)
    assert not internals.has_forward_ad_level()
    assert not internals.has_global_module_hooks()
    assert torch.Tensor.__torch_function__.__module__ == internals.TENSOR_MODULE
    assert torch.nn.functional.linear.__module__ == internals.NN_MODULE
    if torch.backends.cuda.is_built():
        assert all(hasattr(*place) for place in internals.synchronize_functions())


def test_a_subclass_with_torch_dispatch_has_no_torch_function():
    from voxkern.capture.placeholder import Placeholder

    assert Placeholder.__torch_function__ is torch.nn.Parameter.__torch_function__


def test_voxkern_imports_with_every_path_missing():
    command = [sys.executable, "-c", IMPORT_WITH_EVERY_PATH_MISSING, internals.__file__]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(
        r"voxkern needs \S+_dropped, which torch \S+ does not have\n", result.stdout
    )


@pytest.mark.parametrize("path", ["torch:_dropped", "torch._dropped:name"])
@pytest.mark.parametrize(
    "use",
    [bool, len, iter, lambda it: it(), lambda it: it.method(1), lambda it: isinstance(1, it)],
    ids=["bool", "len", "iter", "call", "method", "isinstance"],
)
def test_using_a_missing_name_says_which(monkeypatch, path, use):
    monkeypatch.setitem(internals.PATHS, "dropped", path)
    missing = internals.dropped
    del internals.dropped
    with pytest.raises(RuntimeError, match=f"voxkern needs {path}, which torch .* does not have"):
        use(missing)


def test_each_name_that_the_source_uses_is_defined():
    used = {
        node.attr
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "internals"
    }
    assert used <= {*internals.PATHS, *vars(internals)}
    assert used >= set(internals.PATHS)


def test_no_other_module_names_a_private_part_of_torch():
    ours = {name for tree in SOURCES.values() for name in defined(tree)}
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if is_private(node, ours | OF_THE_STANDARD_LIBRARY | OF_TRITON)
    ]
    assert not found


def defined(tree):
    """The names of the methods and attributes that a module's classes define."""
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def is_private(node, ours):
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        names = [node.value]
    elif isinstance(node, ast.Attribute):
        if re.match("_[^_]", node.attr) and node.attr not in ours:
            return True
        names = [ast.unparse(node)]
    else:
        return False
    return any(re.match(r"torch(\.\w+)*[.:]_[^_]", name) for name in names)
