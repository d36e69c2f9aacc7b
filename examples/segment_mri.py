"""Train a small nnU-Net on a real brain MRI, and segment with it, stock and accelerated.

The scan is the MNI152 template (ICBM 2009a, from the McConnell Brain Imaging Centre) that nilearn
ships, and the labels come from its tissue maps. The template is left-right symmetric, so the
network trains on the back of the brain and is tested on the front.
"""

import argparse
import copy
import os
import statistics
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from mri_data import Scan, load_scan, save_losses, save_slices
from mri_network import (
    DEVICE,
    GPU,
    JOB,
    build_network,
    dice,
    half_precision,
    load_halves,
    patch_at,
    segment,
    train,
)
from torch import Tensor, nn

import voxkern

T1_NOTICE = "It must be a skull-stripped T1 scan. This is a demo, not a clinical tool."


def timed_segment(network: nn.Module, image: Tensor) -> tuple[Tensor, float]:
    """The labels, and the median wall time in milliseconds. On a GPU the first run is a warm-up."""
    seconds = []
    for _ in range(6 if GPU else 1):
        start = time.perf_counter()
        labels = segment(network, image).cpu()
        seconds.append(time.perf_counter() - start)
    return labels, 1e3 * statistics.median(seconds[-5:])


def agreement(first: Tensor, second: Tensor, image: Tensor) -> str:
    brain = image.cpu() > 0
    return f"{(first == second)[brain].double().mean():.3%} of {int(brain.sum()):,} brain voxels"


def show_kernels(stock: nn.Module, fast: nn.Module, image: Tensor) -> None:
    if GPU:
        with half_precision():
            print(voxkern.explain(fast, image[patch_at((0, 0, 0))][None, None].contiguous()))
        return
    print("With no GPU, `auto` leaves every layer to PyTorch.")
    if find_spec("triton") is None:
        return
    print("A crop on our Triton kernels:")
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
    parser.add_argument("--steps", type=int, default=JOB.steps, help="of training")
    arguments = parser.parse_args()
    if arguments.steps < 10:
        parser.error(f"--steps must be at least 10, but got {arguments.steps}")
    try:  # before training, so that a mistake costs no wait
        scan = load_scan(arguments.scan, JOB.voxel_mm) if arguments.scan else None
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    torch.backends.cudnn.benchmark = True

    back, (front, truth) = load_halves()
    truth, place = truth.cpu(), torch.cuda.get_device_name() if GPU else "the CPU"
    print(f"Training for {arguments.steps} steps on {place}")
    stock = build_network()
    histories = {"stock": train(stock, *back, steps=arguments.steps)}
    fast = voxkern.accelerate(copy.deepcopy(stock))
    networks = {"stock": stock, "stock weights, accelerated": fast}
    if GPU:
        networks["trained accelerated"] = trained = voxkern.accelerate(build_network())
        histories["accelerated"] = train(trained, *back, steps=arguments.steps)
    for name, history in histories.items():
        print(f"  {name:28}{history[-1][0]:7.1f} s    last loss: {history[-1][1]:.4f}")
    save_losses(histories, arguments.output / "loss.png")

    print("\nOn the front of the brain, which training never saw:")
    found = {}
    for name, network in networks.items():
        found[name], milliseconds = timed_segment(network, front)
        scores = ", ".join(
            f"{tissue} {score:.4f}" for tissue, score in dice(found[name], truth).items()
        )
        print(f"  {name:28}{milliseconds:7.1f} ms   Dice: {scores}")
    first, second, *_ = found.values()
    print(f"  Agreement with the same weights: {agreement(first, second, front)}\n")
    show_kernels(stock, fast, front)

    labellings = {"tissue maps": truth, "stock": first, "accelerated": second}
    save_slices(front.cpu(), labellings, arguments.output / "slices.png")
    print(f"\nSaved loss.png and slices.png in {arguments.output}")
    if scan:
        segment_own_scan(fast, scan, arguments.output)


if __name__ == "__main__":
    main()
