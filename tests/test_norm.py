"""The four norms, against float64."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    F16,
    F32,
    activated,
    channels_last,
    gradients_on,
    pytorch_gradients,
    ran_on,
    randn,
    scattered,
)
from torch.utils.checkpoint import checkpoint

import voxkern
from voxkern.bench import accuracy

ACTIVATIONS = [None, "silu", "relu", "gelu", "leaky_relu", ("leaky_relu", 0.2)]


def rms_norm(input, weight=None, bias=None, eps=1e-6, dim=1):
    result = F.rms_norm(input.movedim(dim, -1), input.shape[dim : dim + 1 or None], weight, eps)
    return (result if bias is None else result + bias).movedim(-1, dim)


def pytorch(name, *arguments, activation=None, **options):
    op = rms_norm if name == "rms_norm" else getattr(F, name)
    return activated(op(*arguments, **options), activation)


def ours(name, *arguments, **options):
    return ran_on("triton", getattr(voxkern, name), *arguments, **options)


def converted(options, convert):
    return {key: convert(v) if torch.is_tensor(v) else v for key, v in options.items()}


def assert_accurate(name, **options):
    """The result, and any running statistics, which each run updates in a copy of its own."""
    wide, stock = converted(options, torch.Tensor.double), converted(options, torch.clone)
    truth, result = pytorch(name, **wide), ours(name, **options)
    allowed = accuracy.allowance(accuracy.measure(pytorch(name, **stock), truth), result.dtype)
    assert result.dtype == options["input"].dtype
    assert accuracy.measure(result, truth).is_within(allowed)
    for key in ("running_mean", "running_var"):
        if options.get(key) is not None:
            torch.testing.assert_close(options[key], wide[key].to(options[key].dtype))
    return result


def own_arguments(name, channels, dtype=F32, *, tracked=True, training=True, groups=2):
    running = {"running_mean": None, "running_var": None}
    if tracked:
        mean, variance = randn(channels), randn(channels).abs() + 0.5
        running = {"running_mean": mean.to(dtype), "running_var": variance.to(dtype)}
    return {
        "group_norm": {"num_groups": groups},
        "instance_norm": running | {"use_input_stats": training},
        "batch_norm": running | {"training": training, "momentum": 0.25},
        "rms_norm": {},
    }[name]


NAMES = ["group_norm", "instance_norm", "batch_norm", "rms_norm"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.seeds(16)
def test_random_calls(seed, name):
    draw = random.Random(f"{name} {seed}")
    dtype, groups = draw.choice([F32, F16, BF16]), draw.choice([1, 2, 3, 8])
    channels = groups * draw.choice([1, 3, 4, 8, 20])
    rank = draw.choice([3, 4, 4, 5, 5] if name == "instance_norm" else [2, 3, 4, 5, 5])
    size = [draw.choice([3, 4, 7] if DEVICE == "cpu" else [3, 16, 37]) for _ in range(rank - 2)]
    input = (randn(3 if size else 9, channels, *size) * 3 + 1).to(dtype)
    last = rank >= 4 and draw.random() < 0.6
    training = draw.random() < 0.7
    tracked = not training or draw.random() < 0.5
    options = own_arguments(
        name, channels, dtype, tracked=tracked, training=training, groups=groups
    )
    if name == "rms_norm" and not last:
        options["dim"] = draw.randrange(-rank, rank)
    length = input.shape[options.get("dim", 1)]
    for key in draw.choice([(), ("weight",), ("weight", "bias"), ("weight", "bias")]):
        options[key] = scattered(randn(length, dtype=dtype), draw)
    input = channels_last(input) if last else scattered(input, draw)
    result = assert_accurate(name, input=input, activation=draw.choice(ACTIVATIONS), **options)
    assert not last or result.stride() == input.stride()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("arrange", [channels_last, torch.clone])
@pytest.mark.parametrize("kind", ["large mean", "squares past fp16", "expanded"])
def test_hard_values(kind, arrange, name):
    noise = arrange(randn(1, 8, 5, 24, 24))
    input = {
        "large mean": 100 + 0.01 * noise,
        "squares past fp16": (1000 * noise).half(),
        "expanded": noise[:, :, :1].expand(noise.shape),
    }[kind]
    assert_accurate(name, input=input, **own_arguments(name, 8, tracked=False))


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize("arrange", [channels_last, torch.clone])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_large_equal_values_normalize_to_the_bias(dtype, arrange, name):
    options = own_arguments(name, 8, tracked=False) | {"bias": randn(8, dtype=dtype)}
    for value in (3e15, -3e30, torch.finfo(dtype).max):
        input = arrange(torch.full((2, 8, 23, 29), value, dtype=dtype, device=DEVICE))
        result = ours(name, input.requires_grad_(), **options)
        assert (result == options["bias"][:, None, None]).all()
        assert torch.autograd.grad(result, input, torch.randn_like(input))[0].isfinite().all()


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize(("mean", "spread"), [(0, 3e18), (1e24, 3e18)])
def test_values_whose_summed_squares_overflow(mean, spread, name):
    input, options = mean + spread * randn(2, 96, 7, 29), own_arguments(name, 96, tracked=False)
    truth = pytorch(name, input.double(), **options)
    assert accuracy.measure(ours(name, input, **options), truth).rms < 1e-6


@pytest.mark.parametrize("name", ["instance_norm", "batch_norm"])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_infinite_running_statistics_stay_infinite(dtype, name):
    options = own_arguments(name, 4, dtype)
    options["running_var"][:2], options["running_mean"][1:3] = torch.inf, -torch.inf
    assert_accurate(name, input=randn(2, 4, 3, 4, dtype=dtype), **options)
    assert options["running_var"].isinf().tolist() == [True, True, False, False]


@pytest.mark.parametrize("name", ["instance_norm", "batch_norm"])
def test_running_statistics_near_the_largest_float(name):
    options = own_arguments(name, 4) | {"momentum": 0.25}
    options["running_mean"].fill_(-3e38)
    ours(name, torch.full((3, 4, 3, 4), 3e38, device=DEVICE), **options)
    torch.testing.assert_close(options["running_mean"], torch.full((4,), -1.5e38, device=DEVICE))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("rms_norm", (3, 5000), {}),
        ("rms_norm", (7,), {"dim": 0}),
        ("rms_norm", (1, 200, 9, 9), {}),
        ("group_norm", (2, 600, 3), {"num_groups": 2}),
        ("group_norm", (1, 4, 70_000), {"num_groups": 2}),
    ],
)
def test_long_axes(name, shape, options):
    assert_accurate(name, input=randn(*shape) + 2, **options)


@pytest.mark.parametrize("name", NAMES)
def test_nan_spreads_as_in_pytorch(name):
    input, options = channels_last(randn(2, 4, 3, 3)), own_arguments(name, 4, tracked=False)
    input[1, 2, 0, 0] = torch.nan
    expected = pytorch(name, input, **options).isnan()
    assert torch.equal(ours(name, input, activation="relu", **options).isnan(), expected)


@pytest.mark.parametrize("name", NAMES)
def test_autocast_gives_pytorchs_type(name):
    input, weight = randn(2, 4, 3, 3, dtype=BF16), randn(4)
    options = own_arguments(name, 4) | {"weight": weight}
    with torch.autocast(DEVICE, BF16):
        expected = BF16 if name == "rms_norm" else pytorch(name, input, **options).dtype
        assert ours(name, input, **options).dtype == expected


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_batch(name):
    options = own_arguments(name, 4, tracked=False)
    with voxkern.backend("triton"):
        assert getattr(voxkern, name)(randn(0, 4, 3, 3), **options).shape == (0, 4, 3, 3)


def assert_gradients_accurate(name, operands, gradient, **options):
    """`operands` are the input, and perhaps the weight and then the bias."""

    def call(op, *tensors):
        own = converted(options, lambda tensor: tensor.to(tensors[0].dtype, copy=True))
        return op(**dict(zip(("input", "weight", "bias"), tensors, strict=False)), **own)

    found = gradients_on(
        "triton", partial(call, getattr(voxkern, name)), operands, lambda _: gradient
    )
    stock = partial(call, partial(pytorch, name))
    truths = pytorch_gradients(stock, operands, gradient)
    theirs = pytorch_gradients(stock, operands, gradient, gradient.dtype)
    for result, truth, peer in zip(found, truths, theirs, strict=True):
        allowed = accuracy.allowance(accuracy.measure(peer, truth), result.dtype)
        # A sum over a few channels has too few elements to judge by PyTorch's luck on them.
        slack = 4 if result.dim() == 1 else 1
        assert accuracy.measure(result, truth).rms <= slack * allowed.rms


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.seeds(24, cpu=6)
def test_gradients_of_random_calls(seed, name):
    draw = random.Random(f"{name} gradients {seed}")
    dtype, groups = draw.choice([F32, F16, BF16]), draw.choice([1, 2, 3, 8])
    channels, rank = groups * draw.choice([1, 3, 4, 8, 20]), draw.choice([3, 4, 5, 5])
    size = [draw.choice([4, 7] if DEVICE == "cpu" else [4, 16, 37]) for _ in range(rank - 2)]
    input, gradient = (
        channels_last(tensor) if rank > 3 and draw.random() < 0.6 else scattered(tensor, draw)
        for tensor in (randn(2, 3, channels, *size) * 3 + 0.1).to(dtype)
    )
    affine = [
        scattered(randn(channels, dtype=dtype), draw) for _ in range(draw.choice([0, 1, 2, 2]))
    ]
    training = draw.random() < 0.7
    options = own_arguments(name, channels, dtype, training=training, groups=groups)
    activation = draw.choice(ACTIVATIONS)
    assert_gradients_accurate(name, [input, *affine], gradient, activation=activation, **options)


@pytest.mark.parametrize(
    ("name", "shape", "mean"),
    [
        ("rms_norm", (3, 5000), 1),
        ("group_norm", (2, 600, 3), 1),
        ("group_norm", (1, 4, 40_000), 1e4),
        ("instance_norm", (40, 3, 9), 1e4),
    ],
)
def test_gradients_over_long_axes_and_beside_a_large_mean(name, shape, mean):
    operands = [randn(*shape) + mean, randn(shape[1]), randn(shape[1])]
    options = own_arguments(name, shape[1], tracked=False)
    assert_gradients_accurate(name, operands, randn(*shape), activation="silu", **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_saves_no_more_than_the_input(wanted, name):
    operands, saved = [randn(2, 4, 3, 5), randn(4), randn(4)], []
    operands[wanted].requires_grad_()
    options = own_arguments(name, 4) | dict(zip(("input", "weight", "bias"), operands, strict=True))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = ours(name, activation="gelu", **options)
    assert [tensor.data_ptr() for tensor in saved] == [tensor.data_ptr() for tensor in operands]
    outputs = result, pytorch(name, activation="gelu", **options)
    found = [torch.autograd.grad(output.sin().sum(), operands[wanted]) for output in outputs]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def gradients(op, operands, options, order=2):
    input, weight, bias = operands
    loss = op(input, weight=weight, bias=bias, activation="silu", **options).sin().sum()
    first = torch.autograd.grad(loss, operands, create_graph=order > 1)
    return first + (torch.autograd.grad(first[0].square().sum(), operands) if order > 1 else ())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(compiled, training, name):
    torch.compiler.reset()
    operands = [t.requires_grad_() for t in (channels_last(randn(2, 4, 3, 5)), randn(4), randn(4))]
    options, op = own_arguments(name, 4, training=training), getattr(voxkern, name)
    stock, order = converted(options, torch.clone), 1 if compiled else 2
    if compiled:
        op = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=training)
    with voxkern.backend("triton"):
        got = gradients(op, operands, options, order)
    wanted = gradients(lambda *a, **k: pytorch(name, *a, **k), operands, stock, order)
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(options, stock)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("backends", [("triton", "torch"), ("torch", "triton")])
@pytest.mark.parametrize("saving", ["checkpoint", "hooks"])
def test_backward_under_another_backend(saving, backends, training, name):
    operands = [t.requires_grad_() for t in (randn(2, 4, 3, 5), randn(4), randn(4))]
    options = own_arguments(name, 4, training=training)
    wanted = gradients(lambda *a, **k: pytorch(name, *a, **k), operands, options, order=1)

    def loss(input, weight, bias):
        op = getattr(voxkern, name)
        return op(input, weight=weight, bias=bias, activation="silu", **options).mul_(1).sin().sum()

    with torch.autograd.graph.save_on_cpu():
        with voxkern.backend(backends[0]):
            checkpointed = saving == "checkpoint"
            value = (
                checkpoint(loss, *operands, use_reentrant=False)
                if checkpointed
                else loss(*operands)
            )
        with voxkern.backend(backends[1]):
            got = torch.autograd.grad(value, operands)
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_the_registered_op():
    tensors = channels_last(randn(2, 4, 3, 5)), randn(4), None, None, None
    arguments = ("instance_norm", 1e-5, "relu", 0.0, 1, 1, F32, True, False, *tensors)
    assert set(torch.library.opcheck(torch.ops.voxkern.norm, arguments).values()) == {"SUCCESS"}


X, C = torch.zeros(2, 4, 3), torch.ones(4)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("group_norm", (X, 3), RuntimeError, "num_groups=3"),
        ("group_norm", (X, 2.0), TypeError, "num_groups"),
        ("group_norm", (C, 2), RuntimeError, "at least 2 axes"),
        ("group_norm", (X, 2, C[:3]), RuntimeError, r"weight must have shape \(4,\)"),
        ("group_norm", (X, 2, C, C.half()), RuntimeError, "bias is torch.float16"),
        ("group_norm", (X, 2, C, C, None), TypeError, "eps"),
        ("group_norm", (X[:1, :, :1], 4), ValueError, "more than one"),
        ("batch_norm", (X, C, C, C, C, False, 0.1, -1), ValueError, "eps"),
        ("batch_norm", (X, C, C, C, C, True, 0.1, 0), ValueError, "eps"),
        ("batch_norm", (X, None, None), RuntimeError, "running_mean"),
        ("batch_norm", (X, C, C.to("meta")), RuntimeError, "running_var is on meta"),
        ("batch_norm", (X[:1, :, :1], C, C, None, None, True), ValueError, "more than one"),
        ("instance_norm", (X[:, :, :1],), ValueError, "more than one"),
        ("instance_norm", (X[0],), ValueError, "at least 3 axes"),
        ("batch_norm", (X, C, C, C, C, True, "0.1"), TypeError, "momentum"),
        ("instance_norm", (X, C), ValueError, "together"),
        ("batch_norm", (X, C.clone().requires_grad_(), C), RuntimeError, "not differentiable"),
        ("instance_norm", (X, C, C.clone().requires_grad_()), RuntimeError, "not differentiable"),
        ("rms_norm", ([1.0],), TypeError, "input must be a Tensor"),
        ("rms_norm", (C,), IndexError, "dim"),
    ],
)
def test_bad_arguments(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(voxkern, name)(*arguments)


@pytest.mark.huge
@pytest.mark.parametrize("name", ["group_norm", "rms_norm"])
def test_offsets_past_two_to_the_31(name):
    plane = channels_last(randn(1, 16, 1, 1024, 1024, dtype=F16))
    input, options = channels_last(plane.expand(-1, -1, 130, -1, -1)), own_arguments(name, 16)
    result = ours(name, input, **options)
    assert result.numel() > 2**31
    torch.testing.assert_close(
        result[:, :, -1:], pytorch(name, plane, **options), rtol=2e-3, atol=1e-3
    )
