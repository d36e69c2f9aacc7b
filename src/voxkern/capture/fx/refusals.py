"""Refusing the graphs that would not do what the model's code does, if run with no AOTAutograd."""

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import re
from pathlib import Path
from types import CodeType

import torch
from torch import fx

from voxkern.capture.calls.translation import Unknown, require
from voxkern.runtime import torch_internals as internals

_PYTORCH = str(Path(torch.__file__).parent)
_NOT_THE_MODELS = _PYTORCH, "<frozen"
# The `__exit__` of a `contextmanager` catches only what its generator catches.
_GENERATORS_EXIT = contextlib._GeneratorContextManager.__exit__.__code__


def check_it_runs_as_it_is(module: fx.GraphModule) -> None:
    # Dynamo replays a copy of a model's own generator, which would never advance.
    draws = internals.dynamo_translator().output.random_calls
    require(not draws, "it draws from Python's random numbers")
    traces = set()
    for node in module.graph.nodes:
        if isinstance(node.target, internals.HigherOrderOperator):
            # A checkpoint would draw other random numbers, and a custom function would lose its
            # second derivative, both silently.
            raise Unknown(f"it calls {node.target.name()}")
        if node.op.startswith("call"):
            traces.add(node.stack_trace or "")
    for file, line in set(re.findall(r'File "(.*)", line (\d+)', "\n".join(traces))):
        is_caught = not file.startswith(_PYTORCH) and int(line) in _lines_in_a_try(file)
        require(not is_caught, f"it may catch an op's error, in line {line} of {Path(file).name}")
    for code in internals.tracing_context().traced_code:
        is_caught = not code.co_filename.startswith(_NOT_THE_MODELS) and _may_catch_unseen(code)
        require(not is_caught, f"it may catch an op's error, in {code.co_qualname}")


def _may_catch_unseen(code: CodeType) -> bool:
    """Whether a context manager, or code with no source, may catch an op's error."""
    if code.co_name == "__exit__":
        return code is not _GENERATORS_EXIT
    if code.co_flags & inspect.CO_GENERATOR or not linecache.getlines(code.co_filename):
        names = " ".join(instruction.opname for instruction in dis.get_instructions(code))
        return bool(re.search("CHECK_E(XC|G)_MATCH|PUSH_EXC_INFO POP_TOP", names))
    return False


@functools.lru_cache(maxsize=256)
def _lines_in_a_try(file: str) -> frozenset[int]:
    """The lines of a file that are in a `try` with an `except`, which a graph could not reach."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # such as a notebook's cell
        return frozenset()
    bodies = [node.body for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers]
    spans = (range(body[0].lineno, (body[-1].end_lineno or 0) + 1) for body in bodies)
    return frozenset(line for span in spans for line in span)
