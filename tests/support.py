"""Data and checks that the test files share."""

import ast
import json
import math
import os
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.cases import exact
from voxkern.conv import backward, forward, reference, select
from voxkern.conv.arguments import parse_params
from voxkern.conv.cost import Cost
from voxkern.conv.portable import implicit_gemm_plan as portable
from voxkern.conv.problem import Problem
from voxkern.fusion import convolution
from voxkern.runtime.specs import SPECS, spec_for
from voxkern.runtime.tensor_meta import TensorMeta

PACKAGE = Path(voxkern.__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16

H100 = SPECS["sm_90"]
OTHER_GPUS = [
    *(SPECS[name] for name in ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")),
    spec_for("hip", "gfx942", 304),  # MI300X
    spec_for("xpu", "xpu", 20),  # Arc B580
]


def has_cuda():
    """Whether either generation of our CUDA kernels runs here."""
    return (
        DEVICE == "cuda" and bool(torch.version.cuda) and torch.cuda.get_device_capability()[0] > 7
    )


def architecture():
    if not has_cuda():
        return "sm_90"
    return os.environ.get("VOXKERN_ARCH") or "sm_{}{}".format(*torch.cuda.get_device_capability())


# The generation that the `cuda` tests run, and a spec that plans for it.
CUDA = "hopper" if architecture() == "sm_90" else "ampere"
CUDA_GPU = SPECS.get(architecture(), SPECS["sm_80"])
OUR_BACKENDS = ["triton", pytest.param(CUDA, marks=pytest.mark.cuda)]
WINOGRAD_BACKENDS = ["triton", pytest.param("hopper", marks=pytest.mark.hopper)]


def has_hopper():
    return has_cuda() and CUDA == "hopper"


def cuda_takes(problem):
    return bool(select.rank(problem, CUDA_GPU, CUDA)[0])


@contextmanager
def preferring(*kernels):
    """Wherever one of these supports a problem, it is chosen, however small the problem."""

    def cycles(cost, gpu, real=Cost.cycles):
        return real(cost, gpu) + 1e15 * (cost.kernel not in kernels)

    def forget_plans():
        forward._cached_plan.cache_clear(), backward._cached_plan.cache_clear()
        convolution._select.cache_clear(), convolution._best_offer.cache_clear()

    forget_plans()
    try:
        with mock.patch.object(Cost, "cycles", cycles):
            yield
    finally:
        forget_plans()


def python_path(first=Path(__file__).parent):
    """A child process's PYTHONPATH: a folder, by default the tests', and then the caller's own."""
    return os.pathsep.join(filter(None, (str(first), os.environ.get("PYTHONPATH"))))


def triton_kernels():
    """The names of the package's Triton functions that no other calls, and of the generated one."""
    modules = (ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py"))
    functions = [
        node
        for module in modules
        for node in module.body
        if "triton.jit" in map(ast.unparse, getattr(node, "decorator_list", ()))
    ]
    nodes = (node for function in functions for node in ast.walk(function))
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    helpers = {
        "load_channels",
        "load_pixels",
        "store_pixels",
        "sum_channels",
        "elu",
        "mish",
        "load_at",
        "quick_silu",
    }
    return {function.name for function in functions} - called - helpers | {"pointwise"}


def shapes(family):
    """From the test suites of other projects, which each case names, in PyTorch's conventions."""
    lines = (Path(__file__).parent / f"data/{family}_shapes.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


UPSTREAM = shapes("conv")


def options_of(case):
    return {key: case[key] for key in ("stride", "padding", "dilation", "groups")}


def randn(*shape, dtype=F32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def integers(*shape, dtype=F32):
    """Sums of their products are exact in fp32, so a kernel must match the truth bit for bit."""
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype)


def channels_last(tensor):
    return tensor.to(
        memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    )


def misaligned(tensor):
    """The same values and strides, one element into a storage."""
    storage = tensor.new_zeros(tensor.numel() + 1)
    return storage.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def op_for(weight):
    return voxkern.conv2d if weight.dim() == 4 else voxkern.conv3d


def params_of(weight, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros", upsample=1):
    return parse_params(weight.shape[2:], stride, padding, dilation, groups, padding_mode, upsample)


def problem_of(input, weight, dtype=BF16, *, last=True, bias=True, tf32=False, **options):
    """From shapes alone."""
    input, weight = (
        TensorMeta.dense(shape, dtype, channels_last=last) for shape in (input, weight)
    )
    bias = TensorMeta(weight.shape[:1], (1,), dtype) if bias else None
    return Problem(input, weight, bias, params_of(weight, **options), dtype, tf32)


def ran_on(backend, op, *args, **kwargs):
    """The op's result, once it is certain that this backend's kernel made it."""
    results = []
    with voxkern.backend(backend):
        (call,) = voxkern.explain(lambda: results.append(op(*args, **kwargs)))
    assert call.backend == backend
    return results[0]


def run_on(backend, input, weight, bias=None, **options):
    return ran_on(backend, op_for(weight), input, weight, bias, **options)


def gradients_on(backend, op, operands, gradient, **options):
    """The result and its gradients, once it is certain that PyTorch computed none of them."""
    leaves, found = [operand.detach().requires_grad_() for operand in operands], []

    def both_passes():
        result = op(*leaves, **options)
        found.extend([result.detach(), *torch.autograd.grad(result, leaves, gradient(result))])

    with voxkern.backend(backend):
        first, *others = voxkern.explain(both_passes)
    assert first.backend == backend
    assert others
    assert all(call.backend in (backend, "triton") for call in others)
    return found


def pytorch_gradients(op, operands, gradient, dtype=torch.float64, **options):
    # Copies are aligned: cuDNN's channels-last batch norm faults on a weight that is not.
    leaves = [operand.detach().to(dtype, copy=True).requires_grad_() for operand in operands]
    gradient = gradient.to(dtype, copy=True)
    # Some of cuDNN's algorithms are inexact, but PyTorch's own would unfold a large input.
    cudnn = dtype != torch.float64 or leaves[0].numel() > 2**22
    with torch.backends.cudnn.flags(enabled=cudnn, allow_tf32=torch.backends.cudnn.allow_tf32):
        result = op(*leaves, **options)
        return [result.detach(), *torch.autograd.grad(result, leaves, gradient)]


def scattered(tensor, draw):
    """The same values in a random axis order, with random gaps and a random offset."""
    order = draw.sample(range(tensor.dim()), tensor.dim())
    if draw.random() < 0.4:
        order.sort()
    strides, step = [0] * tensor.dim(), draw.choice([1, 1, 1, 1, 2])
    for dim in reversed(order):
        strides[dim] = step
        step *= tensor.shape[dim] + draw.choice([0, 0, 0, 0, 1, 8])
    offset = draw.choice([0, 0, 0, 1, 16])
    filler = math.nan if tensor.is_floating_point() else 1
    return (
        tensor.new_full([step + offset], filler)
        .as_strided(tensor.shape, strides, offset)
        .copy_(tensor)
    )


def assert_identical(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def assert_exact(result, input, weight, bias=None, **options):
    truth = exact.convolve(input, weight, bias, params_of(weight, **options))
    assert_identical(result, truth.to(result.dtype))


def assert_accurate(result, input, weight, bias=None, **options):
    params = params_of(weight, **options)
    truth = exact.convolve(input, weight, bias, params)
    pytorch = accuracy.measure(reference.convolve(input, weight, bias, params, result.dtype), truth)
    tf32 = result.dtype == F32 and result.is_cuda and torch.backends.cudnn.allow_tf32
    error, allowed = (
        accuracy.measure(result, truth),
        accuracy.allowance(pytorch, result.dtype, tf32=tf32),
    )
    assert error.is_within(allowed), f"{error} is over {allowed}"


def activated(tensor, activation):
    name, *slope = activation if isinstance(activation, tuple) else [activation]
    return getattr(F, name)(tensor, *slope) if name else tensor


def pytorch_conv(
    input,
    weight,
    bias=None,
    *,
    earlier=None,
    upsample=1,
    padding=0,
    padding_mode="zeros",
    residual=None,
    activation=None,
    **options,
):
    """Shares no code with the library, our additions included."""
    rank = weight.dim() - 2

    def each(value):
        return enumerate([value] * rank if isinstance(value, (int, str)) else value)

    if earlier is not None:
        input = torch.cat([earlier, input], -3)
    for axis, factor in each(upsample):
        input = input.repeat_interleave(factor, axis - rank) if factor > 1 else input
    if not isinstance(padding, str):
        for (axis, pair), (_, mode) in zip(each(padding), each(padding_mode), strict=True):
            sides = [0] * 2 * rank
            sides[2 * (rank - 1 - axis) : 2 * (rank - axis)] = (
                (pair, pair) if isinstance(pair, int) else pair
            )
            input = F.pad(input, sides, mode.replace("zeros", "constant"))
        padding = 0
    output = getattr(F, f"conv{rank}d")(input, weight, bias, padding=padding, **options)
    return activated(output if residual is None else output + residual, activation)


def truth_of(*operands, **options):
    """`pytorch_conv` in float64."""

    def widen(value):
        return value.double() if isinstance(value, torch.Tensor) else value

    with torch.backends.cudnn.flags(enabled=False):  # some of its algorithms are inexact
        return pytorch_conv(*map(widen, operands), **{k: widen(v) for k, v in options.items()})


def assert_fused_exact(result, *operands, **options):
    """For small integers, whose sums fp32 holds exactly, and an activation that keeps them so."""
    assert_identical(result, truth_of(*operands, **options).to(result.dtype))


def triton_tiles():
    """Each tile that the Triton rule can choose, with a ragged problem that it is offered for."""
    found = {}
    kinds = [(BF16, False), (F32, True), (F32, False)]
    for (dtype, tf32), in_channels, out_channels in product(
        kinds, (3, 40, 64), (9, 24, 56, 120, 256)
    ):
        weight = (out_channels, in_channels, 3, 3, 3)
        problem = problem_of((2, in_channels, 5, 17, 19), weight, dtype, tf32=tf32, padding=1)
        huge = problem_of((2**20, in_channels, 5, 17, 19), weight, dtype, tf32=tf32, padding=1)
        for tile in (*portable.tiles(problem), *portable.tiles(huge)):
            name = f"{'tf32' if tf32 else dtype}-{'-'.join(map(str, tile))}"
            found.setdefault(name, pytest.param(tile, problem, id=name))
    return list(found.values())
