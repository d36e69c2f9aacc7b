"""Train a small nnU-Net on a real brain MRI, then segment with it, stock and accelerated.

The scan is the MNI152 template (ICBM 2009a, from the McConnell Brain Imaging Centre) that nilearn
ships, and the labels come from its tissue maps. The template is left-right symmetric, so the
network trains on the back of the brain and is tested on the front.
"""

import argparse
import copy
import itertools
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from mri_data import TISSUES, Scan, load_scan, load_template, save_slices
from rich.progress import track
from torch import Tensor, nn

import voxkern

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
T1_NOTICE = "It must be a skull-stripped T1 scan. This is a demo, not a clinical tool."


@dataclass(frozen=True)
class Job:
    voxel_mm: int
    features: tuple[int, ...]
    patch: tuple[int, int, int]
    steps: int


JOB = Job(1, (32, 64, 128), (128, 80, 128), 300) if GPU else Job(2, (8, 16), (64, 40, 64), 200)


def build_network() -> nn.Module:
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


def train(network: nn.Module, image: Tensor, labels: Tensor) -> None:
    if not GPU:  # oneDNN trains thin layers much faster this way
        network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=JOB.steps)
    scaler = torch.GradScaler(DEVICE.type, enabled=GPU)
    # Instance norm is swayed by how much of a patch is empty, so let patches hang over the edge.
    margins = [side // 4 for side in reversed(JOB.patch) for _ in range(2)]
    image, labels = F.pad(image, margins), F.pad(labels, margins)
    room = [size - side + 1 for size, side in zip(image.shape, JOB.patch, strict=True)]
    for _ in track(range(JOB.steps), "Training", transient=True):
        patches = [patch_at(tuple(int(torch.randint(n, ())) for n in room)) for _ in range(2)]
        input = torch.stack([image[patch] for patch in patches])[:, None]
        target = torch.stack([labels[patch] for patch in patches])
        if torch.rand(()) < 0.5:  # the test half faces the other way
            input, target = input.flip(3), target.flip(2)
        with half_precision():
            loss = F.cross_entropy(network(input), target)
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        schedule.step()
    network.eval().requires_grad_(False)
    network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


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


def timed_segment(network: nn.Module, image: Tensor) -> tuple[Tensor, float]:
    """The labels, and the median wall time in milliseconds. On a GPU the first run is a warm-up."""
    seconds = []
    for _ in range(6 if GPU else 1):
        start = time.perf_counter()
        labels = segment(network, image).cpu()
        seconds.append(time.perf_counter() - start)
    return labels, 1e3 * statistics.median(seconds[-5:])


def dice(found: Tensor, truth: Tensor) -> str:
    scores = []
    for label, tissue in list(enumerate(TISSUES))[1:]:
        ours, theirs = found == label, truth == label
        scores.append(f"{tissue} {2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()):.4f}")
    return ", ".join(scores)


def agreement(first: Tensor, second: Tensor, image: Tensor) -> str:
    brain = image.cpu() > 0
    return f"{(first == second)[brain].double().mean():.3%} of {int(brain.sum()):,} brain voxels"


def show_kernels(stock: nn.Module, fast: nn.Module, image: Tensor) -> None:
    if GPU:
        with half_precision():
            print(voxkern.explain(fast, image[patch_at((0, 0, 0))][None, None].contiguous()))
        return
    print("With no GPU, `auto` leaves every layer to PyTorch. A crop on our Triton kernels:")
    crop = image[tuple(slice(size // 2 - 4, size // 2 + 4) for size in image.shape)]
    input = crop[None, None].contiguous()
    with voxkern.backend("triton"):
        print(voxkern.explain(fast, input))
        ours, theirs = (network(input)[0].argmax(0) for network in (fast, stock))
    print(f"Agreement on the crop: {agreement(ours, theirs, crop)}")


def segment_own_scan(network: nn.Module, scan: Scan, folder: Path) -> None:
    labels = segment(network, scan.image.to(DEVICE)).cpu()
    scan.save_labels(labels, folder / "scan_labels.nii.gz")
    save_slices(scan.image, {"accelerated": labels}, folder / "scan_slices.png")
    print(f"Saved your scan's labels and slices in {folder}. {T1_NOTICE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help=f"a NIfTI file to segment. {T1_NOTICE}")
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for results")
    arguments = parser.parse_args()
    try:  # before training, so that a mistake costs no wait
        scan = load_scan(arguments.scan, JOB.voxel_mm) if arguments.scan else None
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)

    image, labels = load_template(JOB.voxel_mm)
    (back, front), (back_labels, truth) = image.to(DEVICE).chunk(2, dim=1), labels.chunk(2, dim=1)
    stock = build_network()
    print(f"Training for {JOB.steps} steps on {torch.cuda.get_device_name() if GPU else 'the CPU'}")
    train(stock, back, back_labels.to(DEVICE))
    fast = voxkern.accelerate(copy.deepcopy(stock))

    print("\nOn the front of the brain, which training never saw:")
    found = {}
    for name, network in (("stock", stock), ("accelerated", fast)):
        found[name], milliseconds = timed_segment(network, front)
        print(f"  {name:12}{milliseconds:7.1f} ms   Dice: {dice(found[name], truth)}")
    print(f"  Agreement: {agreement(found['stock'], found['accelerated'], front)}\n")
    show_kernels(stock, fast, front)

    picture = arguments.output / "slices.png"
    save_slices(front.cpu(), {"tissue maps": truth, **found}, picture)
    print(f"\nSaved {picture}")
    if scan:
        segment_own_scan(fast, scan, arguments.output)


if __name__ == "__main__":
    main()
