"""The order of a tuning run: compile some layers side by side, try each, and save it at once."""

import concurrent.futures
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from voxkern.bench.measure import timer
from voxkern.bench.measure.worker import (
    describe_error,
    explaining_a_full_gpu,
    has_lost_the_gpu,
    is_out_of_memory,
)
from voxkern.bench.parsing import BadInput
from voxkern.bench.tuning.layers import TunedLayer
from voxkern.bench.tuning.trial import Outcome, Trial
from voxkern.conv.cost import pass_cycles
from voxkern.runtime import tuned_file
from voxkern.runtime.device import describe, tuned_path
from voxkern.runtime.launch_plan import forget_graphs

_BATCH = 12  # layers that compile together. A process cannot end before their compiles have.
_HALVINGS = 2  # of a layer that does not fit in memory, whose result then still serves it
_COPY_BYTES = 2**28


class Tuner:
    def __init__(self, device: torch.device) -> None:
        self._device, self._gpu = device, replace(describe(device), tuned={})
        self.path = tuned_path(device, self._gpu)

    def forget(self) -> bool:
        """Returns whether there was anything to forget."""
        with self._writing(), suppress(FileNotFoundError):
            self.path.unlink()
            return True
        return False

    def run(self, layers: Sequence[TunedLayer]) -> Iterator[Outcome]:
        """Each outcome is in the file by the time that it is yielded."""
        self._save({})  # fail now, if the file cannot be written
        cycles_per_ms = self._cycles_per_ms()
        for first in range(0, len(layers), _BATCH):
            batch = layers[first : first + _BATCH]
            trials = [Trial(layer.problem(self._gpu.has_tf32), self._gpu) for layer in batch]
            plans = (plan for trial in trials for plan in trial.plans)
            concurrent.futures.wait([each for plan in plans for each in plan.begin_compiling()])
            for layer, trial in zip(batch, trials, strict=True):
                outcome = self._outcome(layer, trial, cycles_per_ms)
                if outcome.factors:
                    self._save({outcome.kind: outcome.factors})
                yield outcome
                if has_lost_the_gpu():
                    return
                forget_graphs(self._device)

    def _outcome(self, layer: TunedLayer, trial: Trial, cycles_per_ms: float) -> Outcome:
        """It is empty after an error, or if even the layer's smallest form does not fit."""
        skipped = Outcome(trial.kind, layer.calls)
        for halvings in range(1 + _HALVINGS):
            if halvings:
                layer = layer.halved()
                trial = Trial(layer.problem(self._gpu.has_tf32), self._gpu)
            torch.cuda.empty_cache()
            try:
                outcome = trial.run(self._device, cycles_per_ms, tuned_file.read(self.path))
                return outcome._replace(calls=layer.calls * 2**halvings)
            except RuntimeError as error:
                if not is_out_of_memory(error):  # the other layers are still worth trying
                    ending = ", which ended the run" * has_lost_the_gpu()
                    return skipped._replace(error=describe_error(error) + ending)
        return skipped

    def _cycles_per_ms(self) -> float:
        """The rate at which a large copy takes the cycles that the spec gives it.

        The fusion rules weigh a kernel's cost against the passes over memory that it saves, and
        those are not tuned. This keeps both in one unit on a GPU that is unlike its spec.
        """
        with explaining_a_full_gpu():
            source = torch.empty(_COPY_BYTES, dtype=torch.uint8, device=self._device)
            ms = min(timer.device_time(lambda: source.clone).ms for _ in range(5))
        return pass_cycles(self._gpu, 2 * _COPY_BYTES) / ms

    def _save(self, layers: tuned_file.Factors) -> None:
        with self._writing():
            tuned_file.add(self.path, layers)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadInput(
                f"{self.path} cannot be written: {error.strerror}. "
                "VOXKERN_CACHE_DIR chooses another folder"
            ) from None
