"""Small calls that together launch every kernel.

As a program it runs them all, or else those named, each on eight threads at once.
"""

import faulthandler
import hashlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import unets
from guarded import always, reruns
from support import BF16, CUDA, DEVICE, F32, channels_last, preferring, randn
from torch import nn

import voxkern
from voxkern.bench import accuracy
from voxkern.conv.winograd import plan as winograd
from voxkern.conv.winograd.slabs import Products
from voxkern.fusion import attention_sum
from voxkern.runtime.tensor_meta import TensorMeta

THREADS = 8
TIMEOUT_S = 400  # under racecheck, from empty caches, the program takes 140
# Without Hopper, `auto` leaves layers to cuBLAS and cuDNN, in whose kernels racecheck crashes.
FOR_MODELS = "auto" if CUDA == "hopper" else "triton"


class Sample(NamedTuple):
    op: Callable  # of a batch of volumes, and of the parameters
    channels: int = 16
    parameters: tuple = ()  # their shapes
    backend: str = "triton"
    last: bool = True

    def operands(self, seed=0, images=2, size=(4, 6, 10)):
        generator = torch.Generator().manual_seed(seed)
        input, *parameters = (
            torch.randn(shape, generator=generator).to(DEVICE, BF16)
            for shape in ((images, self.channels, *size), *self.parameters)
        )
        return [channels_last(input) if self.last else input, *parameters]

    def run(self, operands, op=None, backend=None):
        """The result, and then the gradients of its square."""
        leaves = [operand.detach().requires_grad_() for operand in operands]
        with voxkern.backend(backend or self.backend):
            result = (op or self.op)(*leaves)
        if not result.requires_grad:
            return [result]
        return [result.detach(), *torch.autograd.grad(result, leaves, result.detach())]

    def check(self, results, operands):
        is_winograd = "algorithm" in getattr(self.op, "keywords", ())  # which takes only bf16
        direct = partial(self.op, algorithm="direct") if is_winograd else None
        truths = self.run([operand.double() for operand in operands], direct, "torch")
        for result, truth in zip(results, truths, strict=True):
            assert accuracy.measure(result, truth).is_within(accuracy.Error(2**-6, 2**-5))


def conv(backend, channels, outputs, taps=3, groups=1, last=True, **options):
    op = partial(voxkern.conv3d, padding=taps // 2, groups=groups, **options)
    weight = (outputs, channels // groups, taps, taps, taps)
    return Sample(op, channels, (weight, (outputs,)), backend, last)


def fused(input, weight):
    options = {"padding": [(1, 0), 1, 1], "padding_mode": "replicate", "activation": "silu"}
    return voxkern.conv3d(input, weight, earlier=input[:, :, :1], residual=input, **options)


def transposed(input, weight):
    return voxkern.conv_transpose3d(input, weight, stride=2)


def norm(op, *arguments, last=True, **options):
    def call(input, weight, bias):
        return op(input, *arguments, weight=weight, bias=bias, activation="silu", **options)

    return Sample(call, parameters=((16,), (16,)), last=last)


SAMPLES = {
    **{
        f"{name} on {backend}": sample
        for backend in (CUDA, "triton")
        for name, sample in {
            "dense": conv(backend, 16, 16),
            "contiguous": conv(backend, 16, 16, last=False),
            "strided": conv(backend, 64, 128, stride=2),
            "upsampling": conv(backend, 16, 16, upsample=(1, 2, 2)),
            "fused": Sample(fused, 16, ((16, 16, 3, 3, 3),), backend),
            "winograd": conv(backend, 16, 16, algorithm="winograd"),
            "depthwise": conv(backend, 16, 16, groups=16),
            "stem": conv(backend, 2, 16),
            "transposed": Sample(transposed, 16, ((16, 8, 2, 2, 2),), backend),
        }.items()
        if backend != "ampere" or name not in ("strided", "winograd", "transposed")
    },
    "group_norm": norm(voxkern.group_norm, 4),
    "instance_norm": norm(voxkern.instance_norm, last=False),
    "batch_norm": norm(voxkern.batch_norm, None, None, training=True),
    "rms_norm": norm(voxkern.rms_norm),
    "max_pool3d": Sample(partial(voxkern.max_pool3d, kernel_size=3, stride=2, padding=1)),
    "max_pool3d, contiguous": Sample(partial(voxkern.max_pool3d, kernel_size=2), last=False),
    "sum": Sample(partial(voxkern.sum, dim=(2, 3))),
    "amax": Sample(partial(voxkern.amax, dim=(1, 4)), last=False),
    "argmin": Sample(partial(voxkern.argmin, dim=3)),
    "var_mean": Sample(lambda input: voxkern.var_mean(input, (2, 3, 4))[0]),
    "permute": Sample(partial(voxkern.permute, dims=(0, 4, 1, 3, 2))),
}
EVERY_SAMPLE = [
    pytest.param(sample, id=name, marks=[pytest.mark.cuda] * (sample.backend == CUDA))
    for name, sample in SAMPLES.items()
]


def unet_step():
    """It has the kernels that only captured calls launch."""
    torch.manual_seed(0)
    network = voxkern.accelerate(unets.build(unets.segresnet))
    with voxkern.backend(FOR_MODELS), torch.autocast(DEVICE, BF16):
        loss = unets.loss_of(network(randn(2, 1, 8, 16, 16)))
    return torch.autograd.grad(loss, [*network.parameters()])


def pooling_step():
    """It has an average pool, and running statistics."""
    torch.manual_seed(0)
    layers = nn.Conv3d(2, 8, 3), nn.BatchNorm3d(8), nn.AvgPool3d(3, 2, 1)
    network = voxkern.accelerate(nn.Sequential(*layers).to(DEVICE))
    # `auto` leaves this weight's gradient to cuDNN, whose kernel racecheck crashes in (9.19).
    with voxkern.backend("triton"):
        loss = unets.loss_of(network(randn(2, 2, 5, 6, 7)))
    return [*torch.autograd.grad(loss, [*network.parameters()]), network[1].running_var]


@preferring("few_channels", "few_channels_wgrad", "halo_transposed")
def kernels_of_large_layers():
    """At these sizes, the selector might choose others."""
    samples = (
        conv("triton", 2, 2),
        SAMPLES["transposed on hopper" if CUDA == "hopper" else "transposed on triton"],
    )
    return [result for sample in samples for result in sample.run(sample.operands())]


@torch.no_grad()
@voxkern.backend(FOR_MODELS)
def prediction():
    """It has the kernels that only recorded calls launch."""
    torch.manual_seed(0)
    layers = nn.Conv3d(2, 8, 3), nn.Upsample(None, 2, "trilinear"), nn.Tanh(), nn.AvgPool3d(3, 2, 1)
    resampling = nn.Sequential(*layers).to(DEVICE)
    layers = nn.Conv3d(64, 64, 1), nn.ReLU(), nn.Conv3d(64, 128, 3, 1, 1), nn.GroupNorm(8, 128)
    normalizing = nn.Sequential(*layers).to(DEVICE, torch.bfloat16)
    return [
        voxkern.accelerate(resampling)(randn(2, 2, 5, 6, 7)),
        voxkern.accelerate(normalizing)(randn(1, 64, 16, 64, 64).to(torch.bfloat16)),
    ]


class Wide(nn.Module):
    """Three layers, with an RMS norm and a group norm between them."""

    def __init__(self):
        super().__init__()
        convs = (nn.Conv3d(128, 128, 3, padding=1, padding_mode="replicate") for _ in range(3))
        self.first, self.second, self.third = convs

    def forward(self, input):
        hidden = self.second(F.silu(F.normalize(self.first(input), dim=1)))
        return self.third(F.silu(F.group_norm(hidden, 8))) + hidden


@torch.no_grad()
def guarded_prediction():
    """It has the kernels that compute in fp16, in two slabs, with and without a rerun."""
    results = []
    on_hopper = ("halo_fp16", BF16), ("halo_fp16", F32), ("winograd_products", BF16)
    for kernel, dtype in on_hopper if CUDA == "hopper" else [("winograd_gemm", BF16)]:
        torch.manual_seed(0)
        model, input = (
            voxkern.accelerate(Wide().to(DEVICE, dtype)),
            randn(2, 128, 5, 9, 14, dtype=dtype),
        )
        with (
            always(kernel),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=True),
            mock.patch.object(
                winograd, "_slabs", lambda problem: [Products.of(problem)._replace(windows=12)]
            ),
            reruns() as has_rerun,
        ):
            results.append(model(input))
            input[1, :, 2, 3, 1] = torch.nan
            results.append(model(input).nan_to_num())
        assert has_rerun == [False] * 3 + [True] * 3
    return results


def sum_of_key_parts():
    """Only ranks that share a call launch this kernel. One part has no score above -inf."""
    shapes = (2, 5, 3, 520), (2, 5, 264), (2, 12, 264)
    results, query, key = (randn(*shape, dtype=BF16) for shape in shapes)
    query[..., 0], key[:, 2::3, 0] = 1, -torch.inf
    operands = results, torch.zeros(2, 3, 5, device=DEVICE), query, key
    output = TensorMeta.dense((2, 5, 520), BF16, channels_last=False)
    return attention_sum.plan(output, None, *map(TensorMeta.of, operands))(*operands)


def digest(results):
    values = torch.cat([result.flatten().float() for result in results])
    return hashlib.sha256(values.cpu().numpy().tobytes()).hexdigest()


def main(names):
    def run(name):
        return digest(SAMPLES[name].run(SAMPLES[name].operands()))

    if names:
        with ThreadPoolExecutor(THREADS) as threads:
            print(*set(threads.map(run, [name for name in names for _ in range(THREADS)])))
    else:
        others = (
            unet_step,
            pooling_step,
            kernels_of_large_layers,
            prediction,
            guarded_prediction,
            sum_of_key_parts,
        )
        print(*map(run, SAMPLES), *(digest(more()) for more in others))
    # PyTorch's autograd thread may still hold the last gradients, and aborts if it drops them
    # while Python shuts down. This pass comes after that, and has none that Python has seen.
    torch.ones((), device=DEVICE, requires_grad=True).neg().backward()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True)
    main(sys.argv[1:])
