"""Random programs for Dynamo, which cannot follow their dice: each is written down as it runs."""

import operator
import random

import torch
import torch.nn.functional as F
from programs import Program, random_input
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import voxkern

OPERATORS = {"add": operator.add, "mul": operator.mul, "add_": operator.iadd}


class Source(str):
    __repr__ = str.__str__


class Scribe(TorchFunctionMode):
    def __init__(self, names):
        super().__init__()
        self.names, self.tensors, self.lines, self.scope = names, [], [], {"torch": torch}

    def spelled(self, value):
        if isinstance(value, torch.Tensor):
            return Source(self.names[id(value)])
        if isinstance(value, torch.Size):
            return tuple(value)
        return Source(f"torch.{value!r}") if isinstance(value, torch.device) else value

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        results = [each for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor)]
        if not results and name != "__setitem__":
            return result
        args, kwargs = pytree.tree_map(self.spelled, (args, kwargs or {}))
        if getattr(torch.Tensor, name, None) is function and name not in OPERATORS:
            call = f"{args[0]}.{name}(*{args[1:]}, **{kwargs})"
        else:
            self.scope[f"f{len(self.lines)}"] = OPERATORS.get(name, function)
            call = f"f{len(self.lines)}(*{args}, **{kwargs})"
        self.tensors += results  # so that no other gets their ids
        names = [self.names.setdefault(id(each), f"t{len(self.names)}") for each in results]
        target = ", ".join(names) + "," * isinstance(result, tuple) if names else "_"
        self.lines.append(f"{target} = {call}")
        return result


def written_down(seed, input):
    """A module with the same parameters and calls, or None if autograd refuses one of them."""
    program, input = Program(seed), input.detach().requires_grad_().clone()
    state = dict(program.named_parameters()) | dict(program.named_buffers())
    names = {id(t): f"self.{name}" for name, t in state.items()} | {id(input): "input"}
    names |= {id(t): f"self.weights[{name!r}]" for name, t in program.weights.items()}
    try:
        with voxkern.backend("torch"), Scribe(names) as scribe:
            results = program(input)
    except RuntimeError:
        return None
    stored = [scribe.spelled(entry["tensor"]) for entry in program.stored]
    lines = [
        *scribe.lines,
        f"self.stored = {stored}",
        f"return {list(map(scribe.spelled, results))}",
    ]
    source = "def forward(self, input):\n    " + "\n    ".join(lines)
    exec(source, scribe.scope)
    return type("Written", (Program,), {"forward": scribe.scope["forward"], "source": source})


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return 3 * x**2 * gradient


class Outer(nn.Module):
    """A program, called plainly, in a checkpoint or after a custom function."""

    def __init__(self, inner, how):
        super().__init__()
        self.inner, self.how = inner, how

    def dropped(self, x):
        return self.inner(F.dropout(x, 0.2))

    def forward(self, x):
        if self.how == "checkpoint":
            return checkpoint(self.dropped, x, use_reentrant=False)
        return self.inner(Cube.apply(x.tanh()) if self.how == "function" else x)


def trained(seed, attempts=20):
    """A function from `prepare` to the model's tensors and its gradients, for which stock works."""
    for attempt in range(seed * attempts, (seed + 1) * attempts):
        draw = random.Random(f"input {attempt}")
        input = random_input(draw, attempt)
        how = draw.choice(["plain", "plain", "plain", "checkpoint", "function"])
        if (kind := written_down(attempt, input)) is None:
            continue

        def results_of(prepare, kind=kind, attempt=attempt, input=input, how=how):
            torch.manual_seed(attempt)
            model, leaf = prepare(Outer(kind(attempt), how)), input.clone().requires_grad_()
            given = leaf.clone()
            tensors = [given, *model(given), *model.inner.stored]
            loss = sum(each.sin().mean() for each in tensors if each.requires_grad)
            wanted = [leaf, *model.parameters(), *(t for t in tensors[1:] if t.requires_grad)]
            gradients = torch.autograd.grad(loss, wanted, allow_unused=True)
            return [*tensors, *model.buffers()], gradients

        try:
            results_of(lambda model: model, how="plain")  # a checkpoint would not notice
        except RuntimeError:  # it writes to a tensor that autograd has saved
            continue
        return results_of, how, kind.source
    raise AssertionError("autograd refuses every program")
