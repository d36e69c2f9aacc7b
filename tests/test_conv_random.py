"""Random layers with large filters, dilations, strides and paddings, in both passes."""

import random
from contextlib import suppress

import pytest
import torch
from support import (
    CUDA,
    DEVICE,
    F32,
    H100,
    assert_identical,
    channels_last,
    has_cuda,
    integers,
    pytorch_gradients,
)
from test_conv_gradients import ops_for
from wide_calls import MAX_DILATION, MAX_FILTER, MAX_PADDING, MAX_STRIDE, draw_calls

import voxkern
from voxkern.conv import forward as conv_forward
from voxkern.conv.arguments import parse_params, parse_transposed_params
from voxkern.conv.backward_plan import Backward, plan_backward
from voxkern.conv.problem import Problem
from voxkern.conv.select import select
from voxkern.runtime.backend import Refusal
from voxkern.runtime.tensor_meta import TensorMeta

GPU_CALLS, GPU_PRODUCTS = 40, 2**33
CALLS, PRODUCTS = (GPU_CALLS, GPU_PRODUCTS) if DEVICE == "cuda" else (1, 2**20)


def cuda_or_triton(problem, device, backend):
    with suppress(Refusal):
        return select(problem, device, backend)
    return select(problem, device, "triton")


@pytest.fixture
def backend(monkeypatch):
    """Each of the three passes runs in CUDA if it can, whatever the other two run on."""
    monkeypatch.setattr(conv_forward, "select", cuda_or_triton)
    yield CUDA if has_cuda() else "triton"
    conv_forward._cached_plan.cache_clear()


def check(call, backend):
    def make(*shape):
        tensor = integers(*shape, dtype=call.dtype)
        return channels_last(tensor) if call.last else tensor

    input, weight = make(*call.input), make(*call.weight)
    channels = call.weight[1] * call.options["groups"] if call.transposed else call.weight[0]
    leaves = [input, weight, integers(channels, dtype=call.dtype)][: 2 + call.biased]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    (ours, theirs), found = ops_for(weight, call.transposed), []

    def both_passes():
        result = ours(*leaves, **call.options)
        gradient = make(*result.shape)
        found.extend([gradient, result.detach(), *torch.autograd.grad(result, leaves, gradient)])

    with voxkern.backend(backend):
        ran = voxkern.explain(both_passes)
    assert [record.backend != "torch" for record in ran] == [True] * (1 + len(leaves)), call
    truths = pytorch_gradients(theirs, leaves, found[0], **call.options)
    for result, truth, record in zip(found[1:], truths, ran, strict=True):
        if not torch.equal(result, truth := truth.round().to(result.dtype)):
            print(call, record)
            assert_identical(result, truth)


@pytest.mark.seeds(10, cpu=30)
def test_random_wide_layer(seed, backend):
    draw = random.Random(f"wide {seed}")
    calls = draw_calls(draw, CALLS, PRODUCTS)
    torch.backends.cudnn.allow_tf32 = draw.random() < 0.7  # small integers are exact in it
    for call in calls:
        check(call, backend)


def plans_of(call):
    input, weight = (
        TensorMeta.dense(shape, call.dtype, channels_last=call.last) for shape in call[:2]
    )
    if call.transposed:
        params = parse_transposed_params(call.weight[2:], **call.options)
    else:
        params = parse_params(call.weight[2:], **{"padding_mode": "zeros"} | call.options)
    forward = Problem(input, weight, None, params, call.dtype, call.dtype == F32)
    zeros = params._replace(replicate=(False,) * len(params.stride))
    dtypes = call.dtype, call.dtype, None
    backward = Backward(forward.output(), input, weight, zeros, dtypes, forward.tf32)
    gradients = plan_backward(backward, H100, "hopper").parts[:2]
    return [cuda_or_triton(forward, H100, "hopper"), *gradients]


def test_the_calls_reach_every_extreme_and_kernel_with_a_legal_plan():
    """Tensor maps and launches check their own limits as they are planned."""
    draws = (random.Random(f"wide {seed}") for seed in range(200))
    calls = [call for draw in draws for call in draw_calls(draw, 2, GPU_PRODUCTS)]
    assert max(max(call.weight[2:]) for call in calls) == MAX_FILTER
    for name, most in (
        ("stride", MAX_STRIDE),
        ("dilation", MAX_DILATION),
        ("padding", MAX_PADDING),
    ):
        assert max(torch.tensor(call.options[name]).max() for call in calls) == most
    kernels = {part.kernel.split()[0] for call in calls for part in plans_of(call)}
    assert kernels >= {
        *("halo_conv", "halo_wgrad", "im2col_conv", "im2col_wgrad", "depthwise", "depthwise_wgrad"),
        *("stem", "head", "thin_wgrad", "implicit_gemm", "phased_gemm", "weight_gemm"),
        "im2col_transposed",
    }
