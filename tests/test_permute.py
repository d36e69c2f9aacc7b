import itertools
import math
import random

import pytest
import torch
from support import BF16, DEVICE, F16, F32, ran_on, randn, scattered, shapes

import voxkern
from voxkern.permute.plan import copy_launch
from voxkern.runtime.tensor_meta import TensorMeta

DTYPES = [
    torch.bool, torch.uint8, torch.float8_e4m3fn, torch.int16, F16, BF16, torch.int32, F32,
    torch.int64, torch.float64, torch.complex64,
]  # fmt: skip
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_bits(shape, itemsize):
    """Every pattern: as floats, they hold signalling NaNs and negative zeros."""
    count = math.prod(shape) * itemsize
    return (
        torch.randint(256, [count], dtype=torch.uint8, device=DEVICE)
        .view(BITS[itemsize])
        .view(shape)
    )


def check(bits, dims, dtype):
    result = ran_on("triton", voxkern.permute, bits.view(dtype), dims)
    assert result.dtype == dtype
    assert result.is_contiguous()
    assert result.data_ptr() != bits.data_ptr()
    assert torch.equal(result.view(bits.dtype), bits.permute(dims))


def upstream_cases():
    for case in shapes("permute"):
        sampled = math.prod(case["input"]) < 200_000
        yield pytest.param(case, id=str(case["input"]), marks=() if sampled else pytest.mark.gpu)


@pytest.mark.parametrize("case", list(upstream_cases()))
def test_upstream_case(case):
    input = randn(*case["input"]).requires_grad_()
    result = ran_on("triton", voxkern.permute, input, case["dims"])
    assert torch.equal(result, input.permute(case["dims"]))
    assert torch.equal(torch.autograd.grad(result, input, 2 * result.detach())[0], 2 * input)


@pytest.mark.parametrize("shape", [(70, 130), (5, 72, 40), (3, 16, 24, 8), (7, 3, 9, 11)], ids=str)
def test_every_order(shape):
    bits = random_bits(shape, 2)
    for dims in itertools.permutations(range(len(shape))):
        check(bits, dims, BF16)


@pytest.mark.parametrize("size", [(3, 9, 40), (1, 7, 33), (2, 1, 300)], ids=str)
def test_a_pixel_shuffle(size):
    bits, dims = random_bits((3, 2, 2, 2, *size), 2), (0, 4, 1, 5, 2, 6, 3)
    check(bits, dims, BF16)
    source = TensorMeta.of(bits.permute(dims))
    target = TensorMeta.dense(source.shape, source.dtype, channels_last=False)
    assert copy_launch(target, source).arguments["TILE"].value.rows > 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type(dtype):
    bits = random_bits((3, 48, 32), dtype.itemsize)
    check(bits & 1 if dtype == torch.bool else bits, (0, 2, 1), dtype)


@pytest.mark.seeds(80)
def test_random_call(seed):
    draw = random.Random(seed)
    shape = []
    for _ in range(draw.randint(0, 8)):
        sizes = [1, 2, 2, 3, 4, 7, 8, 16, 33, 64, 130]
        shape.append(draw.choice([size for size in sizes if size * math.prod(shape) <= 20_000]))
    dtype = draw.choice([torch.uint8, F16, F32, torch.float64])
    bits = scattered(random_bits(shape, dtype.itemsize), draw)
    if shape and draw.random() < 0.2:
        bits = bits.narrow(draw.randrange(len(shape)), 0, 1).expand(shape)
    dims = draw.sample(range(len(shape)), len(shape))
    check(bits, dims, dtype)
    if dtype.is_floating_point:
        input, gradient = bits.view(dtype).detach().requires_grad_(), bits.permute(dims).view(dtype)
        result = ran_on("triton", voxkern.permute, input, dims)
        assert torch.equal(torch.autograd.grad(result, input, gradient)[0].view(bits.dtype), bits)


def test_unit_axes_negative_dims_and_empty_tensors():
    check(random_bits((37, 1, 1), 4), (0, -1, -2), F32)
    with voxkern.backend("triton"):
        assert voxkern.permute(randn(3, 0, 2), (2, 0, 1)).shape == (2, 3, 0)


def test_lazy_conjugates_and_wide_types_go_to_pytorch():
    for input in (randn(3, 4).cfloat().add(1j).conj(), randn(3, 4).cdouble()):
        assert torch.equal(voxkern.permute(input, (1, 0)), input.T)
        with voxkern.backend("triton"), pytest.raises(RuntimeError, match=r"conjugate|8 bytes"):
            voxkern.permute(input, (1, 0))


@pytest.mark.parametrize("dims", [(0, 1), (0, 1, 1), (0, 1, 3), (0, 1, 2.0), 1], ids=str)
def test_bad_dims(dims):
    with pytest.raises((RuntimeError, IndexError, TypeError)) as stock:
        torch.permute(randn(2, 3, 4), dims)
    with pytest.raises(stock.type, match="dims"):
        voxkern.permute(randn(2, 3, 4), dims)


@pytest.mark.parametrize(("channels", "pitch"), [(32, 64), (1, 8), (3, 8), (20, 24)])
def test_a_target_with_gaps_still_gets_whole_tiles(channels, pitch):
    source = TensorMeta.dense((2, channels, 32, 32, 32), torch.float16, channels_last=True)
    target = TensorMeta.dense((2, pitch, 32, 32, 32), torch.float16, channels_last=True)
    assert copy_launch(target._replace(shape=source.shape), source).programs <= source.numel // 2048


@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((2**16 + 8, 2**15), (1, 0)),
        ((1030, 2**14, 128), (1, 0, 2)),
        ((2**31 + 24,), (0,)),
        ((2**31 - 16,), (0,)),
    ],
)
def test_past_two_to_the_31(shape, dims):
    check(random_bits(shape, 1), dims, torch.uint8)
