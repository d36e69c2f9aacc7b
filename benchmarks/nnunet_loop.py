"""One of nnU-Net's inner loops, for `nnunet.py`. It knows nothing of voxkern.

It answers the first line of its input with a result to compare, and each later one with a time.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import numpy
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.file_path_utilities import get_output_folder

_CALLS = {"step": 10, "predict": 1}  # in a turn


def step(dataset: str, trainer_name: str) -> tuple[Callable[[], Any], float]:
    """On one batch in pinned memory, as the loader leaves it. The result is the first loss."""
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    trainer = get_trainer_from_args(dataset, "3d_fullres", "all", trainer_name)
    trainer.initialize()
    batch = next(trainer.get_dataloaders()[0])
    targets = [target.pin_memory() for target in batch["target"]]
    pinned = {"data": batch["data"].pin_memory(), "target": targets}
    return lambda: trainer.train_step(pinned), float(trainer.train_step(pinned)["loss"])


def predict(dataset: str, trainer_name: str) -> tuple[Callable[[], Any], float]:
    """The result is the mean label."""
    predictor = nnUNetPredictor(allow_tqdm=False)
    trained = get_output_folder(dataset, trainer_name)
    predictor.initialize_from_trained_model_folder(trained, ["all"])
    names = predictor.plans_manager.dataset_name, predictor.configuration_manager.data_identifier
    folder = os.path.join(os.environ["nnUNet_preprocessed"], *names)  # noqa: SIM112
    scan = torch.from_numpy(infer_dataset_class(folder)(folder).load_case("brain")[0][:])
    labels = predictor.predict_sliding_window_return_logits(scan).argmax(0)
    return lambda: predictor.predict_sliding_window_return_logits(
        scan
    ), labels.float().mean().item()


def milliseconds(call: Callable[[], Any], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / count


def main(loop: str, dataset: str, trainer_name: str) -> None:
    torch.set_num_threads(1)  # as nnU-Net's commands do, with cuDNN's benchmark mode
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    numpy.random.seed(0)
    with redirect_stdout(sys.stderr):
        call, result = {"step": step, "predict": predict}[loop](dataset, trainer_name)
        milliseconds(call, 2 * _CALLS[loop])
    for turn, _ in enumerate(sys.stdin):
        print(milliseconds(call, _CALLS[loop]) if turn else result, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
