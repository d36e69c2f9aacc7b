"""Layers with at most four channels on both sides."""

import random

import pytest
import torch
from support import (
    BF16,
    F16,
    F32,
    assert_identical,
    channels_last,
    integers,
    preferring,
    problem_of,
)
from test_conv_plans import backward_of

import voxkern
from voxkern.conv.select import select
from voxkern.runtime.device import describe


@pytest.fixture(autouse=True)
def at_any_size():
    with preferring("few_channels", "few_channels_wgrad"):
        yield


@pytest.mark.seeds(24, cpu=12)
def test_random_layer(seed):
    draw = random.Random(seed)
    rank, dtype = draw.choice([2, 3]), draw.choice([F16, BF16, F32])
    inputs, outputs, taps = (
        draw.randint(1, 4),
        draw.randint(1, 4),
        draw.choices([1, 2, 3, 5], k=rank),
    )
    size = [draw.randint(5, 40 if torch.cuda.is_available() else 8) for _ in taps]
    input = integers(2, inputs, *size[:-1], 2 * size[-1], dtype=dtype)
    input = draw.choice([input, channels_last(input), input[..., ::2]])
    weight, bias = integers(outputs, inputs, *taps, dtype=dtype), integers(outputs, dtype=dtype)
    op = getattr(voxkern, f"conv{rank}d")
    padding = [(draw.randint(0, 3), draw.randint(0, 3)) for _ in taps]
    shape = op(input, weight, padding=padding).shape
    gradient, residual = integers(2, *shape, dtype=dtype)
    found = []

    def both_passes(dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in (input, weight, bias)]
        result = op(*leaves, padding=padding, residual=residual.to(dtype))
        found.append([result, *torch.autograd.grad(result, leaves, gradient.to(dtype))])

    with voxkern.backend("triton"):
        kernels = [call.kernel.split()[0] for call in voxkern.explain(both_passes, dtype)]
    assert kernels[:3] == ["few_channels", "few_channels", "few_channels_wgrad"]
    both_passes(torch.float64)
    assert_identical(found[0], [each.to(dtype) for each in found[1]])


def test_an_activation_and_an_infinite_pixel():
    input, weight = integers(1, 2, 4, 5, 9, dtype=F16), integers(3, 2, 3, 3, 3, dtype=F16)
    input[0, 1, 2, 2, 4] = torch.inf
    with voxkern.backend("triton"):
        result = voxkern.conv3d(input, weight, padding=1, activation="relu")
    with torch.backends.cudnn.flags(enabled=False):
        truth = torch.conv3d(input.double(), weight.double(), padding=1).relu()
    assert_identical(result, truth.half())


def test_its_dgrad_keeps_every_bit_of_the_weight_where_tf32_is_allowed():
    layer = problem_of((1, 2, 6, 6), (3, 2, 3, 3), F32, last=False, tf32=True)
    gradient, weight = integers(*layer.output().shape), integers(3, 2, 3, 3) * (1 + 2**-14)
    plan = select(backward_of(layer).dgrad(F32), describe(weight.device), "triton")
    assert plan.family == "few_channels"
    truth = torch.conv_transpose2d(gradient.double(), weight.double())
    assert_identical(plan(gradient, weight, None, None, None), [truth.float()])
