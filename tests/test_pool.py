import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    F16,
    F32,
    assert_identical,
    channels_last,
    integers,
    ran_on,
    randn,
    scattered,
    shapes,
)
from wide_calls import MAX_DILATION, MAX_FILTER, MAX_STRIDE

import voxkern

INF, NAN = math.inf, math.nan


def check(input, *window):
    """Values, indices, format and gradient. Small integers make the gradient's sums exact."""
    input = input.detach().requires_grad_()
    # Contiguous: on a window of -inf, the CPU's channels-last kernel loses the index's depth.
    plain = input.detach().to("cpu", torch.float64, memory_format=torch.contiguous_format)
    expected, indices = F.max_pool3d(plain, *window, return_indices=True)
    result, found = ran_on("triton", voxkern.max_pool3d, input, *window, return_indices=True)
    assert_identical(result.cpu(), expected.to(input.dtype))
    assert_identical(found.cpu(), indices)
    if input.dim() == 5:
        assert result.is_contiguous() == F.max_pool3d(input, *window).is_contiguous()
    assert_identical(ran_on("triton", voxkern.max_pool3d, input.detach(), *window), result)

    seed = integers(*result.shape, dtype=input.dtype)
    # PyTorch gives a window of only padding an index all the same, and sends its gradient there.
    holds_input = F.max_pool3d(torch.ones(input.shape), *window) == 1
    truth = torch.zeros(input.shape).flatten(-3)
    truth.scatter_add_(
        -1, (indices * holds_input).flatten(-3), (seed.cpu().float() * holds_input).flatten(-3)
    )
    (gradient,) = torch.autograd.grad(result, input, seed)
    assert_identical(gradient.cpu(), truth.view(input.shape).to(input.dtype))


def upstream_cases():
    for index, case in enumerate(shapes("pool")):
        sampled = index % 7 == 0 and math.prod(case["input"]) < 20_000
        yield pytest.param(case, index, id=str(index), marks=() if sampled else pytest.mark.gpu)


@pytest.mark.parametrize(("case", "index"), list(upstream_cases()))
def test_upstream_case(case, index):
    input = randn(*case["input"], dtype=BF16)
    window = [case[key] for key in ("kernel", "stride", "padding", "dilation", "ceil_mode")]
    if input.numel():
        check(channels_last(input) if input.dim() == 5 and index % 2 else input, *window)
    else:
        assert_identical(voxkern.max_pool3d(input, *window), F.max_pool3d(input, *window))


@pytest.mark.seeds(60, cpu=20)
def test_random_call(seed):
    draw = random.Random(seed)
    size = [draw.choice([1, 2, 2, 3, 3, 4, 5]) for _ in range(3)]
    stride = [draw.choice([1, 1, 2, 2, 3]) for _ in range(3)]
    padding = [draw.randint(0, taps // 2) for taps in size]
    dilation = [draw.choice([1, 1, 1, 2, 3]) for _ in range(3)]
    extent = [
        max(step * (taps - 1) + 1 - 2 * side, 1) + draw.randint(0, 5)
        for taps, step, side in zip(size, dilation, padding, strict=True)
    ]
    shape = draw.randint(1, 2), draw.choice([1, 3, 8, 12]), *extent
    input = integers(*shape, dtype=draw.choice([F32, F16, BF16]))
    for special in (NAN, -INF):
        input[torch.rand(shape) < draw.choice([0, 0, 0.05, 0.9])] = special
    input = draw.choice([torch.clone, channels_last, lambda tensor: scattered(tensor, draw)])(input)
    check(input, size, stride, padding, dilation, draw.random() < 0.5)


@pytest.mark.seeds(8, cpu=4)
def test_random_wide_window(seed):
    """One axis goes as far as the random convolutions do."""
    draw = random.Random(f"wide {seed}")
    size, stride, dilation = ([draw.randint(1, 2) for _ in range(3)] for _ in range(3))
    axis = draw.randrange(3)
    size[axis], stride[axis] = draw.randint(1, MAX_FILTER), draw.randint(1, MAX_STRIDE)
    dilation[axis] = draw.choice([1, draw.randint(1, MAX_DILATION)])
    padding = [draw.randint(0, taps // 2) for taps in size]
    extent = [
        step * (taps - 1) + draw.randint(1, 3) for taps, step in zip(size, dilation, strict=True)
    ]
    extent[axis] += draw.randint(0, 2 * stride[axis])
    input = draw.choice([torch.clone, channels_last])(integers(1, 3, *extent, dtype=F16))
    check(input, size, stride, padding, dilation, draw.random() < 0.5)


def nan_at_each_tap():
    input = randn(10, 8)
    input[:8].fill_diagonal_(NAN)
    input[8] = NAN
    return input.view(1, 10, 2, 2, 2), 2


def shared_maximum():
    input = randn(2, 4, 9, 9, 9)
    input[:, :, 3, 3, 3] = 10
    return input, 3, 2, 1


EDGE_CASES = {
    "NaN at each tap": nan_at_each_tap,
    "shared maximum": shared_maximum,
    "all -inf": lambda: (torch.full((1, 2, 4, 5, 6), -INF, device=DEVICE), 3, 2, 1),
    "ceil drops the last window": lambda: (randn(1, 1, 4, 6, 7), 1, 2, 0, 1, True),
    "only padding": lambda: (
        randn(1, 1, 2, 1, 224),
        (1, 3, 3),
        (1, 6, 6),
        (0, 1, 1),
        (1, 2, 2),
        True,
    ),
    "non-square": lambda: (randn(1, 2, 4, 6, 140), 2),
    "unbatched": lambda: (randn(3, 4, 5, 6), 2, [], 1),
    "expanded": lambda: (randn(1, 3, 4, 1, 6).expand(2, 3, 4, 5, 6), 2),
    "more taps than a byte holds": lambda: (randn(1, 2, 7, 7, 8), (6, 7, 7), 1),
    "a deep march": lambda: (channels_last(integers(1, 24, 19, 5, 6, dtype=BF16)), 3, 1, 1),
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case(name):
    check(*EDGE_CASES[name]())


@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_a_gradient_of_any_strides_and_values(arrange):
    input = arrange(randn(2, 8, 4, 6, 6)).requires_grad_()
    result, expected = (
        ran_on("triton", voxkern.max_pool3d, input, 3, 2, 1),
        F.max_pool3d(input, 3, 2, 1),
    )
    infinite = integers(*result.shape)
    infinite[0, 0, 0, 0, :2] = torch.tensor([INF, NAN])
    draw = random.Random(0)
    for seed in (
        infinite,
        integers(1).expand(result.shape),
        *(scattered(infinite, draw) for _ in range(4)),
    ):
        ours, truth = (
            torch.autograd.grad(output, input, seed, retain_graph=True)
            for output in (result, expected)
        )
        torch.testing.assert_close(ours, truth, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize(
    ("shape", "window", "message"),
    [
        ((1, 1, 8, 8, 8), (3, 1, 2, 2), "padding=2"),
        ((1, 2, 4, 4, 4), (0,), "kernel_size.*0"),
        ((1, 2, 4, 4, 4), (2, 0), "stride.*0"),
        ((1, 2, 4, 4, 4), (2, 2, -1), "padding.*-1"),
        ((1, 2, 4, 4, 4), (2, 2, 0, 0), "dilation.*0"),
        ((1, 2, 4, 4, 4), (5,), "larger than input"),
        ((1, 2, 4, 4, 4), ((2, 2),), r"kernel_size.*\(2, 2\)"),
        ((1, 2, 4, 4, 4), (2.0,), "kernel_size.*2.0"),
        ((1, 0, 4, 4, 4), (2,), "empty only in batch"),
        ((1, 1, 2, 4, 4, 4), (2,), "5 axes"),
    ],
)
def test_bad_call(shape, window, message):
    with pytest.raises((RuntimeError, TypeError)) as stock:
        F.max_pool3d(randn(*shape), *window)
    with voxkern.backend("triton"), pytest.raises(stock.type, match=message):
        voxkern.max_pool3d(randn(*shape), *window)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_other_types_go_to_pytorch():
    plain = torch.randn(1, 2, 4, 4, 4)
    for input in (
        plain.double(),
        (9 * plain).int(),
        torch.quantize_per_tensor(plain, 0.1, 0, torch.qint8),
    ):
        assert torch.equal(voxkern.max_pool3d(input, 2), F.max_pool3d(input, 2))


def test_autocast_follows_pytorch():
    input = randn(1, 2, 4, 4, 4, dtype=BF16)
    with torch.autocast(DEVICE, BF16):
        assert_identical(ran_on("triton", voxkern.max_pool3d, input, 2), F.max_pool3d(input, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), (3, 1, 1)], ids=str)
def test_a_volume_of_many_tiles(window, arrange):
    check(arrange(randn(2, 72, 21, 46, 48, dtype=BF16)), *window)


@pytest.mark.huge
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_past_two_to_the_31(layout):
    input = torch.empty(1, 16, 130, 1024, 1024, dtype=F16, device="cuda", memory_format=layout)
    input.normal_().requires_grad_()
    result = ran_on("triton", voxkern.max_pool3d, input, 2)
    (gradient,) = torch.autograd.grad(result, input, result.detach())
    assert not gradient.sum(dtype=F32).isnan()
    corner = input.detach()[..., -4:, -20:, -20:].clone().requires_grad_()
    expected = F.max_pool3d(corner, 2)
    assert_identical(result[..., -2:, -10:, -10:], expected)
    assert_identical(
        gradient[..., -4:, -20:, -20:], *torch.autograd.grad(expected, corner, expected.detach())
    )


def test_an_unbatched_volume_keeps_its_format():
    input = randn(4, 4, 4, 3).movedim(-1, 0)
    result = ran_on("triton", voxkern.max_pool3d, input, 2)
    torch.testing.assert_close(result, F.max_pool3d(input, 2), check_stride=True)
