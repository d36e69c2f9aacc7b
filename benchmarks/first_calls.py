"""How long an accelerated model stalls at first: Wan 2.1's `decode`, or nnU-Net's training `step`.

It runs twice, in fresh processes: with empty kernel caches, and with those that the first run left.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import voxkern
from voxkern.bench.cases.rows import ModelCase
from voxkern.bench.cases.training import TRAINING_SUITES
from voxkern.bench.cases.vaes import VaeCase

# Latents, as frames, rows and columns: from 256x256 to 1080p, and from 1 to 81 frames of video.
NEW_SIZES = (
    (5, 90, 160),
    (21, 104, 60),
    (2, 32, 32),
    (13, 64, 64),
    (1, 128, 128),
    (7, 45, 80),
    (4, 68, 120),
    (11, 40, 72),
    (3, 135, 240),
    (6, 30, 52),
)


def timed(case: ModelCase, model: torch.nn.Module, input: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    case.run(voxkern.accelerate(model), input)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def decode() -> str:
    case = VaeCase.of("wan2.1", "decode")
    model, latent = case.build(torch.device("cuda"))
    seconds = partial(timed, case, model)
    first = seconds(latent)
    others = (latent.new_empty(*latent.shape[:2], *size).normal_() for size in NEW_SIZES)
    stalls = sum(seconds(input) - seconds(input) for input in others)
    return f"first call {first:.1f} s; {len(NEW_SIZES)} new sizes add {stalls:.1f} s to warm calls"


def step() -> str:
    (case,) = TRAINING_SUITES["nnunet"]
    return f"first step {timed(case, *case.build(torch.device('cuda'))):.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=("decode", "step"), default="decode")
    measure = step if parser.parse_args().job == "step" else decode
    with tempfile.TemporaryDirectory() as folder:
        for name in ("VOXKERN_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ[name] = os.path.join(folder, name)
        for state in ("Empty", "Full"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(f"{state} caches: {process.submit(measure).result()}", flush=True)


if __name__ == "__main__":
    main()
