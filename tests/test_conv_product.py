"""Convolutions that `auto` hands to cuBLAS as one GEMM."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from conv_cases import LAYOUTS
from support import (
    BF16,
    F16,
    H100,
    assert_identical,
    channels_last,
    has_cuda,
    integers,
    op_for,
    preferring,
    pytorch_conv,
    pytorch_gradients,
)
from test_conv_gradients import ops_for

import voxkern
from voxkern.conv import backward, cublas, forward


@pytest.fixture(autouse=True)
def planned_for_an_h100(monkeypatch):
    """The GEMMs themselves run anywhere."""
    if not has_cuda():
        for module in (forward, backward):
            monkeypatch.setattr(
                module, "describe", lambda _: replace(H100, no_hopper="absent", no_ampere="absent")
            )
    with preferring("cublas"):
        yield


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("input", "weight"),
    [((5, 3, 2, 14, 14), (136, 3, 2, 14, 14)), ((2, 3, 32, 48), (136, 3, 16, 16))],
    ids=["one patch an image", "many"],
)
def test_a_patch_embedding_in_both_passes(input, weight, seed):
    draw = random.Random(seed)
    layouts = [torch.clone, channels_last][seed : seed + 1] or list(LAYOUTS.values())

    def make(*shape):
        return draw.choice(layouts)(integers(*shape, dtype=F16))

    operands = make(*input), make(*weight), integers(weight[0], dtype=F16)
    leaves, found = [operand.detach().requires_grad_() for operand in operands], []
    stock = pytorch_conv(*operands, stride=weight[2:])
    gradient = make(*stock.shape)

    def both_passes():
        found.append(op_for(leaves[1])(*leaves, stride=weight[2:]))
        found.extend(torch.autograd.grad(found[0], leaves, gradient))

    calls = voxkern.explain(both_passes)
    assert ["cuBLAS" in call.reason for call in calls] == [True, True, True, False]
    truths = pytorch_gradients(pytorch_conv, operands, gradient, stride=weight[2:])
    assert_identical(found, [truth.half() for truth in truths])
    assert found[0].is_contiguous() == stock.is_contiguous()
    found[0].relu_()  # autograd refuses this on a view that a custom function made


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("taps", [(1, 1), (2, 3), (2, 2, 2)], ids=str)
def test_a_transposed_layer_in_both_passes(taps, last):
    shapes = (2, 24, *[3, 4, 5][: len(taps)]), (24, 5, *taps)
    operands = [(channels_last if last else torch.clone)(integers(*s, dtype=F16)) for s in shapes]
    ours, theirs = ops_for(operands[1], transposed=True)
    gradient, found = integers(*theirs(*operands, stride=taps).shape, dtype=F16), []
    calls = voxkern.explain(
        lambda: found.extend(pytorch_gradients(ours, operands, gradient, F16, stride=taps))
    )
    assert ["cuBLAS" in call.reason for call in calls] == [True] * 3
    truths = pytorch_gradients(theirs, operands, gradient, stride=taps)
    assert_identical(found, [truth.half() for truth in truths])
    ours(operands[0], operands[1].requires_grad_(), stride=taps).relu_()  # it is no view


def test_a_wide_pointwise_layer_with_its_bias_under_autocast(monkeypatch):
    monkeypatch.setattr(
        forward, "describe", lambda _: replace(H100, no_hopper="absent", no_ampere="absent")
    )
    operands = channels_last(integers(2, 1024, 5, 7)), integers(24, 1024, 1, 1), integers(24)
    with torch.autocast(operands[0].device.type, BF16):
        (call,) = voxkern.explain(voxkern.conv2d, *operands)
        result = voxkern.conv2d(*operands)
    assert "cuBLAS" in call.reason
    assert_identical(result, pytorch_conv(*operands).to(BF16))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "autocast", "scale"), [(BF16, F16, 2**20), (F16, BF16, 257)])
def test_a_backward_pass_under_another_autocast_keeps_its_type(dtype, autocast, scale, transposed):
    operands = [integers(*shape, dtype=dtype) for shape in ((2, 8, 4, 4), (8, 8, 2, 2))]
    ours, theirs = ops_for(operands[1], transposed=transposed)
    leaves = [operand.clone().requires_grad_() for operand in operands]
    output, found = ours(*leaves, stride=2), []
    gradient = integers(*output.shape, dtype=dtype) * scale  # which the other type cannot hold
    with torch.autocast(output.device.type, autocast):
        calls = voxkern.explain(lambda: found.extend(torch.autograd.grad(output, leaves, gradient)))
    assert ["cuBLAS" in call.reason for call in calls] == [True] * 2
    truths = pytorch_gradients(theirs, operands, gradient, stride=2)[-2:]
    assert_identical(found, [truth.to(dtype) for truth in truths])


def test_a_program_that_lets_cublas_sum_in_fp16_gets_no_product(monkeypatch):
    def both_passes():
        operands = [integers(*s, dtype=F16) for s in ((2, 3, 32, 48), (136, 3, 16, 16))]
        voxkern.conv2d(*(t.requires_grad_() for t in operands), stride=16).sum().backward()

    products = mock.Mock(wraps=cublas._filters)
    monkeypatch.setattr(cublas, "_filters", products)
    assert ["cuBLAS" in call.reason for call in voxkern.explain(both_passes)] == [True] * 3
    assert products.call_count == 2
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        calls = voxkern.explain(both_passes)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert ["allow_fp16_accumulation" in call.reason for call in calls] == [True] * 3
    assert products.call_count == 2


@pytest.mark.cuda
@pytest.mark.parametrize("images", [4, 256])
def test_cublas_keeps_partial_sums_past_fp16s_range(images):
    """PyTorch lets it add the parts of a split sum in fp16. Here each half overflows that."""
    input = torch.full((images, 3, 256, 256), 512, dtype=F16, device="cuda")
    weight = integers(136, 3, 16, 16, dtype=F16).requires_grad_()
    gradient = input.new_ones(images, 136, 16, 16)
    gradient[images // 2 :] = -1
    calls = voxkern.explain(lambda: voxkern.conv2d(input, weight, stride=16).backward(gradient))
    assert calls[-1].reason == cublas.AS_GEMM.reason
    assert (weight.grad == 0).all()
