"""The MRI demo's network: a small nnU-Net, its training, and segmenting with it."""

import itertools
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from mri_data import TISSUES, load_template
from rich.progress import track
from torch import Tensor, nn

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")


@dataclass(frozen=True)
class Job:
    voxel_mm: int
    features: tuple[int, ...]
    patch: tuple[int, int, int]
    steps: int


JOB = Job(1, (32, 64, 128), (128, 80, 128), 300) if GPU else Job(3, (8, 16), (44, 28, 44), 200)


def load_halves() -> list[tuple[Tensor, Tensor]]:
    """The image and labels of the back of the brain, and of its front."""
    image, labels = (tensor.to(DEVICE).chunk(2, dim=1) for tensor in load_template(JOB.voxel_mm))
    return list(zip(image, labels, strict=True))


def build_network(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    stages = len(JOB.features)
    network: nn.Module = PlainConvUNet(
        input_channels=1,
        n_stages=stages,
        features_per_stage=JOB.features,
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=[1] + [2] * (stages - 1),
        n_conv_per_stage=2,
        num_classes=len(TISSUES),
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )
    return network.to(DEVICE)


def half_precision() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.float16, enabled=GPU)


def patch_at(corner: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(at, at + side) for at, side in zip(corner, JOB.patch, strict=True))


def train(
    network: nn.Module, image: Tensor, labels: Tensor, seed: int = 0, steps: int = JOB.steps
) -> list[tuple[float, float]]:
    """Returns each step's seconds since the start, and its loss. A seed fixes the patches."""
    torch.manual_seed(seed)
    if not GPU:  # oneDNN trains thin layers much faster this way
        network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    scaler = torch.GradScaler(DEVICE.type, enabled=GPU)
    # Instance norm is swayed by how much of a patch is empty, so let patches hang over the edge.
    margins = [side // 4 for side in reversed(JOB.patch) for _ in range(2)]
    image, labels = F.pad(image, margins), F.pad(labels, margins)
    room = [size - side + 1 for size, side in zip(image.shape, JOB.patch, strict=True)]
    history, start = [], time.perf_counter()
    for _ in track(range(steps), "Training", transient=True):
        patches = [patch_at(tuple(int(torch.randint(n, ())) for n in room)) for _ in range(2)]
        input = torch.stack([image[patch] for patch in patches])[:, None]
        target = torch.stack([labels[patch] for patch in patches])
        if torch.rand(()) < 0.5:  # the test half faces the other way
            input, target = input.flip(3), target.flip(2)
        with half_precision():  # on a GPU, the loss's own mean is not deterministic
            loss = F.cross_entropy(network(input), target, reduction="none").mean()
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        schedule.step()
        value = loss.item()  # this waits for the step
        history.append((time.perf_counter() - start, value))
    network.eval().requires_grad_(False)
    network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return history


def segment(network: nn.Module, image: Tensor) -> Tensor:
    """Patch by patch, as nnU-Net does: instance norm expects the size that it trained on."""
    extra = [max(side - size, 0) for size, side in zip(image.shape, JOB.patch, strict=True)]
    padded = F.pad(image, [amount for more in reversed(extra) for amount in (0, more)])
    starts = [
        sorted({*range(0, size - side, side * 3 // 4), size - side})
        for size, side in zip(padded.shape, JOB.patch, strict=True)
    ]
    scores = padded.new_zeros(len(TISSUES), *padded.shape)
    with half_precision():
        for patch in map(patch_at, itertools.product(*starts)):
            scores[:, *patch] += network(padded[patch][None, None])[0]
    return scores.argmax(0)[tuple(map(slice, image.shape))]


def dice(found: Tensor, truth: Tensor) -> dict[str, float]:
    scores = {}
    for label, tissue in list(enumerate(TISSUES))[1:]:
        ours, theirs = found == label, truth == label
        scores[tissue] = float(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()))
    return scores
