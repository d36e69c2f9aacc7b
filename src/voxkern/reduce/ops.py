"""The public reductions: checks, autocast and autograd."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from voxkern.reduce import reference
from voxkern.reduce.problem import Problem
from voxkern.runtime import routing, trace
from voxkern.runtime.arguments import Sizes, autocast_dtype, check_tensor, distinct_dims, real
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import custom_op, fast_apply
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_key

Dims = tuple[int, ...]


class Request(NamedTuple):
    op: str  # the fields are as in `Problem`
    dims: Dims
    keepdim: bool
    dtype: torch.dtype
    correction: float = 0.0


class NumpyNames(TypedDict, total=False):
    """PyTorch takes these in place of `dim` and `keepdim`."""

    axis: Sizes | None
    keepdims: bool


def sum(
    input: Tensor,
    dim: Sizes | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **aliases: Unpack[NumpyNames],
) -> Tensor:
    """`torch.sum`."""
    return _reduce("sum", input, dim, keepdim, aliases, dtype)[0]


def mean(
    input: Tensor,
    dim: Sizes | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **aliases: Unpack[NumpyNames],
) -> Tensor:
    """`torch.mean`."""
    return _reduce("mean", input, dim, keepdim, aliases, dtype)[0]


def amax(
    input: Tensor, dim: Sizes | None = None, keepdim: bool = False, **aliases: Unpack[NumpyNames]
) -> Tensor:
    """`torch.amax`. NaN wins, and ties share the gradient."""
    return _reduce("amax", input, dim, keepdim, aliases)[0]


def amin(
    input: Tensor, dim: Sizes | None = None, keepdim: bool = False, **aliases: Unpack[NumpyNames]
) -> Tensor:
    """`torch.amin`. NaN wins, and ties share the gradient."""
    return _reduce("amin", input, dim, keepdim, aliases)[0]


def argmax(
    input: Tensor, dim: Sizes | None = None, keepdim: bool = False, **aliases: Unpack[NumpyNames]
) -> Tensor:
    """`torch.argmax`. Over several axes, the index counts them flattened, in the input's order."""
    return _reduce("argmax", input, dim, keepdim, aliases)[0]


def argmin(
    input: Tensor, dim: Sizes | None = None, keepdim: bool = False, **aliases: Unpack[NumpyNames]
) -> Tensor:
    """`torch.argmin`. Over several axes, the index counts them flattened, in the input's order."""
    return _reduce("argmin", input, dim, keepdim, aliases)[0]


def var_mean(
    input: Tensor,
    dim: Sizes | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Unpack[NumpyNames],
) -> tuple[Tensor, Tensor]:
    """`torch.var_mean`. The variance keeps its accuracy beside a large mean."""
    if isinstance(dim, bool) and unbiased is None:  # as in `var_mean(input, False)`
        dim, unbiased = None, dim
    if unbiased is not None:
        if not isinstance(unbiased, bool):
            raise TypeError(f"unbiased must be a bool, but got {unbiased!r}")
        if correction is not None:
            raise TypeError(f"give unbiased={unbiased} or correction={correction}, but not both")
        correction = 1 if unbiased else 0
    correction = 1.0 if correction is None else real("correction", correction)
    variance, mean = _reduce("var_mean", input, dim, keepdim, aliases, correction=correction)
    if torch.compiler.is_compiling() and routing.needs_gradient(input):
        # The compiler gives an unused variance a gradient of zero, which would propagate its NaN.
        (mean,) = _reduce("mean", input, dim, keepdim, aliases)
    return variance, mean


def _reduce(
    op: str,
    input: Tensor,
    dim: Sizes | None,
    keepdim: bool,
    aliases: NumpyNames,
    dtype: torch.dtype | None = None,
    correction: float = 0.0,
) -> Sequence[Tensor]:
    check_tensor("input", input)
    if aliases:
        dim, keepdim = _with_aliases(op, dim, keepdim, aliases)
    if not isinstance(keepdim, bool):
        raise TypeError(f"keepdim must be a bool, but got {keepdim!r}")
    dims = _parse_dims(op, input, dim)
    if dtype is not None:
        dtype = _parse_dtype(dtype)
        # The kernel adds in fp32. PyTorch's sum rounds each term to a narrower `dtype` first.
        rounds_terms = op == "sum" and dtype != torch.float32
        if rounds_terms or dtype not in routing.DTYPES or input.dtype not in routing.DTYPES:
            input = input.to(dtype)
    if fallback := routing.route(input):
        trace.note(op, fallback, input)
        return reference.reduce(op, input, dims, keepdim, correction, dtype)

    if dtype is None:
        dtype = torch.int64 if op.startswith("arg") else input.dtype
        if op == "sum" and not input.is_cpu and autocast_dtype(input):
            dtype = torch.float32  # as autocast does on a GPU
    request = Request(op, dims, keepdim, dtype, correction)
    if routing.needs_gradient(input) and dtype.is_floating_point:
        return _differentiable(input, request)  # type: ignore[no-any-return]
    return _forward(input, request, False)


def _with_aliases(
    op: str, dim: Sizes | None, keepdim: bool, aliases: NumpyNames
) -> tuple[Sizes | None, bool]:
    for name in aliases:
        if name not in ("axis", "keepdims"):
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
    if "axis" in aliases and dim is not None:
        raise TypeError(f"give dim={dim} or axis={aliases['axis']}, but not both")
    if "keepdims" in aliases and keepdim:
        raise TypeError(f"give keepdim={keepdim} or keepdims={aliases['keepdims']}, but not both")
    return aliases.get("axis", dim), aliases.get("keepdims", keepdim)


def _parse_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in (bool, int, float, complex):
        raise TypeError(f"dtype must be a torch.dtype, but got {dtype!r}")
    return torch.empty(0, dtype=dtype, device="meta").dtype


def _parse_dims(op: str, input: Tensor, dim: Any) -> Dims:
    """As in PyTorch, no axes mean all, and a scalar has an axis 0."""
    given = dim if isinstance(dim, (tuple, list)) else () if dim is None else (dim,)
    rank = input.dim()
    dims = sorted(distinct_dims("dim", given, max(rank, 1))) if given else range(rank)
    selects = op in ("amax", "amin", "argmax", "argmin")
    if selects and input.numel() == 0 and any(input.shape[axis] == 0 for axis in dims):
        error = IndexError if given or op.startswith("arg") else RuntimeError
        raise error(f"{op} has no value over an empty axis: dim={dim}, shape {tuple(input.shape)}")
    return tuple(dims) if rank else ()


class _Differentiable(torch.autograd.Function):
    """Saves what PyTorch's op saves, so a checkpoint may recompute with either."""

    @staticmethod
    def forward(context: Any, input: Tensor, request: Request) -> tuple[Tensor, ...]:
        results = _forward(input, request, True)
        context.call = request, input.shape, input.dtype
        if request.op in ("amax", "amin"):
            context.save_for_backward(input, results[0])
        elif request.op == "var_mean":
            context.save_for_backward(input)
            context.set_materialize_grads(False)  # an unused variance must not propagate its NaN
        return tuple(results)

    @staticmethod
    def backward(context: Any, gradient: Any, of_mean: Any = None) -> tuple[Tensor, None]:
        (op, dims, _, _, correction), shape, dtype = context.call
        elements = math.prod([shape[dim] for dim in dims])
        if op in ("sum", "mean"):  # as in PyTorch, only a sum's gradient is a view
            share = gradient / elements if op == "mean" else gradient
            result = reference.with_unit_axes(share.to(dtype), shape, dims).expand(shape)
            return result.contiguous() if op == "mean" else result, None
        input, *extrema = context.saved_tensors
        operands = reference.Operands(input, extrema[0] if extrema else None, gradient, of_mean)
        if elements <= correction or routing.backward_needs_torch(gradient, of_mean):
            return reference.input_gradient(operands, dims, correction), None
        return _backward(operands, dims, correction), None


_differentiable = fast_apply(_Differentiable)


def _fake(input: Tensor, request: Request, needs_gradient: bool) -> list[Tensor]:
    output = Problem(input=TensorMeta.of_fake(input), **request._asdict()).output()
    return [output.empty(input.device) for _ in range(1 + (request.op == "var_mean"))]


@custom_op(
    "reduce(Tensor input, str op, int[] dims, bool keepdim, ScalarType dtype, float correction, "
    "bool needs_gradient) -> Tensor[]",
    _fake,
)
def _forward(input: Tensor, request: Request, needs_gradient: bool) -> list[Tensor]:
    plan = _cached_plan(cache_key(input), request, input.device)
    if trace.is_listening():
        backward = "torch" if request.op in ("sum", "mean") else "triton"
        trace.note(request.op, plan, input, backward=backward * needs_gradient)
    return plan(input)


def _fake_gradient(operands: reference.Operands, dims: Dims, correction: float) -> Tensor:
    input, device = TensorMeta.of_fake(operands.input), operands.input.device
    return Problem("gradient", input, dims, False, input.dtype).gradient().empty(device)


@custom_op(
    "reduce_gradient(Tensor input, Tensor? extrema, Tensor? gradient, Tensor? of_mean, "
    "int[] dims, float correction) -> Tensor",
    _fake_gradient,
)
def _backward(operands: reference.Operands, dims: Dims, correction: float) -> Tensor:
    (input, centres, gradient, of_mean), ties = operands, None
    key = cache_key(input)
    if centres is not None:
        centres, count = centres.contiguous(), Request("ties", dims, False, torch.float32)
        (ties,) = _cached_plan(key, count, input.device)(input, centres)
    elif gradient is not None:  # recompute the means: the forward pass rounded them to its dtype
        average = Request("mean", dims, False, torch.float32)
        (centres,) = _cached_plan(key, average, input.device)(input)
    tensors = [None if t is None else t.contiguous() for t in (centres, ties, gradient, of_mean)]
    dtypes = tuple([None if tensor is None else tensor.dtype for tensor in tensors])
    return _cached_gradient_plan(key, dims, correction, dtypes)(input, *tensors)[0]


@functools.lru_cache(maxsize=4096)
def _cached_plan(input: CacheKey, request: Request, device: torch.device) -> LaunchPlan:
    from voxkern.reduce.plan import plan  # imports Triton, which may be missing

    return plan(Problem(input=TensorMeta(*input), **request._asdict()), describe(device))


@functools.lru_cache(maxsize=4096)
def _cached_gradient_plan(
    input: CacheKey, dims: Dims, correction: float, dtypes: tuple[torch.dtype | None, ...]
) -> LaunchPlan:
    from voxkern.reduce.plan import plan_gradient

    problem = Problem("gradient", TensorMeta(*input), dims, False, input[2], correction)
    return plan_gradient(problem, dtypes)
