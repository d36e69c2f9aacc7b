"""Each rule gives stock's values and gradients, from the kernels that it promises."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from recorded import CHANNELS, Body
from support import BF16, DEVICE, F16, F32, randn

import voxkern
from voxkern.bench import accuracy
from voxkern.norm import forward

BACKEND = "auto" if torch.cuda.is_available() else "triton"
VOLUME = (2, CHANNELS, 12, 34, 30) if torch.cuda.is_available() else (2, CHANNELS, 2, 3, 4)
IMAGE = VOLUME[:2] + VOLUME[3:]
DTYPES = [F32, pytest.param(F16, marks=pytest.mark.gpu), pytest.param(BF16, marks=pytest.mark.gpu)]


def kernels_of(code, shape=VOLUME, dtype=F32):
    """As "op: what it fused", in both passes, for code that takes a hidden tensor."""
    stock = Body(lambda model, x: code(model, model.first(x)).sin(), len(shape) - 2).to(DEVICE)
    input, found = randn(*shape), []

    def step(model, input, dtype):
        leaves = [input.clone().requires_grad_(), *model.parameters()]
        with torch.autocast(DEVICE, dtype, enabled=dtype in (F16, BF16)):
            output = model(leaves[0])
        gradients = torch.autograd.grad(output, leaves, output.detach(), allow_unused=True)
        parameters = [each.flatten() for each in gradients[1:] if each is not None]
        found.append([output, gradients[0], torch.cat(parameters)])

    with voxkern.backend(BACKEND):
        calls = voxkern.explain(step, voxkern.accelerate(copy.deepcopy(stock)), input, dtype)
    step(stock, input, dtype)
    step(stock.double(), input.double(), torch.float64)
    for ours, theirs, truth in zip(*found, strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        allowed = max(2 * accuracy.measure(theirs, truth).rms, 1e-5)
        assert accuracy.measure(ours, truth).rms <= allowed
    return [f"{call.op}: {call.fused}".rstrip(": ") for call in calls if call.op != "copy"]


def group_norm(model, x):
    return F.group_norm(x, 4, model.gain, model.bias)


def instance_norm(model, x):
    return F.instance_norm(model.second(x), weight=model.gain, bias=model.bias)


def batch_norm(model, x):
    return F.batch_norm(model.second(x), None, None, model.gain, model.bias, True)


def frozen_norm(model, x):
    return F.batch_norm(model.second(x), model.bias.detach(), model.gain.detach() ** 2 + 1)


def rms_norm(model, x):
    gain, bias = map(model.per_channel, (model.gain, model.bias))
    return F.normalize(model.second(x), dim=1, eps=1.5) * 3.0 * gain + bias


AFTER_A_NORM = {
    "group_norm: relu": lambda m, x: m.second(F.relu(group_norm(m, x), inplace=True)),
    "group_norm: add silu": lambda m, x: F.silu(group_norm(m, m.second(x)) + x),
    "instance_norm: add leaky_relu": lambda m, x: F.leaky_relu(instance_norm(m, x) + x, 0.2),
    "instance_norm: add": lambda m, x: x + instance_norm(m, x),
    "instance_norm: gelu add": lambda m, x: F.gelu(instance_norm(m, x)) + x,
    "batch_norm: prelu": lambda m, x: F.prelu(batch_norm(m, x), m.pointwise.bias),
    "batch_norm: prelu add": lambda m, x: F.prelu(batch_norm(m, x), m.pointwise.bias[:1]) + x,
    "batch_norm: add prelu": lambda m, x: F.prelu(batch_norm(m, x) + x, m.pointwise.bias),
    "batch_norm: add relu": lambda m, x: F.relu(frozen_norm(m, x) + x),
    "rms_norm: mul add silu": lambda m, x: F.silu(rms_norm(m, x)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernel", AFTER_A_NORM)
def test_a_norm_takes_the_ops_after_it(kernel, dtype):
    assert kernel in kernels_of(AFTER_A_NORM[kernel], dtype=dtype)


BEFORE_A_CONVOLUTION = {
    "cat": lambda m, x: m.joining(torch.cat([m.second(x), x], 1)),
    "pad": lambda m, x: m.unpadded(F.pad(x, (1, 1, 1, 1, 2, 0))),
    "pad cat": lambda m, x: m.unpadded(
        F.pad(torch.cat([x.sin(), x], 2), (1,) * 4 + (0, 0), "replicate")
    ),
    "upsample": lambda m, x: m.second(F.interpolate(x, scale_factor=2.0)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fused", BEFORE_A_CONVOLUTION)
def test_a_convolution_takes_the_ops_before_it(fused, dtype):
    assert f"conv3d: {fused}" in kernels_of(BEFORE_A_CONVOLUTION[fused], dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("stride", [1, 2])
def test_a_skips_gradient_is_added_in_an_epilogue(stride, dtype):
    def code(model, x):
        inner = F.conv3d(x, model.second.weight, None, stride, 1)
        return x * inner.mean((2, 3, 4), keepdim=True)

    kernels = kernels_of(code, dtype=dtype)
    if dtype != F32 or BACKEND == "triton":  # `auto` leaves fp32 to cuDNN
        assert "conv3d input gradient: add" in kernels


@pytest.mark.parametrize("shape", [VOLUME, IMAGE], ids=str)
@pytest.mark.parametrize("indices", [False, True])
def test_a_skips_gradient_is_added_by_max_pooling(shape, indices):
    def code(_, x):
        pool = F.max_pool3d if x.dim() == 5 else F.max_pool2d
        pooled = pool(x, 3, 2, 1, return_indices=indices)
        return x * (pooled[0] if indices else pooled).mean(tuple(range(2, x.dim())), keepdim=True)

    assert "max_pool3d gradient: add" in kernels_of(code, shape)


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: F.pad(x, (1,) * 6, "reflect"),
        lambda x: F.pad(F.interpolate(x, scale_factor=2.0), (1, 1, 1, 1, 2, 0), "replicate"),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_padding_that_repeats_pixels(pad, dtype):
    kernels = kernels_of(lambda model, x: model.unpadded(pad(x)), dtype=dtype)
    assert any(kernel.startswith("conv3d: pad") for kernel in kernels)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (VOLUME, {"scale_factor": 2}),
        (VOLUME, {"scale_factor": (1, 2.5, 3), "align_corners": True}),
        (VOLUME, {"size": (1, 2, 11)}),
        (VOLUME, {"size": (1, 7, 2), "align_corners": True}),
        (IMAGE, {"scale_factor": 2.7}),
        (IMAGE, {"size": 9}),
    ],
    ids=str,
)
def test_linear_interpolation(shape, options, dtype):
    mode = "trilinear" if len(shape) == 5 else "bilinear"
    kernels = kernels_of(lambda _, x: F.interpolate(x, mode=mode, **options), shape, dtype)
    assert {"interpolate", "interpolate gradient"} <= set(kernels)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        (VOLUME, (2,)),
        (VOLUME, ((1, 2, 3), (1, 3, 2), (0, 1, 1), True, False)),
        (IMAGE, (3, 2, 1, True)),
        ((2, CHANNELS, 2, 5), (3, 1, 1, False, False)),
    ],
    ids=str,
)
def test_average_pooling_adds_a_skips_gradient(shape, window, dtype):
    def code(_, x):
        pooled = getattr(F, f"avg_pool{x.dim() - 2}d")(x, *window)
        return x * pooled.sin().mean(tuple(range(2, x.dim())), keepdim=True)

    assert {"average_pool", "average_pool gradient: add"} <= set(kernels_of(code, shape, dtype))


@pytest.mark.parametrize(("window", "ours"), [((8, 16), True), ((3, 43), False)], ids=str)
def test_the_largest_average_that_we_take(window, ours):
    kernels = kernels_of(lambda _, x: F.avg_pool2d(x, window), (1, CHANNELS, 8, 43))
    assert ("average_pool gradient" in kernels) == ours


def test_an_image_is_pooled_by_our_kernel():
    assert "max_pool3d" in kernels_of(lambda _, x: F.max_pool2d(x, 3, 2, 1), IMAGE)


@pytest.mark.gpu
@pytest.mark.parametrize(("shared", "dtype"), [(False, F16), (True, F32)])
def test_a_group_norm_writes_16_bits_only_for_16_bit_readers(shared, dtype):
    def code(model, x):
        normed = F.silu(group_norm(model, model.first(x)))
        return model.second(normed) + (normed.square() if shared else 0)

    model = voxkern.accelerate(Body(code).to(DEVICE))
    with torch.autocast(DEVICE, F16), mock.patch.object(forward, "_run", wraps=forward._run) as run:
        model(randn(*VOLUME))
    assert run.call_args.args[2].dtype == dtype


def test_the_model_may_write_to_what_stock_has_not_saved():
    def code(model, x):
        x = x.permute(0, 2, 3, 4, 1).sin().permute(0, 4, 1, 2, 3)
        padded = model.unpadded(F.pad(x, (1,) * 6))
        x[..., 0] = 0
        return padded + x

    assert "conv3d: pad" in kernels_of(code)
