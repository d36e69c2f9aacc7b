"""A program's steps, arranged to cost the host little and to free each tensor early.

Allocating and launching take the host longer than a small kernel takes the GPU. So neighbouring
steps with small results become one launch plan, which has one allocation for all that only they
read, and which the graph cache launches as one CUDA graph.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from voxkern.fusion.program import Argument, ProgramStep, Stored
from voxkern.runtime.launch_plan import Buffer, LaunchPlan, scratch_size

# A larger result takes longer to write than to launch, and is worth allocating late.
_MAX_RESULT_BYTES = 2**25


class _Span(NamedTuple):
    """Bytes of scratch memory that are in use."""

    start: int
    end: int
    last_step: int  # the last step that needs these bytes


def scheduled(
    steps: Sequence[ProgramStep], tensors: Sequence[Stored], outputs: Iterable[int]
) -> tuple[ProgramStep, ...]:
    """Merge small steps, and note each tensor's last use. `outputs` are indices of `tensors`."""

    def is_small(step: ProgramStep) -> bool:
        fits = all(tensors[slot].layout.span_bytes <= _MAX_RESULT_BYTES for slot in step.results)
        return fits and isinstance(step.run, LaunchPlan)

    needed, result = set(outputs), []
    for small, neighbours in itertools.groupby(reversed(steps), is_small):
        later_first = list(neighbours)
        for step in [_joined(later_first[::-1], tensors, needed)] if small else later_first:
            last = _reads(step) - needed
            result.append(step._replace(last_uses=tuple(last)))
            needed |= last
    return tuple(result[::-1])


def _joined(
    steps: Sequence[ProgramStep], tensors: Sequence[Stored], needed: set[int]
) -> ProgramStep:
    """Merge steps into one launch plan. `needed` are the slots that are read after them."""
    made = [slot for step in steps for slot in step.results]
    taken = sorted(set().union(*map(_reads, steps)) - set(made))
    kept = [slot for slot in made if slot in needed]
    plan = LaunchPlan("", *(tensors[slot].layout for slot in taken))
    homes = dict(zip(taken, plan.inputs, strict=True))
    homes |= {slot: plan.output(tensors[slot].layout) for slot in kept}

    def buffer_of(argument: Argument) -> Buffer:
        home: Buffer = homes[argument.slot]
        return home.part(tensors[argument.slot].layout, argument.offset)

    last_readers = {slot: index for index, step in enumerate(steps) for slot in _reads(step)}
    busy: list[_Span] = []

    def scratch(size: int, until: int) -> Buffer:
        start = _first_gap(busy, size)
        busy.append(_Span(start, start + scratch_size(size), until))
        return plan.scratch_at(start, size)

    for index, step in enumerate(steps):
        busy[:] = [span for span in busy if span.last_step >= index]
        for slot in step.results:
            if slot not in homes:
                size = tensors[slot].layout.span_bytes
                homes[slot] = scratch(size, last_readers.get(slot, index))
        inner: Any = step.run
        inputs = [argument and buffer_of(argument) for argument in step.arguments]
        outputs = [homes[slot] for slot in step.results]
        plan.add_all(inner, inputs, outputs, scratch(inner.scratch_bytes, index))
    return ProgramStep(plan, tuple(map(Argument, taken)), tuple(kept))


def _first_gap(busy: Sequence[_Span], size: int) -> int:
    start = 0
    for first, end, _ in sorted(busy):
        if first - start >= size:
            break
        start = max(start, end)
    return start


def _reads(step: ProgramStep) -> set[int]:
    return {argument.slot for argument in step.arguments if argument}
