"""Seeded models made of known ops, views, writes, stored intermediates and unknown calls."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from support import DEVICE
from torch import nn

import voxkern

CHANNELS = 8
MAX_ELEMENTS = 4096
STEPS = []


def step(weight=1):
    return lambda function: STEPS.extend([function] * weight) or function


class Program(nn.Module):
    """Each step draws its operands from the tensors so far, and passes if they do not suit."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.stored = seed, []
        generator = torch.Generator().manual_seed(seed)

        def parameter(*shape, scale=1.0):
            return nn.Parameter(scale * torch.randn(shape, generator=generator).to(DEVICE))

        self.weights = nn.ParameterDict(
            {
                f"{rank} {inputs} {taps}": parameter(
                    CHANNELS, inputs, *[taps] * rank, scale=(inputs * taps**rank) ** -0.5
                )
                for rank in (2, 3)
                for inputs in (CHANNELS, 2 * CHANNELS)
                for taps in (1, 3)
            }
        )
        self.gain, self.bias = parameter(CHANNELS), parameter(CHANNELS)
        self.register_buffer("mean", torch.zeros(CHANNELS, device=DEVICE))
        self.register_buffer("variance", torch.ones(CHANNELS, device=DEVICE))

    def forward(self, input):
        self.draw, self.stored = random.Random(self.seed), []
        self.pool = [input, convolution(self, input)]
        for _ in range(self.draw.randint(4, 14)):
            result = self.draw.choice(STEPS)(self, self.pick())
            if result is not None and 0 < result.numel() <= MAX_ELEMENTS and result.dim() > 1:
                if self.draw.random() < 0.6 and len(self.pool) > 1:  # the model lets go of it
                    self.pool.pop()
                self.pool.append(result)
            del result
        pool, self.pool = self.pool, None
        return pool[-3:]

    def pick(self):
        return self.pool[-1] if self.draw.random() < 0.8 else self.draw.choice(self.pool)

    def like(self, tensor):
        return self.draw.choice([each for each in self.pool if each.shape == tensor.shape])

    def per_channel(self, parameter, tensor):
        return parameter.view(-1, *[1] * (tensor.dim() - 2))


def is_batch(x, channels=(CHANNELS,)):
    return x.dim() in (4, 5) and x.shape[1] in channels


def overlaps_itself(x):
    return any(stride == 0 and size > 1 for stride, size in zip(x.stride(), x.shape, strict=True))


@step(6)
def convolution(model, x):
    if not is_batch(x, (CHANNELS, 2 * CHANNELS)):
        return None
    draw, rank = model.draw, x.dim() - 2
    taps = draw.choice([1, 3, 3])
    padding = taps // 2 if min(x.shape[2:]) < taps else draw.choice([0, taps // 2])
    weight, bias = model.weights[f"{rank} {x.shape[1]} {taps}"], draw.choice([None, model.bias])
    op = draw.choice([getattr(F, f"conv{rank}d")] * 7 + [getattr(voxkern, f"conv{rank}d")])
    if op.__module__.startswith("voxkern"):  # on some CPUs PyTorch's results have another format
        return (
            op(x, weight, bias, padding=padding)
            .contiguous()
            .clone(memory_format=torch.contiguous_format)
        )
    return op(x, weight, bias, draw.choice([1, 1, 1, 2]), padding)


@step(3)
def padded_convolution(model, x):
    x = model.draw.choice([pad, pad, upsample, repeated_frame, cat])(model, x)
    return None if x is None else convolution(model, x)


@step()
def pad(model, x):
    if x.dim() not in (4, 5):
        return None
    mode = model.draw.choice(["constant", "constant", "replicate", "reflect", "circular"])
    sides = [model.draw.randint(0, min(2, n - 1)) for n in x.shape[:1:-1] for _ in range(2)]
    return F.pad(x, sides, mode, model.draw.choice([0.0, 0.0, 1.5]) if mode == "constant" else None)


@step()
def upsample(model, x):
    if x.dim() not in (4, 5) or overlaps_itself(x):
        return None
    linear = "bilinear" if x.dim() == 4 else "trilinear"
    mode = model.draw.choice(["nearest", "nearest", "nearest-exact", linear])
    factors = [model.draw.choice([1.0, 2.0]), 2.0, 0.5 if x.shape[-1] == 5 else 2.0][2 - x.dim() :]
    corners = model.draw.random() < 0.5 if mode == linear else None
    return F.interpolate(x, scale_factor=factors, mode=mode, align_corners=corners)


@step()
def repeated_frame(model, x):
    if x.dim() != 5:
        return None
    first = x[:, :, :1]
    front = model.draw.choice([first, first.repeat(1, 1, 2, 1, 1), torch.zeros_like(first)])
    return torch.cat([front, x], 2)


@step(2)
def cat(model, x):
    join = torch.stack if x.dim() < 5 and model.draw.random() < 0.2 else torch.cat
    return join([model.like(x), x], model.draw.choice([1, 1, 2, 0, -1]) % x.dim())


@step()
def pool(model, x):
    if x.dim() not in (4, 5) or min(x.shape[2:]) < 2:
        return None
    op = getattr(F, f"{model.draw.choice(['avg', 'max'])}_pool{x.dim() - 2}d")
    return op(
        x,
        2,
        model.draw.choice([1, 2]),
        model.draw.choice([0, 1]),
        ceil_mode=model.draw.random() < 0.3,
    )


@step(3)
def norm(model, x):
    if not is_batch(x) or x[0, 0].numel() < 8:
        return None
    gain, bias = model.gain, model.bias
    return model.draw.choice(
        [
            lambda: F.group_norm(x, 2, gain, bias, 0.1),
            lambda: F.instance_norm(x, weight=gain, eps=0.1),
            lambda: F.batch_norm(x, bias.detach(), gain.detach().abs() + 1, gain, bias),
            lambda: F.batch_norm(x, model.mean, model.variance, gain, bias, True, 0.3, 0.1),
            lambda: F.normalize(x, dim=1, eps=0.5) * model.per_channel(gain, x),
            lambda: x / (x.pow(2).mean(1, keepdim=True) + 0.1).sqrt(),
            lambda: F.layer_norm(x.movedim(1, -1), (CHANNELS,), gain, bias, 0.1).movedim(-1, 1),
            lambda: x * x.mean(tuple(range(2, x.dim())), keepdim=True).sigmoid(),
        ]
    )()


@step(3)
def block(model, x):
    y = convolution(model, x)
    y = None if y is None else norm(model, y)
    if y is None:
        return None
    activation = model.draw.choice(
        [F.silu, F.leaky_relu, partial(F.relu, inplace=True), partial(F.prelu, weight=model.gain)]
    )
    if y.shape != x.shape:
        return activation(y)
    return activation(y + x) if model.draw.random() < 0.5 else activation(y) + x


@step(5)
def arithmetic(model, x):
    other = model.like(x)
    choices = [
        *(lambda op=op: op(x) for op in (F.silu, F.relu, F.gelu, F.leaky_relu, torch.tanh, F.elu)),
        lambda: x + other,
        lambda: other + x,
        lambda: 1 - x * other.sigmoid(),
        lambda: (x / 2).clamp(-1, 1),
        lambda: x - x.mean(-1, keepdim=True),
        lambda: x.sum(1),
    ]
    if is_batch(x):
        choices += [lambda: x + model.per_channel(model.bias, x), lambda: F.prelu(x, model.gain)]
    return model.draw.choice(choices)()


@step(5)
def view(model, x):
    draw, axis = model.draw, model.draw.randrange(x.dim())
    start = draw.randrange(x.shape[axis])
    return draw.choice(
        [
            lambda: x.permute(draw.sample(range(x.dim()), x.dim())),
            lambda: x.transpose(-1, -2),
            lambda: x.narrow(axis, start, x.shape[axis] - start),
            lambda: x[..., ::2],
            lambda: x.select(axis, start),
            lambda: x.unsqueeze(axis) if x.dim() < 5 else x.flatten(2, 3),
            lambda: x.chunk(2, axis)[-1],
            lambda: x.reshape(*x.shape[:-2], x.shape[-1], x.shape[-2]),
            lambda: x.transpose(1, 2).flatten(0, 1) if x.dim() > 2 else x,
            lambda: x[:1].expand(2, *x.shape[1:]),
            lambda: x.detach(),
        ]
    )()


@step(3)
def copy(model, x):
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    return model.draw.choice(
        [
            x.clone,
            x.contiguous,
            lambda: x.contiguous(memory_format=last),
            lambda: x.to(torch.float32),
            lambda: x.repeat_interleave(2, model.draw.randrange(x.dim())),
            lambda: F.pixel_shuffle(x, 2) if x.dim() == 4 and x.shape[1] % 4 == 0 else x,
        ]
    )()


@step(4)
def write(model, x):
    if overlaps_itself(x):
        return None
    other = model.like(x).clone()
    return model.draw.choice(
        [
            lambda: x.add_(other),
            lambda: x.mul_(0.5),
            lambda: F.relu(x, inplace=True),
            lambda: x.transpose(0, -1).clamp_(max=0.5),
            lambda: x[..., :1].mul_(2),
            lambda: x.__setitem__((..., 0), 1.0),
            lambda: x.copy_(other),
            lambda: x if torch.is_grad_enabled() else model.bias.data.mul_(0.9),
        ]
    )()


@step(2)
def store(model, x):
    model.stored.append({"tensor": x})


@step(2)
def unknown(model, x):
    return model.draw.choice(
        [
            lambda: x.flip(-1),
            lambda: x.cumsum(1) / x.shape[1],
            lambda: x.softmax(-1),
            lambda: x * float(x.abs().amax() > -1),
            lambda: x + torch.rand(x.shape[-1], device=x.device),
            lambda: x.as_strided(x.shape, x.stride()),
        ]
    )()


def random_input(draw, seed):
    size = [draw.randint(1, 3), draw.randint(2, 5), draw.randint(3, 6)][draw.choice([0, 1]) :]
    torch.manual_seed(seed)
    input = torch.randn(draw.randint(1, 2), CHANNELS, *size, device=DEVICE)
    if draw.random() < 0.2:
        input = input.movedim(1, -1).contiguous().movedim(-1, 1)
    return input


def results_of(seed, prepare):
    """The input as the call left it, what the call returned, and what the model stored."""
    draw = random.Random(f"input {seed}")
    input, model = random_input(draw, seed), prepare(Program(seed))
    with draw.choice([torch.no_grad, torch.inference_mode])():
        returned = model(input)
    return [input, *returned, *(entry["tensor"] for entry in model.stored)]


def aliasing(tensors):
    """For each: the first that is the same object, and the first that shares its memory."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    identities = list(map(id, tensors))
    return [
        (identities.index(id(tensor)), addresses.index(address), tensor.storage_offset())
        for tensor, address in zip(tensors, addresses, strict=True)
    ]
