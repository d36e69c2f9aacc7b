"""Each rule gives stock's values from the kernels that it promises, and from no others."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from recorded import CHANNELS, as_stock, explained, pair
from support import BF16, CUDA, DEVICE, F16, OUR_BACKENDS, channels_last, randn

from voxkern.runtime.strided import Strided

VOLUME, IMAGE = (1, CHANNELS, 3, 4, 6), (2, CHANNELS, 12, 14)


def after_the_first(code, shape=VOLUME, dtype=torch.float32, **options):
    """The kernels for code that takes a hidden tensor, as "op: what it fused"."""

    def body(model, input):
        return code(model, F.mish(model.first(input))).flip(-1)

    calls = as_stock(body, randn(*shape, dtype=dtype), rank=len(shape) - 2, **options)
    kernels = [f"{call.op}: {call.fused}".rstrip(": ") for call in calls if call.op != "flip"]
    return [kernel for kernel in kernels[1:] if kernel not in ("pointwise: mish", "copy: layout")]


def frame_zero_apart(model, x):
    first = F.interpolate(x[:, :, 0], scale_factor=2.0).unsqueeze(2)
    rest = F.interpolate(x[:, :, 1:].contiguous(), scale_factor=2.0)
    return model.unpadded(F.pad(torch.cat([first, rest], 2), (1, 1, 1, 1, 2, 0), "replicate"))


def time_in_the_batch(model, x):
    frames = x.permute(0, 2, 1, 3, 4).reshape(-1, CHANNELS, *x.shape[3:])
    doubled = F.interpolate(frames.float(), scale_factor=2.0, mode="nearest-exact").type_as(x)
    return F.conv2d(doubled, model.second.weight[:, :, 0], padding=1)


def norm_between_movedims(model, x):
    last = x.movedim(1, -1)
    normed = last * torch.rsqrt(last.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    return model.second(F.silu((normed.to(x.dtype) * model.gain).movedim(-1, 1)))


def bias_apart(model, x):
    output = F.conv3d(x, model.second.weight, padding=1)
    output += model.per_channel(model.bias)
    return output


VOLUME_RULES = {
    "zeros": (lambda m, x: m.unpadded(F.pad(x, (1, 1, 1, 1, 2, 0))), ["conv3d: pad"]),
    "replicate": (lambda m, x: m.unpadded(F.pad(x, (1,) * 6, "replicate")), ["conv3d: pad"]),
    "reflect": (lambda m, x: m.unpadded(F.pad(x, (1,) * 6, "reflect")), ["conv3d: pad"]),
    "a cat of zeros": (
        lambda m, x: m.unpadded(torch.cat([x.new_zeros(1, CHANNELS, 2, 4, 6), x], 2)),
        ["conv3d: pad"],
    ),
    "a repeated first frame": (
        lambda m, x: m.unpadded(torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2)),
        ["conv3d: pad"],
    ),
    "a cat in time": (
        lambda m, x: m.unpadded(torch.cat([m.pointwise(x)[:, :, -2:].clone(), x], 2)),
        ["conv3d", "conv3d: cat"],
    ),
    "a cat of channels": (
        lambda m, x: m.joining(torch.cat([m.pointwise(x), x], 1)),
        ["conv3d", "conv3d: cat"],
    ),
    "upsampling": (lambda m, x: m.second(F.interpolate(x, scale_factor=2)), ["conv3d: upsample"]),
    "frame 0 apart": (frame_zero_apart, ["conv3d: pad upsample"]),
    "time in the batch": (time_in_the_batch, ["conv2d: upsample"]),
    "1x1 after upsampling": (
        lambda m, x: m.pointwise(F.interpolate(x, scale_factor=4)),
        ["conv3d: upsample", "copy: repeat"],
    ),
    "residual and activation": (lambda m, x: F.relu_(x + m.second(x) / 1), ["conv3d: add relu"]),
    "a bias apart": (bias_apart, ["conv3d: add"]),
    "idle dropout": (lambda m, x: F.silu(F.dropout(m.second(x), 0.5, False)), ["conv3d: silu"]),
    "a norm between movedims": (
        norm_between_movedims,
        ["pointwise: mish mul silu", "conv3d"],
    ),
    "a gate after a norm": (
        lambda m, x: F.prelu(F.group_norm(x, 4, m.gain), m.bias) * x.sigmoid(),
        ["group_norm", "pointwise: group_norm prelu sigmoid mul"],
    ),
    "a cast that takes only a type": (
        lambda m, x: F.silu(m.second(torch.as_tensor(x)) + m.per_channel(m.bias).to(x)),
        ["pointwise: add", "conv3d: add silu"],
    ),
    "a pad of no frames": (
        lambda m, x: m.pointwise(torch.cat([x[:, :, :1].repeat(1, 1, 0, 1, 1), x], 2)),
        ["conv3d"],
    ),
    "a window over a cat in time": (
        lambda m, x: m.unpadded(torch.cat([m.pointwise(x), x], 2)[:, :, 2:5]),
        ["conv3d", "conv3d: cat"],
    ),
    "passes that write into a cat": (
        lambda m, x: torch.cat([x.tanh(), x, x[:, :3] * 2], 1),
        ["cat: tanh mul"],
    ),
    "a cat of cats": (lambda m, x: torch.cat([torch.cat([x, x[:, :3]], 1), x], 1), ["cat"]),
    "an activation after a reshape": (
        lambda m, x: F.silu(m.second(x).transpose(1, 2).flatten(0, 1).flatten(2)),
        ["conv3d: silu"],
    ),
    "a length over space": (
        lambda m, x: x / torch.norm(x, p=2, dim=(2, 3, 4), keepdim=True),
        ["instance_norm", "pointwise: norm div"],
    ),
    "nearest downsampling": (
        lambda m, x: m.pointwise(F.interpolate(x, None, (0.5, 0.25, 2), "nearest-exact")),
        ["conv3d: upsample", "copy: repeat"],
    ),
    "linear upsampling": (
        lambda m, x: F.interpolate(x, (4, 9, 5), mode="trilinear"),
        ["interpolate"],
    ),
    "average pooling": (
        lambda m, x: F.avg_pool3d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        ["avg_pool3d"],
    ),
}


@pytest.mark.parametrize("name", VOLUME_RULES)
def test_a_rule(name):
    code, kernels = VOLUME_RULES[name]
    assert after_the_first(code) == kernels


@pytest.mark.cuda
@pytest.mark.parametrize("name", VOLUME_RULES)
def test_a_rule_in_cuda(name):
    code, kernels = VOLUME_RULES[name]
    assert after_the_first(code, dtype=F16, backend=CUDA, tolerance=2e-2) == kernels


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (F16, 1e-2)], ids=str)
@pytest.mark.parametrize("backend", OUR_BACKENDS)
def test_a_batch_norm_goes_into_the_convolution(backend, dtype, tolerance, monkeypatch):
    def code(model, x):
        variance = model.gain.abs() + 1
        normed = F.batch_norm(model.second(x), model.bias, variance, model.gain, model.bias)
        return F.relu(normed + x)

    if backend == CUDA:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        tolerance = 1e-2
    shape = 4, CHANNELS, 24, 24
    *passes, conv = after_the_first(code, shape, dtype, backend=backend, tolerance=tolerance)
    assert (len(passes), conv) == (2, "conv2d: batch_norm add relu")


def test_a_scale_stays_out_of_fp16_weights():
    """These would all be zero."""

    def code(model, x):
        return F.conv2d(x * 1000, model.second.weight) * 1e-7

    stock, fast = pair(lambda model, x: code(model, F.max_pool2d(model.first(x), 1)), 2, F16)
    input = randn(4, CHANNELS, 24, 24, dtype=F16)
    result, calls = explained(fast, input)
    assert "mul" in [call.fused for call in calls if call.op == "conv2d"]
    torch.testing.assert_close(result, stock(input), rtol=1e-2, atol=2e-7)


def shuffled_in_3d(order, factors, channels_first):
    def code(model, x):
        wide = model.widening(x)
        split = wide.unflatten(1, (-1, *factors) if channels_first else (*factors, -1))
        return split.permute(order).flatten(6, 7).flatten(4, 5).flatten(2, 3)

    return code


def frames_from_channels(model, x):
    halves = model.widening(x).unflatten(1, (2, -1))
    frames = torch.stack([halves[:, 0], halves[:, 1]], 3).flatten(2, 3)
    return frames.transpose(1, 2).flatten(0, 1)


SHUFFLES = {
    "of an image": (lambda m, x: F.pixel_shuffle(m.widening(x), 2), IMAGE),
    "channels first": (shuffled_in_3d((0, 1, 5, 2, 6, 3, 7, 4), (2, 2, 2), True), VOLUME),
    "channels last": (shuffled_in_3d((0, 4, 5, 1, 6, 2, 7, 3), (1, 2, 2), False), VOLUME),
    "crossed": (shuffled_in_3d((0, 1, 5, 4, 6, 3, 7, 2), (2, 1, 2), True), VOLUME),
    "into the batch": (frames_from_channels, (2, *VOLUME[1:])),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_a_pixel_shuffle_goes_into_the_epilogue(name):
    code, shape = SHUFFLES[name]
    assert after_the_first(code, shape)[-1].endswith("d: shuffle")


@pytest.mark.parametrize("backend", OUR_BACKENDS)
def test_what_follows_a_pixel_shuffle_goes_with_it(backend):
    def code(model, x):
        shuffled = F.pixel_shuffle(model.widening(x), 2)
        return F.relu(shuffled + F.interpolate(x, scale_factor=2))

    kernels = after_the_first(code, IMAGE, F16, backend=backend, tolerance=1e-2)
    assert kernels[-1] == "conv2d: shuffle add relu"


def test_views_that_need_a_copy_share_it():
    def code(model, x):
        shuffled = model.second(x).view(1, 2, 2, 2, 2, *x.shape[2:]).permute(0, 1, 5, 2, 6, 3, 7, 4)
        later = shuffled.flatten(6, 7).flatten(4, 5).flatten(2, 3)[:, :, 1:]
        return later.tanh() + later.sigmoid()

    assert after_the_first(code).count("copy: shuffle") == 1


def test_a_shuffled_bias_stays_before_a_norm():
    def code(model, x):
        return F.instance_norm(F.pixel_shuffle(model.widening(x), 2)) + model.per_channel(
            model.bias
        )

    assert "conv2d: shuffle" in after_the_first(code, IMAGE)


def test_a_residual_passes_through_a_shuffle_to_few_channels():
    def code(model, x):
        return F.pixel_shuffle(model.second(x), 2) + F.interpolate(x[:, :4], scale_factor=2)

    assert after_the_first(code, IMAGE) == ["copy: repeat", "conv2d: add", "copy: shuffle"]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_convolution_measures_its_result_for_the_next_norm(dtype):
    def code(model, x):
        x = F.silu(F.instance_norm(model.second(x)))
        return F.group_norm(model.second(x) + x, 4)

    shape = 2, CHANNELS, 5, 40, 44
    backend = "auto" if CUDA == "hopper" else CUDA  # elsewhere, so small a layer may go to another
    kernels = after_the_first(code, shape, dtype, backend=backend, tolerance=8e-2)
    assert kernels[::2] == ["conv3d: statistics", "conv3d: add statistics"]
    assert len(kernels) == 4


def test_taps_that_meet_only_zeros_are_dropped():
    calls = as_stock(lambda m, x: m.unpadded(F.pad(x, (1, 1, 1, 1, 2, 0))), randn(1, 16, 1, 4, 6))
    assert "* 16x16x1x3x3" in calls[0].operands


@pytest.mark.cuda
@pytest.mark.parametrize("scale", [1, 1e-13])
def test_an_rms_norm_goes_into_the_epilogue(scale):
    """At the small scale, the norm's length is clamped."""

    def code(model, x):
        normed = F.normalize(F.conv3d(x, model.first.weight, padding=1).float(), dim=1).to(x.dtype)
        return F.silu(normed * CHANNELS**0.5 * model.per_channel(model.gain) + 0.0)

    input = scale * randn(1, CHANNELS, 3, 16, 16, dtype=BF16)
    assert as_stock(code, input, backend="auto", tolerance=5e-2)[0].fused == "rms_norm silu"


ACTIVATIONS = [
    *(F.silu, F.relu, F.gelu, F.mish, F.elu, F.hardswish, F.hardsigmoid, F.relu6, F.leaky_relu),
    *(torch.tanh, torch.sigmoid, torch.exp, torch.abs, torch.rsqrt, torch.sqrt, torch.reciprocal),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.clamp(-1, 2),
    lambda x: torch.maximum(x, 1 - x),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_pass_is_accurate_over_the_whole_range(activation):
    sizes = torch.logspace(-12, 1.7, CHANNELS * 18 - 1, device=DEVICE)
    input = torch.cat([sizes, -sizes, sizes.new_tensor([0, math.nan])]).view(1, CHANNELS, 3, 4, 3)
    _, fast = pair(lambda model, x: activation(F.max_pool3d(x, 1)))
    result, calls = explained(fast, input)
    assert calls[-1].op == "pointwise"
    error = {"rtol": 2e-5, "atol": 0} if activation is torch.tanh else {"rtol": 2e-5, "atol": 1e-6}
    torch.testing.assert_close(result, activation(input.double()).float(), **error, equal_nan=True)


def test_rounding_that_the_model_asks_for_stays():
    def code(model, x):
        x = F.max_pool3d(x, 1) * 3
        return (x - x.half().float()) * 4096

    assert as_stock(code, randn(*VOLUME), tolerance=1e-3)[-1].op == "pointwise"


def test_under_autocast_a_pass_writes_what_the_convolution_reads():
    def code(model, x):
        for _ in range(12):  # across the ends of several stretches
            x = model.second(F.relu(x.float() - x.float().mean(1, keepdim=True)))
        return x

    stock, fast = pair(lambda model, x: code(model, model.first(x)))
    input = randn(*VOLUME)
    with torch.autocast(DEVICE, F16):
        (result, calls), expected = explained(fast, input), stock(input)
    torch.testing.assert_close(result, expected, rtol=1e-2, atol=1e-2)
    assert [call.operands[-7:] for call in calls if call.op == "pointwise"] == ["float16"] * 12


def test_a_channels_last_model_needs_no_layout_copy():
    calls = as_stock(lambda m, x: m.second(m.first(x)), channels_last(randn(*IMAGE)), rank=2)
    assert [call.op for call in calls] == ["conv2d"] * 2


@pytest.mark.parametrize("seed", range(20))
def test_strides_compose_as_views_do(seed):
    def read(strided, memory):
        runs = [run for axis in strided.axes for run in reversed(axis)]
        sizes, steps = zip(*runs, strict=True) if runs else ((), ())
        return memory.as_strided(sizes, steps, strided.offset).reshape(strided.shape)

    def random_view(count):
        sizes = []
        while count > 1:
            sizes.append(draw.choice([n for n in range(2, count + 1) if count % n == 0]))
            count //= sizes[-1]
        view = torch.empty(sizes).permute(draw.sample(range(len(sizes)), len(sizes)))
        view = view[
            tuple(slice(draw.choice([0, 0, 1]), None, draw.choice([1, 1, 2])) for _ in sizes)
        ]
        return Strided.of(view.shape, view.stride(), view.storage_offset())

    draw, memory, composed = random.Random(seed), torch.arange(288), 0
    for _ in range(100):
        inner = random_view(288)
        outer = random_view(math.prod(inner.shape))
        if both := outer.through(inner):
            composed += 1
            assert torch.equal(
                read(both, memory), read(outer, read(inner, memory).flatten().clone())
            )
    assert composed > 10


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("scale", [math.inf, -math.inf, 3e38, 0.0])
def test_an_extreme_scale_gives_stocks_values(scale, backend):
    """In the weights or the bias, it would give NaN."""

    def body(model, x):
        wide = model.second(F.max_pool2d(model.first(x), 1))
        return wide * model.per_channel(model.gain) + model.per_channel(model.bias)

    stock, fast = pair(body, 2, BF16)
    for model in (stock, fast):
        model.gain.data.fill_(scale)
        model.first.weight.data.zero_()
        model.first.bias.data.fill_(1)
        model.second.weight.data.sign_().mul_(2)
        model.second.bias.data.fill_(-3)
    input = randn(4, CHANNELS, 24, 24, dtype=BF16)
    result, calls = explained(fast, input, backend=backend)
    assert "mul add" in [call.fused for call in calls if call.op == "conv2d"]
    torch.testing.assert_close(result, stock(input))


def test_a_second_scale_is_a_pass():
    kernels = after_the_first(lambda m, x: (m.second(x) * 1e-30 + x.mean((2, 3, 4), True)) * 3)
    assert kernels[-2:] == ["conv3d: mul add", "pointwise: mul"]


def test_a_bias_whose_ops_have_several_readers_is_computed_once():
    def code(model, x):
        bias = x.mean((2, 3, 4), keepdim=True)
        for _ in range(12):
            bias = bias * bias.sigmoid()
        return model.second(x) + bias

    assert len(after_the_first(code)) < 6


@pytest.mark.gpu  # the interpreter makes every zero positive
@pytest.mark.parametrize("zero", [0.0, -0.0], ids=str)
def test_a_zero_keeps_its_sign(zero):
    as_stock(lambda model, x: 1 / (model.first(x).abs() * zero), randn(*VOLUME))


@pytest.mark.parametrize("shape", [VOLUME, IMAGE], ids=["3D", "2D"])
def test_under_autocast_a_resampling_is_as_precise_as_stock(shape):
    """Which of them autocast widens depends on the device."""
    rank = len(shape) - 2

    def code(model, x):
        x = F.interpolate(x, scale_factor=2, mode=("bilinear", "trilinear")[rank - 2])
        return getattr(F, f"avg_pool{rank}d")(x, 2)

    (stock, fast), input = pair(code, rank), (randn(*shape) * 9).round().half()
    with torch.autocast(DEVICE, F16):
        (result, calls), expected = explained(fast, input + 1000), stock(input + 1000)
    torch.testing.assert_close(result, expected)
    assert calls[-1].backend == "triton"


def test_under_autocast_a_resampling_writes_what_the_convolution_reads():
    def code(model, x):
        x = F.interpolate(model.first(x).float(), scale_factor=2, mode="trilinear")
        return model.second(F.avg_pool3d(x, 2))

    (stock, fast), input = pair(code), randn(*VOLUME)
    with torch.autocast(DEVICE, F16):
        (result, calls), expected = explained(fast, input), stock(input)
    torch.testing.assert_close(result, expected, rtol=1e-2, atol=1e-2)
    assert calls[-2].op == "avg_pool3d"
    assert calls[-1].operands.endswith("float16")
