"""Gradients and transposed convolutions, against float64."""

import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from conv_cases import EDGE_CASES, LAYOUTS, random_call, random_halo_call
from support import (
    BF16,
    CUDA,
    DEVICE,
    F16,
    F32,
    H100,
    OUR_BACKENDS,
    UPSTREAM,
    assert_identical,
    channels_last,
    cuda_takes,
    gradients_on,
    integers,
    op_for,
    options_of,
    params_of,
    preferring,
    problem_of,
    pytorch_conv,
    pytorch_gradients,
    randn,
)

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.cases import exact
from voxkern.conv.cuda.ampere import mma_wgrad
from voxkern.conv.cuda.hopper import halo_wgrad, im2col_wgrad
from voxkern.conv.portable import weight_gemm_plan as weight_gradient
from voxkern.conv.problem import WgradProblem
from voxkern.reduce.plan import add_reduction
from voxkern.runtime.device import describe
from voxkern.runtime.tensor_meta import TensorMeta


def ops_for(weight, transposed):
    name = f"conv_transpose{weight.dim() - 2}d"
    return (
        (getattr(voxkern, name), getattr(F, name)) if transposed else (op_for(weight), pytorch_conv)
    )


def both_passes(backend, operands, make, transposed, **options):
    """Ours, and a function that gives PyTorch's in a type."""
    (ours, theirs), made = ops_for(operands[1], transposed), []

    def gradient(result):
        made.append(make(*result.shape, dtype=result.dtype))
        return made[0]

    found = gradients_on(backend, ours, operands, gradient, **options)
    assert [result.dtype for result in found[1:]] == [operand.dtype for operand in operands]
    return found, partial(pytorch_gradients, theirs, operands, made[0], **options)


def assert_all_exact(backend, operands, make=integers, transposed=False, **options):
    found, pytorch = both_passes(backend, operands, make, transposed, **options)
    for result, truth in zip(found, pytorch(), strict=True):
        assert_identical(result, truth.round().to(result.dtype))
    return found


def assert_all_accurate(backend, operands, transposed=False, **options):
    found, pytorch = both_passes(backend, operands, randn, transposed, **options)
    for result, truth, peer in zip(found, pytorch(), pytorch(found[0].dtype), strict=True):
        tf32 = result.dtype == F32 and torch.backends.cudnn.allow_tf32
        allowed = accuracy.allowance(accuracy.measure(peer, truth), result.dtype, tf32=tf32)
        assert accuracy.measure(result, truth).is_within(allowed)


def upstream_cases():
    for index, case in enumerate(UPSTREAM):
        problem = problem_of(case["input"], case["weight"], **options_of(case))
        small = max(problem.input.numel, problem.output().numel, problem.weight.numel) < 3000
        marks = () if small and index % 4 == 0 else pytest.mark.gpu
        name = f"{index}-{case['source']}-{case['op']}"
        yield pytest.param(case, "triton", (F32, F16, BF16)[index % 3], id=name, marks=marks)
        if cuda_takes(problem):
            dtype = (F16, BF16)[index % 2]
            yield pytest.param(case, CUDA, dtype, id=f"{name}-cuda", marks=pytest.mark.cuda)


@pytest.mark.parametrize(("case", "backend", "dtype"), list(upstream_cases()))
def test_upstream_case(case, backend, dtype):
    """Then its adjoint, as a transposed convolution. Integers keep huge sums exact."""
    shapes, options = (case["input"], case["weight"], case["weight"][:1]), options_of(case)
    input, weight, bias = (integers(*shape, dtype=dtype) for shape in shapes)
    output = assert_all_exact(backend, (input, weight, bias), **options)[0]
    if backend == "triton" and all(isinstance(pad, int) for pad in options["padding"]):
        operands = integers(*output.shape, dtype=dtype), weight
        axes = zip(input.shape[2:], weight.shape[2:], *list(options.values())[:3], strict=True)
        unread = [(n + 2 * pad - gap * (taps - 1) - 1) % step for n, taps, step, pad, gap in axes]
        assert_all_exact(backend, operands, transposed=True, output_padding=unread, **options)


def arranged(draw):
    return lambda *shape, dtype: draw.choice(list(LAYOUTS.values()))(integers(*shape, dtype=dtype))


def check_random_call(backend, draw, call, dtype):
    input, weight, options = call
    if options["padding_mode"] == "replicate":  # its gradient is rounded twice
        dtype = F16
    make = arranged(draw)
    operands = (
        make(*input, dtype=dtype),
        make(*weight, dtype=dtype),
        integers(weight[0], dtype=dtype),
    )
    assert_all_exact(backend, operands, make, **options)


@pytest.mark.seeds(60, cpu=12)
def test_random_call_in_triton(seed):
    draw = random.Random(f"gradients {seed}")
    check_random_call("triton", draw, random_call(draw), draw.choice([F32, F16, BF16]))


@pytest.mark.cuda
@pytest.mark.seeds(60)
def test_random_call_in_cuda(seed):
    draw = random.Random(f"gradients {seed}")
    check_random_call(CUDA, draw, random_halo_call(draw), draw.choice([F16, BF16]))


@pytest.mark.cuda
@pytest.mark.seeds(12)
def test_random_large_filter_in_cuda(seed):
    draw = random.Random(f"large {seed}")
    input, weight, options = random_halo_call(
        draw, [(5, 5), (7, 7), (5, 5, 5), (3, 7, 7), (5, 3, 3)]
    )
    shapes = (input[0], 16, *input[2:]), (24, 16, *weight[2:])
    check_random_call(CUDA, draw, (*shapes, options | {"padding_mode": "zeros"}), BF16)


@pytest.mark.hopper
@pytest.mark.seeds(30)
def test_random_dense_filter_on_hopper(seed):
    draw = random.Random(f"dense {seed}")
    input, weight, options = random_call(draw)
    inputs, outputs = (draw.choice([8, 24, 64, 136]) for _ in range(2))
    shapes = (input[0], inputs, *input[2:]), (outputs, inputs, *weight[2:])
    check_random_call(
        "hopper", draw, (*shapes, options | {"groups": 1, "padding_mode": "zeros"}), BF16
    )


@pytest.mark.cuda
@pytest.mark.seeds(12)
def test_random_wide_groups_in_cuda(seed):
    draw = random.Random(f"groups {seed}")
    input, weight, options = random_halo_call(draw)
    groups, (inputs, outputs) = (
        draw.choice([2, 5]),
        (draw.choice([16, 32, 48, 64]) for _ in range(2)),
    )
    shapes = (input[0], groups * inputs, *input[2:]), (groups * outputs, inputs, *weight[2:])
    check_random_call(CUDA, draw, (*shapes, options | {"groups": groups}), BF16)


@pytest.mark.gpu
def test_an_input_gradient_that_triton_3_6_miscompiles():
    operands = integers(1, 16, 11, 6, 18, dtype=BF16), integers(8, 16, 3, 32, 1, dtype=BF16)
    options = {"stride": (1, 1, 9), "padding": [(2, 1), (15, 16), 2], "dilation": (2, 1, 40)}
    assert_all_exact("triton", operands, **options)


@pytest.mark.seeds(60, cpu=12)
def test_random_transposed_call(seed):
    draw = random.Random(f"transposed {seed}")
    rank, groups, dtype = draw.choice([2, 3]), draw.choice([1, 1, 2]), draw.choice([F32, F16, BF16])
    taps, stride, dilation, padding = (
        [draw.choice(choices) for _ in range(rank)]
        for choices in ([1, 2, 3, 4, 5], [1, 2, 2, 3], [1, 1, 2, 3], [0, 0, 1, 3])
    )
    added = [draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    size = [draw.randint(1, 3) + -(-2 * p // s) for p, s in zip(padding, stride, strict=True)]
    options = {"stride": stride, "padding": padding, "output_padding": added, "dilation": dilation}
    if seed % 4 == 0:
        options, taps = {"stride": stride}, stride
    channels, make = [draw.choice([1, 3, 8, 24]) for _ in range(2)], arranged(draw)
    input = make(draw.randint(1, 2), groups * channels[0], *size, dtype=dtype)
    weight = make(groups * channels[0], channels[1], *taps, dtype=dtype)
    operands = input, weight, integers(groups * channels[1], dtype=dtype)
    assert_all_exact("triton", operands, make, transposed=True, groups=groups, **options)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("taps", "options"),
    [
        ((2, 2, 2), {"stride": 2}),
        ((3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((4, 2), {"stride": (3, 1), "dilation": (1, 3), "padding": 2, "output_padding": 2}),
    ],
)
@preferring("im2col_wgrad")
def test_a_wide_transposed_layers_weight_gradient_is_gathered(taps, options):
    operands = integers(2, 72, *[9] * len(taps), dtype=F16), integers(72, 40, *taps, dtype=F16)
    (ours, theirs), found = ops_for(operands[1], transposed=True), []
    input, weight = operands[0], operands[1].detach().requires_grad_()
    output = ours(input, weight, **options)
    gradient = integers(*output.shape, dtype=F16)
    calls = voxkern.explain(lambda: found.extend(torch.autograd.grad(output, weight, gradient)))
    truth = pytorch_gradients(theirs, operands, gradient, **options)[2]
    assert_identical(found[0], truth.round().half())
    assert any(call.kernel.startswith("im2col_wgrad") for call in calls)


@pytest.mark.parametrize("backend", OUR_BACKENDS)
def test_a_transposed_layer_of_stride_one(backend):
    operands = integers(2, 16, 3, 6, 9, dtype=F16), integers(16, 24, 3, 3, 3, dtype=F16)
    assert_all_exact(backend, operands, transposed=True, padding=(0, 1, 3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.gpu if "patch" in name else ()) for name in EDGE_CASES],
)
def test_edge_case(name):
    operands, options = EDGE_CASES[name]()
    assert_all_accurate("triton", operands, **options)


def test_output_padding_from_dilation():
    operands = randn(1, 1, 7, 8, 9), randn(1, 3, 2, 2, 2), randn(3)
    assert_all_accurate("triton", operands, True, padding=3, output_padding=1, dilation=2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("kind", ["bf16", "tf32", "fp32"])
def test_long_sums_are_as_accurate_as_pytorchs(kind, backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", kind == "tf32" or backend == CUDA)
    dtype = BF16 if kind == "bf16" else F32
    operands = randn(2, 32, 24, 64, 64, dtype=dtype), randn(32, 32, 3, 3, 3, dtype=dtype) / 30
    assert_all_accurate(backend, operands, padding=1)


@pytest.mark.parametrize("backend", OUR_BACKENDS)
def test_every_fusion_at_once(backend):
    def fused(op, input, weight, bias, earlier, residual):
        return op(
            *(input, weight, bias),
            padding=[(1, 0), 1, 1],
            padding_mode="replicate",
            upsample=(1, 2, 2),
            earlier=earlier,
            residual=residual,
            activation="relu",
        )

    shapes = (1, 8, 2, 3, 4), (8, 8, 3, 3, 3), (8,), (1, 8, 1, 3, 4), (1, 8, 2, 6, 8)
    *operands, gradient = (integers(*shape, dtype=F16) for shape in (*shapes, shapes[-1]))
    found = gradients_on(backend, partial(fused, voxkern.conv3d), operands, lambda _: gradient)
    truths = pytorch_gradients(partial(fused, pytorch_conv), operands, gradient)
    assert_identical(found, [truth.half() for truth in truths])


@pytest.mark.parametrize(
    ("weight", "options", "totals"),
    [
        ((64, 128, 1, 1), {}, True),
        ((136, 24, 1, 2), {"padding": 1}, True),
        ((8, 16, 1, 1), {}, True),
        ((8, 136, 1, 1), {}, False),
        ((136, 24, 2, 2, 2), {"stride": 2, "transposed": True}, True),
        ((16, 8, 1, 3), {"stride": (1, 3), "transposed": True}, True),
        ((16, 8, 2, 2), {"stride": 2, "output_padding": 1, "transposed": True}, False),
        ((16, 8, 2, 2), {"stride": 2, "padding": 1, "transposed": True}, False),
        ((16, 8, 3, 3), {"stride": 2, "transposed": True}, False),
    ],
    ids=str,
)
def test_the_weights_kernel_totals_the_biass_gradient(weight, options, totals):
    transposed, rank = "transposed" in options, len(weight) - 2
    size = ((19, 61) if torch.cuda.is_available() else (5, 7)) + (3,) * (rank - 2)
    shapes = (2, weight[not transposed], *size), weight, (weight[transposed],)
    operands = [integers(*shape, dtype=F16) for shape in shapes]
    with mock.patch.object(weight_gradient, "add_reduction", wraps=add_reduction) as totalled:
        assert_all_exact("triton", operands, **options)
    assert totalled.called == totals


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("wanted", ["input", "weight", "bias"])
def test_only_the_wanted_gradient_is_computed(wanted, transposed):
    operands = {"input": randn(1, 8, 5, 6), "weight": randn(8, 8, 3, 3), "bias": randn(8)}
    operands[wanted].requires_grad_()
    op = ops_for(operands["weight"], transposed)[0]
    with voxkern.backend("triton"):
        forward, backward = voxkern.explain(lambda: op(**operands).sum().backward())
    assert (forward.backward, backward.op) == ("triton", f"{op.__name__} {wanted} gradient")


@pytest.mark.parametrize("arrange", [channels_last, torch.clone])
def test_a_weights_gradient_lies_as_the_weight_does(arrange):
    operands = channels_last(integers(2, 8, 5, 6)), arrange(integers(4, 8, 3, 3))
    found = assert_all_exact("triton", operands)
    assert [result.stride() for result in found[1:]] == [tensor.stride() for tensor in operands]


@pytest.mark.parametrize(
    ("backend", "stride"),
    [
        ("triton", 1),
        ("triton", 2),
        pytest.param(CUDA, 1, marks=pytest.mark.cuda),
        pytest.param("hopper", 2, marks=pytest.mark.hopper),
    ],
)
def test_infinity_passes_through(backend, stride):
    """GradScaler finds an overflow by it. In the input's gradient it reaches only its window."""

    def overflowed(*shape, dtype):
        gradient = integers(*shape, dtype=dtype)
        gradient[0, 1, 1, 1] = math.inf
        return gradient

    operands = [integers(*shape, dtype=F16) for shape in ((1, 8, 9, 9), (8, 8, 3, 3), (8,))]
    found, pytorch = both_passes(backend, operands, overflowed, False, stride=stride)
    for result, truth in zip(found[1:], pytorch()[1:], strict=True):
        assert not truth.isfinite().all()
        assert torch.equal(result.isfinite(), truth.isfinite())


@pytest.mark.parametrize("backend", ["auto", "triton", "torch"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(2, 5, 6), (0, 2, 5, 6)])
def test_unbatched_and_empty_inputs(shape, transposed, backend):
    operands = [integers(*size).requires_grad_() for size in (shape, (2, 2, 3, 3), (2,))]
    with voxkern.backend(backend):
        results = [op(*operands, stride=2) for op in ops_for(operands[1], transposed)]
    assert_identical(*results)
    assert_identical(*(torch.autograd.grad(result.sum(), operands) for result in results))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_second_derivatives_of_a_transposed_layer(backend):
    shapes, found = ((2, 4, 3, 5), (4, 3, 3, 2), (6,)), []
    operands = [randn(*shape).requires_grad_() for shape in shapes]
    for op in ops_for(operands[1], transposed=True):
        with voxkern.backend(backend):
            loss = op(*operands, 2, (1, 0), (0, 1), 2).sin().sum()
        first = torch.autograd.grad(loss, operands, create_graph=True)
        found.append(first + torch.autograd.grad(sum(g.square().sum() for g in first), operands))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_a_backward_pass_under_autocast():
    operands, options = (integers(1, 8, 3, 4, 5), integers(8, 8, 3, 3, 3)), {"padding": 1}
    options["padding_mode"], gradient = "replicate", integers(1, 8, 3, 4, 5, dtype=F16)
    with torch.autocast(DEVICE, F16):
        found = gradients_on("triton", voxkern.conv3d, operands, lambda _: gradient, **options)
    truths = pytorch_gradients(pytorch_conv, operands, gradient, **options)
    assert_identical([result.double() for result in found], truths)


def test_a_transposed_layer_compiles_whole():
    torch.compiler.reset()
    operands = integers(2, 8, 3, 5), integers(8, 4, 3, 3), integers(4)
    compiled = torch.compile(
        voxkern.conv_transpose2d, backend="aot_eager", fullgraph=True, dynamic=True
    )
    gradient, options = integers(2, 4, 6, 10), {"stride": 2, "padding": 1, "output_padding": 1}
    found = gradients_on("triton", compiled, operands, lambda _: gradient, **options)
    truths = pytorch_gradients(F.conv_transpose2d, operands, gradient, **options)
    assert_identical(found, [truth.float() for truth in truths])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_padding": 1}, "output_padding must be less"),
        ({"stride": 2, "output_padding": -1}, "output_padding must be at least 0"),
        ({"padding": 4}, "padding=4 leaves no output"),
        ({"groups": 3}, "multiple of groups=3"),
        ({"bias": torch.zeros(4)}, r"bias must have shape \(2,\)"),
        ({"input": torch.zeros(1, 2, 5, 5)}, "must have 4 channels"),
    ],
)
def test_bad_transposed_arguments(options, message):
    options = {"input": torch.zeros(1, 4, 5, 5), "weight": torch.zeros(4, 2, 3, 3)} | options
    with pytest.raises(RuntimeError):
        F.conv_transpose2d(**options)
    options = {key: v.to(DEVICE) if torch.is_tensor(v) else v for key, v in options.items()}
    for backend in ("auto", "triton"):
        with voxkern.backend(backend), pytest.raises(RuntimeError, match=message):
            voxkern.conv_transpose2d(**options)


def test_the_benchmarks_truth_agrees_with_pytorch():
    operands, options = (
        (randn(2, 3, 5, 8, 7), randn(4, 3, 3, 2, 3)),
        {"stride": (1, 2, 3), "padding": 1},
    )
    gradient = randn(2, 4, 5, 5, 3)
    found = exact.gradients(gradient, *operands, params_of(operands[1], **options))
    torch.testing.assert_close(
        found, pytorch_gradients(F.conv3d, operands, gradient, **options)[1:]
    )


HALO_WGRAD = halo_wgrad if CUDA == "hopper" else mma_wgrad
HALO_TILES = [tile for tile in HALO_WGRAD.TILES if getattr(tile, "stride", 1) == 1]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("tile", HALO_TILES, ids=str)
@pytest.mark.usefixtures("guard_bands")
def test_every_halo_tile(tile, dtype):
    """Long enough to reuse its stages, ragged on every axis, and the same bits each time."""
    input = channels_last(integers(3, 72, 11, 77, 83, dtype=dtype))
    gradient = channels_last(integers(3, 40, 10, 77, 85, dtype=dtype))
    weight = randn(40, 72, 3, 3, 3)
    params = params_of(weight, padding=[(1, 0), 1, 2])
    problem = WgradProblem(*map(TensorMeta.of, (input, gradient, weight)), params)
    plan = HALO_WGRAD.launches(problem, describe(input.device), tile)
    truth = exact.gradients(gradient, input, weight, params)[1]
    assert_identical(plan(input, gradient)[0], truth.float())
    operands = input.normal_(), gradient.normal_()
    assert all(torch.equal(plan(*operands)[0], plan(*operands)[0]) for _ in range(10))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dtype", "taps", "options"),
    [
        (BF16, (3, 3, 3), {"padding": [(1, 0), 1, 2]}),
        (F16, (2, 5, 1), {"stride": (1, 2, 3), "dilation": (3, 1, 1), "padding": (0, 3, 1)}),
    ],
)
@pytest.mark.parametrize("tile", im2col_wgrad.TILES, ids=str)
@pytest.mark.usefixtures("guard_bands")
def test_every_im2col_tile(tile, dtype, taps, options):
    """In several numbers of splits, with ragged channels and a ragged run."""
    input = channels_last(integers(3, 136, 7, 37, 43, dtype=dtype))
    weight = randn(264, 136, *taps)
    output = problem_of(input.shape, weight.shape, **options).output()
    gradient, params = integers(*output.shape, dtype=dtype), params_of(weight, **options)
    problem = WgradProblem(*map(TensorMeta.of, (input, gradient, weight)), params)
    truth = exact.gradients(gradient, input, weight, params)[1]
    for splits in (1, 2, 7, im2col_wgrad.schedule(problem, H100, [tile]).splits):
        plan = im2col_wgrad.launches(problem, H100, tile, splits)
        assert_identical(plan(input, gradient)[0], truth.float())
    operands = input.normal_(), gradient.normal_()
    assert all(torch.equal(plan(*operands)[0], plan(*operands)[0]) for _ in range(10))


@pytest.mark.huge
@pytest.mark.parametrize(
    ("backend", "stride"),
    [
        ("triton", 2),
        pytest.param(CUDA, 1, marks=pytest.mark.cuda),
        pytest.param("hopper", 2, marks=pytest.mark.hopper),
    ],
)
def test_offsets_past_two_to_the_31(backend, stride):
    """Only the last image has a gradient, so a wrapped offset would lose it."""
    image, weight = (
        channels_last(integers(1, 16, 1024, 1024, dtype=F16)),
        integers(16, 16, 3, 3, dtype=F16),
    )
    slopes = channels_last(integers(1, 16, 1024 // stride, 1024 // stride, dtype=F16))
    input = image.new_zeros(130, 1024, 1024, 16).movedim(-1, 1)
    gradient = image.new_zeros(130, *slopes.shape[2:], 16).movedim(-1, 1)
    input[-1:], gradient[-1:], options = image, slopes, {"stride": stride, "padding": 1}
    found = gradients_on(backend, voxkern.conv2d, (input, weight), lambda _: gradient, **options)
    truths = exact.gradients(slopes, image, weight, params_of(weight, **options))
    assert_identical([found[1][-1:], found[2]], [truth.half() for truth in truths])
