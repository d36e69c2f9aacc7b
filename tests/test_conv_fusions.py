"""Earlier frames, upsampling, padding per axis, the residual and the activation."""

import random

import pytest
import torch
from support import (
    BF16,
    DEVICE,
    F16,
    F32,
    OUR_BACKENDS,
    assert_fused_exact,
    channels_last,
    gradients_on,
    integers,
    pytorch_conv,
    pytorch_gradients,
    randn,
    run_on,
    scattered,
)

import voxkern
from voxkern.bench import accuracy

CAUSAL = [(2, 0), 1, 1]


def random_call(draw, backend):
    """Any valid call for Triton, and any that Hopper takes for the others."""
    general, rank = backend == "triton", draw.choice([2, 3, 3])
    dtype = draw.choice([F16, BF16, F32] if general else [F16, BF16])
    side, groups = draw.choice([3, 3, 3, 1]), draw.choice([1, 1, 2]) if general else 1
    filter_size = [draw.choice([1, 3, 3]), side, side][-rank:]
    factor = draw.choice([1, 2]) if side == 3 else 1
    upsample = [draw.choice([1, 2]), factor, factor][-rank:]
    modes = [draw.choice(["zeros", "replicate"]) for _ in range(rank)]
    if general:
        filter_size = [draw.choice([1, 3, 3, 5]) for _ in range(rank)]
        upsample = [draw.choice([1, 2]) for _ in range(rank)]
    elif factor == 2 or draw.random() < 0.7:
        modes[-1] = modes[-2]
    most = 2 if factor == 2 and not general else 3
    padding = [(draw.randint(0, most), draw.randint(0, most)) for _ in range(rank)]
    longest = [4, 6, 6] if DEVICE == "cpu" else [5, 40, 40]
    size = [
        draw.randint(max(1, taps - sum(sides)), max(taps, n))
        for taps, sides, n in zip(filter_size, padding, longest[-rank:], strict=True)
    ]
    channels = draw.choice([3, 8, 32] if general else [8, 40, 64])
    if max(upsample) == 1 and draw.random() < 0.4:
        channels = draw.choice([1, 3, 12])
    images, out_channels = draw.randint(1, 2), groups * draw.choice([3, 8, 24, 37])

    def operand(*shape):
        tensor = integers(*shape, dtype=dtype)
        return channels_last(tensor) if draw.random() < 0.6 else scattered(tensor, draw)

    operands = (
        operand(images, groups * channels, *size),
        operand(out_channels, channels, *filter_size),
        integers(out_channels, dtype=dtype),
    )
    options = {"padding": padding, "padding_mode": modes, "upsample": upsample, "groups": groups}
    if general:
        options["stride"] = [draw.choice([1, 2]) if f == 1 else 1 for f in upsample]
    if rank == 3 and draw.random() < 0.6:
        options["earlier"] = operand(images, groups * channels, draw.randint(1, 2), *size[1:])
    if draw.random() < 0.5:
        options["residual"] = operand(*pytorch_conv(*operands, **options).shape)
    options["activation"] = draw.choice([None, None, ("leaky_relu", 0.25)])
    return operands, options


@pytest.mark.parametrize("backend", [*OUR_BACKENDS, "torch"])
@pytest.mark.seeds(48, cpu=24)
def test_random_calls(seed, backend):
    operands, options = random_call(random.Random(seed), backend)
    if backend == "torch":  # which rounds after each op
        operands = [tensor.double() for tensor in operands]
        options = {k: v.double() if torch.is_tensor(v) else v for k, v in options.items()}
    assert_fused_exact(run_on(backend, *operands, **options), *operands, **options)


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("activation", ["silu", "relu", "leaky_relu", "gelu"])
def test_real_numbers_are_as_accurate_as_pytorchs(activation, backend):
    operands = randn(1, 16, 2, 4, 5, dtype=F16), randn(8, 16, 3, 3, 3, dtype=F16) / 16
    options = {"padding": CAUSAL, "upsample": 2, "activation": activation}
    truth = pytorch_conv(*(tensor.double() for tensor in operands), **options)
    pytorch = accuracy.measure(pytorch_conv(*operands, **options), truth)
    assert accuracy.measure(run_on(backend, *operands, **options), truth).rms < 2 * pytorch.rms

    operands[0][0, 0, 0, 0, 0] = torch.nan
    poisoned = run_on(backend, *operands, **options).isnan()
    assert poisoned[0, :, :4, :3, :3].all()
    assert poisoned.sum() == 8 * 4 * 3 * 3


@pytest.mark.parametrize("taps", [(33, 1), (3, 33), (9, 7)], ids=str)
def test_upsampling_under_a_large_filter(taps):
    operands = integers(1, 3, 2, 3, dtype=F16), integers(2, 3, *taps, dtype=F16)
    options = {"padding": [n // 2 for n in taps], "upsample": 2}
    assert_fused_exact(run_on("triton", *operands, **options), *operands, **options)


@pytest.mark.parametrize("backend", OUR_BACKENDS)
def test_a_clip_in_chunks_is_the_whole_clip(backend):
    clip, weight = integers(8, 5, 4, 6, dtype=F16), integers(8, 8, 3, 3, 3, dtype=F16)
    chunks = []
    for start, end in ((0, 1), (1, 2), (2, 5)):
        earlier = clip[:, max(start - 2, 0) : start]
        padding = [(2 - earlier.shape[1], 0), 1, 1]
        chunks.append(run_on(backend, clip[:, start:end], weight, earlier=earlier, padding=padding))
    assert_fused_exact(torch.cat(chunks, 1), clip, weight, padding=CAUSAL)


def fused(op, input, weight, earlier, residual):
    options = {"padding": 1, "padding_mode": ("replicate", "zeros", "zeros"), "upsample": (1, 2, 2)}
    return op(input, weight, earlier=earlier, residual=residual, activation="silu", **options)


def fused_operands():
    return randn(1, 4, 2, 3, 4), randn(6, 4, 3, 3, 3), randn(1, 4, 1, 3, 4), randn(1, 6, 3, 6, 8)


@pytest.mark.parametrize("wanted", range(4))
def test_gradients(wanted):
    operands = fused_operands()
    operands[wanted].requires_grad_()
    with voxkern.backend("triton"):
        ours, truth = (
            torch.autograd.grad(fused(op, *operands).sin().sum(), operands[wanted])
            for op in (voxkern.conv3d, pytorch_conv)
        )
    torch.testing.assert_close(ours, truth, rtol=1e-3, atol=1e-3)


def test_the_compiler_keeps_the_fusions():
    torch.compiler.reset()
    operands = fused_operands()
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    with voxkern.backend("triton"):
        assert torch.equal(compiled(voxkern.conv3d, *operands), fused(voxkern.conv3d, *operands))


def test_autocast_casts_every_operand():
    input, weight, earlier = (
        integers(1, 8, 2, 3, 4),
        integers(8, 8, 3, 3, 3),
        integers(1, 8, 2, 3, 4),
    )
    options = {"padding": (0, 1, 1), "earlier": earlier.half(), "residual": input}
    with torch.autocast(DEVICE, F16):
        result = run_on("triton", input, weight, **options)
    assert result.dtype == F16
    assert_fused_exact(result, input, weight, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"earlier": torch.zeros(1, 4, 2, 5, 6)}, RuntimeError, r"earlier.*\(1, 4, 2, 5, 6\)"),
        ({"earlier": torch.zeros(1, 4, 2, 5, 5).half()}, RuntimeError, "earlier is torch.float16"),
        ({"earlier": "Rep"}, TypeError, "earlier must be a Tensor"),
        ({"residual": torch.zeros(1, 2, 1, 1, 1)}, RuntimeError, r"residual.*\(1, 2, 3, 3, 3\)"),
        ({"residual": torch.zeros(1, device="meta")}, RuntimeError, "residual is on meta"),
        ({"upsample": 3}, RuntimeError, "upsample=3"),
        ({"upsample": 2, "stride": 2}, RuntimeError, "upsample=2 needs"),
        ({"padding_mode": ("zeros", "zeros")}, RuntimeError, "padding_mode must have 1 or 3"),
        ({"padding_mode": ("zeros", "wrap", "zeros")}, ValueError, "wrap"),
        ({"activation": "tanh"}, ValueError, "tanh"),
        ({"activation": ("relu", 0.1)}, ValueError, "activation must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        voxkern.conv3d(torch.zeros(1, 4, 5, 5, 5), torch.zeros(2, 4, 3, 3, 3), **options)


def test_the_compiler_takes_the_input_as_the_residual():
    def block(convolve):
        return lambda input: convolve(input, weight, padding=1, residual=input)

    torch.compiler.reset()
    input, weight = integers(1, 4, 5, 5).requires_grad_(), integers(4, 4, 3, 3)
    compiled = torch.compile(block(voxkern.conv2d), backend="aot_eager", fullgraph=True)
    with voxkern.backend("triton"):
        ours, truth = (
            torch.autograd.grad(op(input).sum(), input) for op in (compiled, block(pytorch_conv))
        )
    torch.testing.assert_close(ours, truth)


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("size", [(2, 2, 2), (3, 8, 9), (4, 17, 7)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": [(2, 0), (0, 1), (1, 0)], "padding_mode": ["replicate", "reflect", "reflect"]},
        {"padding": [(1, 1), 1, 1], "padding_mode": ["reflect", "zeros", "zeros"]},
        {"padding": 1, "padding_mode": "reflect", "upsample": (1, 2, 2)},
    ],
    ids=str,
)
def test_reflect_padding(options, size, backend):
    input = channels_last(integers(2, 32, *size, dtype=F16))
    weight = integers(32, 32, 3, 3, 3, dtype=F16)
    for earlier in (None, input[:, :, :1]):
        result = run_on(backend, input, weight, earlier=earlier, **options)
        assert_fused_exact(result, input, weight, earlier=earlier, **options)


def test_wide_reflect_padding_and_its_gradients():
    options = {"padding": [(3, 1), (2, 4)], "padding_mode": "reflect", "stride": (2, 1)}
    input, weight = integers(2, 3, 4, 5), integers(4, 3, 5, 2)
    assert_fused_exact(run_on("triton", input, weight, **options), input, weight, **options)
    gradient = integers(*pytorch_conv(input, weight, **options).shape)
    found = gradients_on("triton", voxkern.conv2d, (input, weight), lambda _: gradient, **options)
    truths = pytorch_gradients(pytorch_conv, (input, weight), gradient, **options)
    torch.testing.assert_close([each.double() for each in found], truths, rtol=0, atol=0)


def test_reflect_padding_must_be_less_than_the_input():
    with pytest.raises(RuntimeError, match=r"reflect.*\(1, 1, 2, 5\)"):
        voxkern.conv2d(randn(1, 1, 2, 5), randn(1, 1, 3, 3), padding=2, padding_mode="reflect")
