"""A fused graph, ready to run: its kernels in order, and when each tensor can be freed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from voxkern.fusion.graph import resized
from voxkern.fusion.split.bands import Bands
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta
from voxkern.runtime.trace import Call


class Stored(NamedTuple):
    """The memory layout of a program's input or output, and who else can reach it."""

    layout: TensorMeta
    capacity: int  # the elements that it keeps allocated
    shared: bool = False  # with another hidden value, so it cannot be handed to the model
    borrowed: bool = False  # the model can reach it, so no output may alias it
    bands: Bands | None = None  # where this is one rank's part of a value

    @property
    def whole_shape(self) -> tuple[int, ...]:
        shape, bands = self.layout.shape, self.bands
        return resized(shape, bands.axis, bands.size) if bands else shape


class Argument(NamedTuple):
    slot: int  # the tensor's index: the inputs come first, and then each step's results
    view: TensorMeta | None = None  # None takes that tensor as it is
    offset: int = 0

    def of(self, tensor: Tensor) -> Tensor:
        if self.view is None:
            return tensor
        return tensor.as_strided(*self.view[:2], tensor.storage_offset() + self.offset)


class ProgramStep(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    arguments: tuple[Argument | None, ...]
    results: tuple[int, ...]  # their slots
    last_uses: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[ProgramStep, ...]
    outputs: tuple[tuple[Argument, Stored], ...]
    reports: tuple[tuple[Call, int], ...]  # for `explain`, each with its call's position
    shared: bytes = b""  # a digest of the whole graph, if this is one rank's share of it

    def begin_compiling(self) -> list[Future[Any]]:
        """Start compiling all the program's kernels at once, for the current device."""
        plans = [step.run for step in self.steps if isinstance(step.run, LaunchPlan)]
        return [coming for plan in plans for coming in plan.begin_compiling()]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """Run the steps. This empties `inputs`, so that each input is freed after its last use."""
        tensors = dict(enumerate(inputs))
        inputs.clear()
        for run, arguments, results, last_uses in self.steps:
            values = run(*[at and at.of(tensors[at.slot]) for at in arguments])
            tensors.update(zip(results, values, strict=True))
            for slot in last_uses:
                del tensors[slot]
        return [at.of(tensors[at.slot]) for at, _ in self.outputs]
