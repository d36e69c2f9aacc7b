"""The kernels' results. With no GPU, Triton's interpreter runs the same kernels."""

import math
import random

import pytest
import torch
from conv_cases import EDGE_CASES, LAYOUTS, random_call, random_halo_call
from support import (
    BF16,
    CUDA,
    DEVICE,
    F16,
    F32,
    OUR_BACKENDS,
    UPSTREAM,
    assert_accurate,
    assert_exact,
    cuda_takes,
    integers,
    misaligned,
    op_for,
    options_of,
    params_of,
    problem_of,
    pytorch_conv,
    randn,
    run_on,
)

import voxkern
from voxkern.bench.cases import exact


def upstream_cases():
    """Each case on each backend that takes it. A sample of the small ones needs no GPU."""
    for index, case in enumerate(UPSTREAM):
        problem = problem_of(case["input"], case["weight"], **options_of(case))
        pixels = problem.output().numel // case["weight"][0]
        steps = math.ceil(pixels / 128) * math.ceil(math.prod(case["weight"][1:]) / 16)
        sampled = (
            index % 3 == 0 and steps <= 60 and case["weight"][0] <= 130
        )  # the interpreter takes a while over each
        name = f"{index}-{case['source']}-{case['op']}"
        yield pytest.param(case, "triton", id=name, marks=() if sampled else pytest.mark.gpu)
        if cuda_takes(problem):
            yield pytest.param(case, CUDA, id=f"{name}-cuda", marks=pytest.mark.cuda)


@pytest.mark.parametrize(("case", "backend"), list(upstream_cases()))
def test_upstream_case(case, backend):
    scale = math.prod(case["weight"][1:]) ** -0.5
    input, weight = randn(*case["input"]), randn(*case["weight"]) * scale
    for dtype in (F16, BF16) if backend == CUDA else (F32, F16, BF16):
        operands = input.to(dtype), weight.to(dtype)
        result = run_on(backend, *operands, **options_of(case))
        assert result.dtype == dtype
        assert result.is_contiguous()
        assert_accurate(result, *operands, **options_of(case))


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, rank, backend):
    arrange = LAYOUTS[layout]
    input = arrange(integers(2, 8, *(4, 5, 9)[-rank:], dtype=F16))
    weight = arrange(integers(8, 8, *(3,) * rank, dtype=F16))
    for bias in (integers(17, dtype=F16)[1::2], misaligned(integers(8, dtype=F16))):
        result = run_on(backend, input, weight, bias, padding=1)
        assert_exact(result, input, weight, bias, padding=1)


def check_random_call(backend, draw, call, dtype):
    input_shape, weight_shape, options = call
    input, weight = (
        draw.choice(list(LAYOUTS.values()))(integers(*shape, dtype=dtype))
        for shape in (input_shape, weight_shape)
    )
    bias = draw.choice([None, integers(weight_shape[0], dtype=dtype)])
    assert_exact(run_on(backend, input, weight, bias, **options), input, weight, bias, **options)


@pytest.mark.seeds(60)
def test_random_call_in_triton(seed):
    draw = random.Random(seed)
    check_random_call("triton", draw, random_call(draw), draw.choice([F32, F16, BF16]))


@pytest.mark.cuda
@pytest.mark.seeds(100)
def test_random_call_in_cuda(seed):
    draw = random.Random(seed)
    check_random_call(CUDA, draw, random_halo_call(draw), draw.choice([F16, BF16]))


@pytest.mark.parametrize("seed", range(40))
def test_the_truth_agrees_with_pytorch(seed):
    input, weight, options = random_call(random.Random(seed))
    input, weight, bias = (randn(*shape).double() for shape in (input, weight, weight[:1]))
    truth = exact.convolve(input, weight, bias, params_of(weight, **options))
    torch.testing.assert_close(truth, pytorch_conv(input, weight, bias, **options))


@pytest.mark.parametrize("seed", range(40))
def test_the_true_gradients_agree_with_pytorchs(seed):
    input, weight, options = random_call(random.Random(seed))
    options["padding_mode"] = "zeros"
    operands = [randn(*shape).double().requires_grad_() for shape in (input, weight)]
    output = pytorch_conv(*operands, None, **options)
    slopes, params = torch.randn_like(output), params_of(operands[1], **options)
    truth = exact.gradients(slopes, *(operand.detach() for operand in operands), params)
    torch.testing.assert_close(list(truth), list(torch.autograd.grad(output, operands, slopes)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case(name):
    (input, weight), options = EDGE_CASES[name]()
    result = run_on("triton", input, weight, **options)
    assert_accurate(result, input, weight, **options)
    stock = getattr(torch, op_for(weight).__name__)(input, weight, **options)
    assert result.shape == stock.shape
    assert result.stride() == stock.stride()


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_nan_and_infinity_reach_only_their_own_windows(mode, backend):
    input, weight = integers(2, 24, 7, 9, 10, dtype=F16), integers(16, 24, 3, 3, 3, dtype=F16)
    input[0, 3, 0, 0, 0], input[1, 23, 5, 8, 8] = math.nan, math.inf
    result = run_on(backend, input, weight, padding=1, padding_mode=mode)
    assert result.isinf().any()
    assert_exact(result, input, weight, padding=1, padding_mode=mode)


def test_infinity_survives_the_compensated_sum():
    input, weight = randn(1, 40, 3, 3), randn(2, 40, 3, 3).abs()
    input[0, 0, 0, 0] = math.inf
    assert run_on("triton", input, weight).flatten().tolist() == [math.inf] * 2


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_fp32_input_with_fp16_weights(backend):
    input, weight, bias = randn(1, 5, 4, 6, 7), randn(3, 5, 3, 3, 3, dtype=F16), randn(3, dtype=F16)
    result = run_on(backend, input, weight, bias, cast_weight=True)
    assert result.dtype == F32
    assert_accurate(result, input, weight, bias)


@pytest.mark.parametrize("backend", [*OUR_BACKENDS, "torch"])
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_autocast_sets_the_type(dtype, backend):
    input, weight, bias = integers(1, 8, 4, 6, 7), integers(8, 8, 3, 3, 3), integers(8)
    with torch.autocast(DEVICE, dtype):
        result = run_on(backend, input, weight, bias, padding=1)
    assert result.dtype == dtype
    assert_exact(result, input, weight, bias, padding=1)


@pytest.mark.parametrize("backend", OUR_BACKENDS)
def test_a_changed_weight_is_seen(backend):
    input, weight = integers(1, 8, 9, 9, dtype=F16), integers(8, 8, 3, 3, dtype=F16)
    run_on(backend, input, weight)
    weight.data += 1
    assert_exact(run_on(backend, input, weight), input, weight)


@pytest.mark.parametrize("backend", ["auto", "triton", "torch"])
def test_unbatched_and_empty_inputs(backend):
    weight, bias = integers(3, 2, 3, 3), integers(3)
    for input in (integers(2, 5, 6), integers(0, 2, 5, 6)):
        with voxkern.backend(backend):
            result = voxkern.conv2d(input, weight, bias)
        torch.testing.assert_close(result, torch.conv2d(input, weight, bias))
        assert result.is_contiguous()
