"""Whether the MRI demo's network trains as well accelerated as stock, and repeats bit for bit.

Run it on a GPU, from the repository's root: PYTHONPATH=examples python benchmarks/mri_training.py
"""

import torch
from mri_network import build_network, dice, load_halves, segment, train
from torch import Tensor, nn

import voxkern


def trained(data: tuple[Tensor, Tensor], seed: int, accelerated: bool) -> nn.Module:
    network = build_network(seed)
    train(voxkern.accelerate(network) if accelerated else network, *data, seed)
    return network


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")
    back, (front, truth) = load_halves()
    for seed in range(3):
        for name in ("accelerated", "stock"):
            network = trained(back, seed, name == "accelerated")
            print(f"Seed {seed}, {name}: {dice(segment(network, front), truth)}")

    torch.use_deterministic_algorithms(True)
    first, second = (trained(back, 0, accelerated=True).parameters() for _ in range(2))
    print(
        f"Two runs with one seed end with identical weights: {all(map(torch.equal, first, second))}"
    )


if __name__ == "__main__":
    main()
