import math
import random

import numpy
import pytest
import torch
from support import (
    BF16,
    DEVICE,
    F16,
    F32,
    H100,
    assert_identical,
    integers,
    misaligned,
    ran_on,
    randn,
    scattered,
    shapes,
)

import voxkern
from voxkern.bench import accuracy
from voxkern.reduce import ops

OPS = ["sum", "mean", "amax", "amin", "argmax", "argmin", "var_mean"]
INF, NAN = math.inf, math.nan

pytestmark = pytest.mark.filterwarnings("ignore:var_mean", "ignore:All-NaN")


@pytest.fixture(autouse=True)
def plans_for_a_gpu(monkeypatch):
    """The interpreter counts as one SM, whose work would never be split."""
    if DEVICE == "cpu":
        monkeypatch.setattr(ops, "describe", lambda device: H100)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def pytorch(op, input, dim, keepdim=False, **options):
    if op.startswith("arg") and isinstance(dim, (list, tuple)):
        dims = sorted(axis % input.dim() for axis in dim)
        kept = [axis for axis in range(input.dim()) if axis not in dims]
        found = getattr(torch, op)(input.permute(kept + dims).flatten(len(kept)), -1)
        return found.view(input.sum(dims, keepdim).shape)
    return getattr(torch, op)(input, dim, keepdim=keepdim, **options)


def assert_close_to_truth(result, stock, truth):
    assert (result.shape, result.dtype) == (stock.shape, stock.dtype)
    finite = truth.isfinite()
    assert_identical(result[~finite].double(), truth[~finite].double())
    result, stock, truth = result[finite], stock[finite], truth[finite].detach()
    if not result.is_floating_point():
        return assert_identical(result, truth)
    allowed = accuracy.allowance(accuracy.measure(stock, truth), result.dtype)
    error = accuracy.measure(result, truth)
    # One or two results can all be cancellations, where an error over the truth means little.
    few = truth.numel() < 16 and torch.allclose(
        result.double(), truth, rtol=0, atol=1e-6 * max(truth.abs().sum(), 1)
    )
    assert few or error.is_within(allowed), f"{error} is over {allowed}"


def check(op, input, dim, **options):
    """Results and gradients, against float64 and beside PyTorch's own."""
    differentiable = not op.startswith("arg")
    input, wide = (
        input.detach().requires_grad_(differentiable),
        input.detach().double().requires_grad_(differentiable),
    )
    results = as_tuple(ran_on("triton", getattr(voxkern, op), input, dim, **options))
    stock, truth = (as_tuple(pytorch(op, tensor, dim, **options)) for tensor in (input, wide))
    for trio in zip(results, stock, truth, strict=True):
        assert trio[0].is_contiguous()
        assert_close_to_truth(*trio)
    if differentiable:
        seeds = [torch.randn_like(result) for result in results]
        assert_close_to_truth(
            *torch.autograd.grad(results, input, seeds),
            *torch.autograd.grad(stock, input, seeds),
            *torch.autograd.grad(truth, wide, [seed.double() for seed in seeds]),
        )


def check_result_or_error(op, input, dim):
    try:
        expected = pytorch(op, input, dim)
    except (IndexError, RuntimeError, TypeError) as error:
        with pytest.raises(type(error), match="dim"):
            getattr(voxkern, op)(input, dim)
    else:
        assert_identical(getattr(voxkern, op)(input, dim), expected)


def upstream_cases():
    for index, case in enumerate(shapes("reduce")):
        sampled = index % 3 == 0 and math.prod(case["input"]) < 10_000
        yield pytest.param(
            case, id=f"{index}-{case['source']}", marks=() if sampled else pytest.mark.gpu
        )


@pytest.mark.parametrize("case", list(upstream_cases()))
def test_upstream_case(case):
    input = randn(*case["input"]) + 1
    for op in OPS:
        if input.numel():
            check(op, input, case["dims"])
        else:
            check_result_or_error(op, input, case["dims"])


@pytest.mark.seeds(105)
def test_random_call(seed):
    draw, shape = random.Random(seed), []
    for _ in range(draw.randint(1, 6)):
        sizes = [1, 2, 3, 4, 7, 8, 16, 33, 64, 130, 1000]
        shape.append(draw.choice([size for size in sizes if size * math.prod(shape) <= 30_000]))
    op, dtype = OPS[seed % len(OPS)], draw.choice([F32, F16, BF16])
    input = scattered(
        integers(*shape, dtype=dtype) if "a" in op[0] else randn(*shape, dtype=dtype) + 1, draw
    )
    if draw.random() < 0.2:
        input = input.narrow(draw.randrange(len(shape)), 0, 1).expand(shape)
    dims = draw.sample(range(-len(shape), 0), draw.randint(1, len(shape)))
    check(op, input, dims, keepdim=draw.random() < 0.5)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((2, 20_011), [1]),  # rows in several splits
        ((3, 7000), [1]),  # rows in several steps
        ((3001, 24), [0]),
        ((50, 136), [0]),
        ((3, 5, 2048), [0, 2]),
        ((2, 1500, 16), [1]),
        ((700, 3), [1]),
    ],
    ids=str,
)
def test_each_kind_of_pass(shape, dims, op):
    check(op, randn(*shape, dtype=BF16) + 1, dims)


@pytest.mark.gpu
def test_the_variance_of_many_long_rows():
    check("var_mean", randn(5000, 8200, dtype=BF16) + 1, 1)


def special_values(length):
    input = randn(7, length)
    input[0], input[2], input[3] = INF, -INF, 0
    input[0, 0] = input[1, -1] = input[4, 5] = input[4, -9] = NAN
    input[3, 7] = -0.0
    input[5, 3], input[5, -2] = INF, -INF
    input[6] = input[6].sign()
    return input


@pytest.mark.parametrize("op", OPS[:-1])
@pytest.mark.parametrize("length", [65, 5000, 11_000])
def test_nan_infinities_and_ties(length, op):
    input = special_values(length)
    check(op, input, 1)
    check(op, input.T.contiguous(), 0)


def test_nan_and_infinities_in_var_mean():
    input = special_values(65).requires_grad_()
    variance, mean = ran_on("triton", voxkern.var_mean, input, 1)
    torch.testing.assert_close((variance, mean), (input.var(1), input.mean(1)), equal_nan=True)
    torch.testing.assert_close(
        torch.autograd.grad(mean.sum(), input)[0], torch.ones_like(input) / 65
    )


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("outlier", [False, True])
def test_variance_beside_a_large_mean(outlier, dim):
    input = 100 + 0.01 * randn(4, 20_000)
    input[:, 0] = -1e4 if outlier else 100
    input = input.movedim(1, dim).contiguous()
    results = ran_on("triton", voxkern.var_mean, input, dim, correction=0)
    truth = torch.var_mean(input.double(), dim, correction=0)
    # The interpreter adds a column one by one, where a GPU adds it as a tree.
    tolerance = 1e-4 if outlier and DEVICE == "cpu" else 1e-6
    torch.testing.assert_close(results, truth, rtol=tolerance, atol=0, check_dtype=False)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", [(3, 7), (3, 4093), (1, 40_009), (700, 2)], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_equal_values_have_no_variance_however_large(dim, shape, dtype):
    for value in (7e-30, 0.1, 3e15, -3e30, torch.finfo(dtype).max):
        input = torch.full(shape, value, dtype=dtype, device=DEVICE).movedim(1, dim).contiguous()
        variance, mean = ran_on("triton", voxkern.var_mean, input, dim)
        assert (variance == 0).all()
        assert (mean == input[0, 0]).all()


@pytest.mark.parametrize("length", [16_384, 100_000])
def test_a_first_element_just_off_the_others(length):
    input = torch.full((length,), 1e5, device=DEVICE)
    input[0] += 0.7
    variance, _ = ran_on("triton", voxkern.var_mean, input)
    torch.testing.assert_close(variance, input.double().var().float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("length", [6, 3000, 40_009])
@pytest.mark.parametrize("dim", [0, 1])
def test_variances_at_both_ends_of_the_range(dim, length):
    """Squares that sum to nearly the largest float, or to far more, in a variance that fits."""
    input = (
        randn(8, length) * torch.tensor([1e19, 1e-17, 1, 1, 1, 1e25, 5e37, 1]).to(DEVICE)[:, None]
    )
    input[2, 0] = input[3, -1] = 1.8e19  # a lane's pivot, and not
    input[4] = 2e25 + 1e18 * input[4]
    input[7, 1] = INF
    input = input.movedim(1, dim).contiguous()
    variance, mean = ran_on("triton", voxkern.var_mean, input, dim)
    wide = input.double()
    tolerance = 1e-4 if DEVICE == "cpu" else 3e-6  # the interpreter adds a column one by one
    torch.testing.assert_close(
        variance, wide.var(dim).float(), rtol=tolerance, atol=0, equal_nan=True
    )
    assert variance[:5].isfinite().all()
    assert ((mean - wide.mean(dim)).abs() <= 1e-6 * wide.abs().mean(dim))[:7].all()
    assert mean[7] == INF


KEYWORDS = [
    *((op, (), {"axis": 1, "keepdims": True}) for op in OPS),
    *((op, (1,), {"dtype": dtype}) for op in ("sum", "mean") for dtype in (F32, F16, BF16)),
    ("sum", (), {"dtype": F32}),
    ("mean", (), {"axis": (0, 2), "dtype": None}),
    ("var_mean", (False,), {}),
    ("var_mean", (), {"unbiased": False}),
    ("var_mean", (1, False, True), {}),
    ("var_mean", (1,), {"unbiased": True, "keepdims": True}),
    ("var_mean", (), {"axis": 1, "correction": 2}),
]


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("op", "arguments", "keywords"), KEYWORDS, ids=str)
def test_pytorchs_keywords(op, arguments, keywords, backend):
    for dtype in (F32, F16):
        input = randn(3, 4, 5, dtype=dtype).requires_grad_(not op.startswith("arg"))
        ours = as_tuple(ran_on(backend, getattr(voxkern, op), input, *arguments, **keywords))
        stock = as_tuple(getattr(torch, op)(input, *arguments, **keywords))
        # On a GPU, PyTorch's mean rounds each term to `dtype` first, and ours does not.
        rounds = op == "mean" and keywords.get("dtype") in (F16, BF16)
        torch.testing.assert_close(ours, stock, **{"rtol": 2**-6, "atol": 2**-7} if rounds else {})
        if input.requires_grad:
            gradients = (torch.autograd.grad(results[0].sum(), input) for results in (ours, stock))
            torch.testing.assert_close(*gradients, rtol=2**-7, atol=2**-10)


def test_dtype_casts_before_the_sum_and_outranks_autocast():
    input = torch.tensor([1 + 2**-9, -1], device=DEVICE)
    with torch.autocast(DEVICE, F16):
        assert_identical(ran_on("triton", voxkern.sum, input, dtype=BF16), input.sum(dtype=BF16))
    assert ran_on("triton", voxkern.sum, torch.full_like(input, 6e4).half(), dtype=F32) == 12e4
    assert ran_on("triton", voxkern.mean, input.clamp(0, 1) * 1e5, dtype=F16) == 49_984
    labels = torch.arange(6, device=DEVICE)
    assert ran_on("triton", voxkern.mean, labels, dtype=F32) == 2.5
    for dtype in (torch.float64, torch.int32, float):
        assert_identical(voxkern.sum(input, dtype=dtype), input.sum(dtype=dtype))


@pytest.mark.parametrize(
    ("op", "keywords", "message"),
    [
        ("sum", {"dim": 0, "axis": 1}, "axis=1"),
        ("amax", {"dim": 0, "keepdim": True, "keepdims": True}, "keepdims=True"),
        ("mean", {"axes": 1}, "'axes'"),
        ("amin", {"dtype": F32}, "'dtype'"),
        ("sum", {"dtype": "float32"}, "'float32'"),
        ("var_mean", {"unbiased": False, "correction": 0}, "correction=0"),
        ("var_mean", {"unbiased": 1}, "unbiased must be a bool"),
    ],
)
def test_bad_keywords(op, keywords, message):
    with pytest.raises(TypeError):
        getattr(torch, op)(randn(3, 4), **keywords)
    with pytest.raises(TypeError, match=message):
        getattr(voxkern, op)(randn(3, 4), **keywords)


def test_the_compiler_takes_pytorchs_keywords():
    def pooled(ops, input):
        return ops.sum(input, axis=1, dtype=F32), ops.var_mean(input, 0, False, keepdims=True)

    torch.compiler.reset()
    input = randn(3, 4, dtype=F16)
    with voxkern.backend("triton"):
        ours = torch.compile(pooled, backend="aot_eager", fullgraph=True)(voxkern, input)
    torch.testing.assert_close(ours, pooled(torch, input))


def test_edge_cases():
    check("sum", randn(5, 7, 18).transpose(0, 2)[::2], (0, 2))
    check("sum", misaligned(randn(8, 128, dtype=F16)), 1)
    check("mean", (100 + randn(4, 4096)).half(), 1)  # the sum is past fp16's range
    check("amax", randn(4, 33).sign(), 1)
    for correction in (0, 2.5, 5, 6, None):
        check("var_mean", randn(3, 5), 1, correction=correction)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "dim"), [((), None), ((), -1), ((4, 5), None), ((4, 1), 1)], ids=str
)
def test_scalars_and_all_axes(shape, dim, op):
    check(op, torch.randn(shape, device=DEVICE) + 3, dim, keepdim=True)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((3, 0), 1), ((3, 0), 0), ((3, 0), None), ((3, 4), 2), ((3, 4), -3), ((3, 4), 1.0)],
    ids=str,
)
def test_empty_axes_and_bad_dims_follow_pytorch(shape, dim, op, backend):
    with voxkern.backend(backend):
        check_result_or_error(op, randn(*shape), dim)


def test_a_repeated_axis():
    with pytest.raises(RuntimeError, match="axis 1 appears twice"):
        voxkern.sum(randn(3, 4), (1, -1))


@pytest.mark.parametrize("op", OPS)
def test_the_torch_backend_and_autocast(op):
    input = integers(3, 4, 5, dtype=F16)
    with torch.autocast(DEVICE, F16):
        expected = pytorch(op, input, (2, 0), keepdim=True)
        for backend in ("torch", "triton"):
            result = ran_on(backend, getattr(voxkern, op), input, (2, 0), keepdim=True)
            torch.testing.assert_close(result, expected)


@pytest.mark.huge
@pytest.mark.parametrize("dim", [0, 1, None])
def test_past_two_to_the_31(dim):
    input = torch.empty(2**16 + 8, 2**15, dtype=BF16, device="cuda").random_(0, 3)
    input[-1, -5] = 9
    total = ran_on("triton", voxkern.sum, input, dim)
    torch.testing.assert_close(total, input.sum(dim))
    torch.testing.assert_close(
        ran_on("triton", voxkern.var_mean, input, dim), torch.var_mean(input, dim)
    )
    assert_identical(ran_on("triton", voxkern.argmax, input, dim), input.argmax(dim))
    if dim is None:
        ran_on("triton", voxkern.amax, input.requires_grad_()).backward()
        assert input.grad.sum() == input.grad[-1, -5] == 1


def test_the_compiler_takes_a_symbolic_axis_and_an_unused_variance():
    def mean_of(input, dim):
        return voxkern.var_mean(input, dim, correction=1)[1]

    torch.compiler.reset()
    compiled = torch.compile(mean_of, backend="aot_eager", fullgraph=True, dynamic=True)
    input = randn(2, 4, 1).requires_grad_()
    with voxkern.backend("triton"):
        (gradient,) = torch.autograd.grad(compiled(input, 2).sum(), input)
    assert_identical(gradient, torch.ones_like(input))


def test_a_means_gradient_is_dense_and_numpy_numbers_are_numbers():
    input = randn(3, 4).requires_grad_()
    (gradient,) = torch.autograd.grad(ran_on("triton", voxkern.mean, input, 1).sum(), input)
    assert gradient.stride() == (4, 1)
    check("var_mean", input, numpy.int64(1), correction=numpy.int64(0))


@pytest.mark.huge
@pytest.mark.parametrize("dim", [0, 1])
def test_counts_just_below_two_to_the_31(dim):
    input = torch.ones(2**31 - 16, 1, dtype=BF16, device="cuda")
    input[-1] = 2
    assert ran_on("triton", voxkern.amax, input, dim)[-1] == 2
    assert ran_on("triton", voxkern.rms_norm, input, dim=1)[-1] == 1
