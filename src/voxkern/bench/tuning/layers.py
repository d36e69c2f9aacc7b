"""The layers to tune, as the problems that an accelerated model plans, less their fusions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from voxkern.bench import selection
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.convolutions import Convolution
from voxkern.bench.cases.recording import record_layers
from voxkern.bench.cases.rows import AnyCase, is_backward, written_cases
from voxkern.bench.cases.vaes import VaeCase
from voxkern.bench.measure.candidates import AnyProblem, gradients_of, problem_of
from voxkern.bench.parsing import BadInput
from voxkern.bench.tuning.standard import standard_sets
from voxkern.conv.precision import allows_tf32, always_runs_on_cudnn
from voxkern.conv.tuned import LayerKind
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div

_STEM_CHANNELS = 4  # a layer with no more reads the model's input, which needs no gradient


class TunedLayer(NamedTuple):
    """One pass of one convolution."""

    case: Convolution
    part: str  # "inference", or in training "forward", "dgrad" or "wgrad"
    calls: int

    def problem(self, gpu_has_tf32: bool) -> AnyProblem:
        case = self.case
        on_cudnn = always_runs_on_cudnn(case.weight, case.params)
        layer = problem_of(case, gpu_has_tf32 and on_cudnn and allows_tf32(case.torch_dtype))
        input = TensorMeta.dense(case.input, layer.dtype, channels_last=True)
        layer = layer._replace(input=input, channels_last=True)
        if self.part in ("dgrad", "wgrad"):
            return gradients_of(layer)[self.part == "wgrad"]
        return layer._replace(algorithm="any" if self.part == "inference" else "direct")

    def halved(self) -> "TunedLayer":
        """With half of the images, or else of the longest axis, as far as the filter allows."""
        case, shape = self.case, list(self.case.input)
        axis = 0 if shape[0] > 1 else max(range(2, len(shape)), key=shape.__getitem__)
        least = case.dilation[axis - 2] * case.weight[axis] if axis else 1
        shape[axis] = min(max(ceil_div(shape[axis], 2), least), shape[axis])
        return self._replace(case=replace(case, input=tuple(shape)))


def chosen(
    names: Sequence[str] | None, files: Sequence[Path], dtypes: Sequence[Any]
) -> list[TunedLayer]:
    """Each kind of layer once, with the calls of all that are of that kind."""
    models = _named_sets(names, files) if names or files else standard_sets()
    kinds: dict[LayerKind, TunedLayer] = {}
    for layer in (layer for cases in models for layer in _layers_of(cases)):
        for dtype in dtypes or [layer.case.dtype]:
            typed = layer._replace(case=replace(layer.case, dtype=dtype))
            first = kinds.get(kind := LayerKind.of(typed.problem(True)), typed._replace(calls=0))
            kinds[kind] = first._replace(calls=first.calls + layer.calls)
    if not kinds:
        raise BadInput("only convolutions have kernels to choose from, and these cases have none")
    return list(kinds.values())


def _named_sets(names: Sequence[str] | None, files: Sequence[Path]) -> list[list[Case]]:
    sets: dict[str, list[Case]] = {}
    for suite, case in selection.select(names, files, selection.Filters((), (), (), ())).cases:
        name = suite if isinstance(case, Case) else case.name
        sets.setdefault(name, []).extend(_recorded(case))
    return list(sets.values())


def _recorded(case: AnyCase) -> list[Case]:
    """A model runs on the meta device, which takes no memory but knows nothing of autocast."""
    if isinstance(case, Case):
        return [case]
    model, input = case.build(torch.device("meta"))
    with torch.set_grad_enabled(is_backward(case)):
        if isinstance(case, VaeCase):
            rows = record_layers(case.run, model, input)
        else:
            autocast = {"dtype": case.dtype, "weight_dtype": "float32"}
            rows = [row | autocast for row in record_layers(model, input)]
    return [found for row in rows if "weight" in row for found in written_cases(row)]


def _layers_of(cases: Sequence[Case]) -> Iterator[TunedLayer]:
    trains = any(map(is_backward, cases))
    for case in cases:
        if not isinstance(case, Convolution):
            continue
        if is_backward(case):
            parts = ["dgrad"] * (case.input[1] > _STEM_CHANNELS) + ["wgrad"]
            yield from (TunedLayer(case, part, case.count) for part in parts)
        elif trains:
            yield TunedLayer(case, "forward", case.count)
        else:
            yield TunedLayer(case, "inference", case.count)
            yield from _without_idle_taps(case)


def _without_idle_taps(case: Convolution) -> Iterator[TunedLayer]:
    """On a single frame, `accelerate` drops the taps that meet only zeros. A case cannot tell
    zeros from cached frames, so both forms are tuned.
    """
    if case.op == "conv3d" and case.output[2] == 1 and case.weight[2] > 1 == case.dilation[0]:
        input, weight = ((*shape[:2], 1, *shape[3:]) for shape in (case.input, case.weight))
        flat = replace(case, input=input, weight=weight, padding=(0, *case.padding[1:]))
        yield TunedLayer(flat, "inference", 0)
