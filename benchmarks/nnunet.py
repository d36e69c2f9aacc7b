"""The real nnunetv2 on the MNI152 brain, stock and under `voxkern run`. Each job prints a CSV file.

PYTHONPATH=examples python benchmarks/nnunet.py FOLDER prepare|commands|loops, in that order.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import nibabel

_RUN = [sys.executable, "-m", "voxkern", "run"]
_WAYS: dict[str, list[str]] = {"stock": [], "ours": _RUN}
_CACHES = "VOXKERN_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
_TRAINER = "nnUNetTrainer_1epoch"
_SCANS, _ROUNDS = 10, 12
_LOOPS = {"step 3": "`train_step`, 3 classes", "step 25": "`train_step`, 25 classes"}
_LOOPS["predict 3"] = "Sliding windows with mirroring, one scan"

Row = Sequence[object]


def prepare(home: Path) -> Iterator[Row]:
    """A dataset's number is its count of classes. nnU-Net plans its usual 128³ patch for both."""
    from mri_data import load_template
    from nnunet_dataset import in_slabs, write_dataset

    image, labels = load_template(1)
    for classes in (3, 25):
        name = f"Dataset{classes:03}_Brain"
        write_dataset(home / "raw" / name, image, in_slabs(labels, classes // 2))
        plan = f"nnUNetv2_plan_and_preprocess -d {classes} -c 3d_fullres -np 1 -npfp 1"
        subprocess.run(plan.split(), stdout=sys.stderr, check=True)
        yield [name]


def seconds(command: Sequence[str], caches: Path, **variables: str) -> float:
    variables |= {name: str(caches / name) for name in _CACHES}
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)
    return time.perf_counter() - start


def commands(home: Path) -> Iterator[Row]:
    """Whole commands. Both trainings run at once, each on half of the cores."""
    cores = sorted(os.sched_getaffinity(0))
    halves = {"stock": cores[: len(cores) // 2], "ours": cores[len(cores) // 2 :]}

    def train(way: str) -> float:
        pinned = "taskset", "-c", ",".join(map(str, halves[way])), *_WAYS[way]
        results = home / ("results" if way == "ours" else "stock-results")
        variables = {"nnUNet_results": str(results), "nnUNet_n_proc_DA": str(len(halves[way]) - 1)}
        command = *pinned, *f"nnUNetv2_train 3 3d_fullres all -tr {_TRAINER}".split()
        return seconds(command, home / "caches" / way, **variables)

    def predict(way: str, caches: Path) -> float:
        command = f"nnUNetv2_predict -d 3 -c 3d_fullres -f all -tr {_TRAINER} -i".split()
        return seconds([*_WAYS[way], *command, str(home / "scans"), "-o", str(home / way)], caches)

    shutil.rmtree(home / "caches", ignore_errors=True)
    yield "Command", "Kernel caches", "Stock, s", "`voxkern run`, s", "Ratio", "The same labels"
    with ThreadPoolExecutor() as pool:
        yield "`nnUNetv2_train`, one epoch", "Empty", *compared(*pool.map(train, _WAYS)), ""

    (home / "scans").mkdir(exist_ok=True)
    (scan,) = (home / "raw/Dataset003_Brain/imagesTr").iterdir()
    for number in range(_SCANS):
        shutil.copy(scan, home / f"scans/scan{number}_0000.nii.gz")
    with tempfile.TemporaryDirectory() as caches:
        stock = predict("stock", Path(caches))
        for state in ("Empty", "Full"):
            times = compared(stock, predict("ours", Path(caches)))
            labels: Any = [nibabel.load(home / way / "scan0.nii.gz") for way in _WAYS]
            same = (labels[0].get_fdata() == labels[1].get_fdata()).mean()
            yield f"`nnUNetv2_predict`, {_SCANS} scans", state, *times, f"{same:.3%}"


def compared(stock: float, ours: float) -> Row:
    return f"{stock:.1f}", f"{ours:.1f}", f"{stock / ours:.2f}"


def loops(home: Path) -> Iterator[Row]:
    """Each has a process of its own, and they take turns once all have compiled."""
    workers = {loop: [start(home, loop, way) for way in _WAYS] for loop in _LOOPS}
    for loop, pair in workers.items():
        stock, ours = map(answer, pair)
        print(f"{loop}: stock gives {stock}, and ours {ours}", file=sys.stderr)
        if not abs(ours - stock) <= 1e-3 * abs(stock):
            raise SystemExit("they should be alike")
    yield "Loop", "Stock, ms", "`voxkern run`, ms", "Ratio"
    for loop, pair in workers.items():
        rounds = [list(map(answer, pair)) for _ in range(_ROUNDS)]
        yield _LOOPS[loop], *compared(*map(median, zip(*rounds, strict=True)))
    for worker in (worker for pair in workers.values() for worker in pair):
        worker.communicate()


def start(home: Path, loop: str, way: str) -> Any:
    script = str(Path(__file__).with_name("nnunet_loop.py"))
    variables = {name: str(home / "caches" / way / name) for name in _CACHES}
    command = *_WAYS[way], sys.executable, script, *loop.split(), _TRAINER
    pipe = subprocess.PIPE
    return subprocess.Popen(command, 0, env=os.environ | variables, stdin=pipe, stdout=pipe)


def answer(worker: Any) -> float:
    worker.stdin.write(b"\n")
    return float(worker.stdout.readline())


def main() -> None:
    jobs = {job.__name__: job for job in (prepare, commands, loops)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("job", choices=jobs)
    options = parser.parse_args()
    home = options.folder.resolve()
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(home / name)
    for row in jobs[options.job](home):
        csv.writer(sys.stdout, lineterminator="\n").writerow(row)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
