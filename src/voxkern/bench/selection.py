"""Choosing a run's cases and contenders from the command line's options."""

import re
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, get_args

from voxkern.bench.cases.case import Case, Dtype, MemoryFormat
from voxkern.bench.cases.contenders import Contender
from voxkern.bench.cases.rows import MODEL_OPS, OPS, AnyCase, is_backward
from voxkern.bench.cases.suites import SUITES, WORKLOADS
from voxkern.bench.files.reading import read_cases
from voxkern.bench.parsing import BadInput

DTYPES, LAYOUTS, PASSES = get_args(Dtype), get_args(MemoryFormat), ("forward", "backward")
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "channels-last": "channels_last",
}


def choices(kind: str, given: Sequence[str] | None, known: Collection[str]) -> list[str]:
    names = [_ALIASES.get(name, name) for name in given or ()]
    for name in names:
        if name not in known:
            raise BadInput(f"no {kind} is named {name!r}; there are {', '.join(known)}")
    return list(dict.fromkeys(names))


def user_kernels(names: Sequence[str] | None) -> list[Contender]:
    for name in names or ():
        if not re.fullmatch(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+(\.(?!\d)\w+)*", name):
            raise BadInput(f"--contender takes module:function, as kernels.conv:run, not {name!r}")
    return [Contender(name, is_user_kernel=True) for name in dict.fromkeys(names or ())]


class Filters(NamedTuple):
    """The values that a case may have. An empty filter lets every case through."""

    ops: Sequence[str]
    dtypes: Sequence[str]
    layouts: Sequence[str]
    backward: Sequence[bool]

    @classmethod
    def of(cls, *given: Sequence[str] | None) -> "Filters":
        kinds = {"op": [*OPS, *MODEL_OPS], "dtype": DTYPES, "layout": LAYOUTS, "pass": PASSES}
        ops, dtypes, layouts, passes = map(choices, kinds, given, kinds.values())
        return cls(ops, dtypes, layouts, [name == "backward" for name in passes])

    def admit(self, case: AnyCase) -> bool:
        traits = case.op, case.dtype, getattr(case, "layout", "contiguous"), is_backward(case)
        return all(trait in (only or [trait]) for trait, only in zip(traits, self, strict=True))


class Selection(NamedTuple):
    cases: list[tuple[str, AnyCase]]  # with their suites
    notes: list[str]


def select(suites: Sequence[str] | None, files: Sequence[Path], filters: Filters) -> Selection:
    groups = [WORKLOADS if name == "layers" else [name] for name in suites or ()]
    named = choices("suite", [name for group in groups for name in group], SUITES)
    named = named if named or files else ["conv-dense"]
    offered = [(suite, case) for suite in named for case in SUITES[suite]]
    notes = []
    defaults = {"dtype": filters.dtypes, "layout": filters.layouts, "backward": filters.backward}
    for path in files:
        found = read_cases(path, defaults)
        for name, cases in found.suites.items():
            suite = f"{name} ({path})" if any(name == taken for taken, _ in offered) else name
            offered += [(suite, case) for case in cases]
        notes += found.notes

    chosen = [(suite, case) for suite, case in offered if filters.admit(case)]
    if not chosen:
        raise BadInput(f"the filters leave none of the {len(offered)} cases")
    for _, case in chosen:
        if not isinstance(case, Case) and find_spec(case.needs[0]) is None:
            raise BadInput("these models need {}: pip install 'voxkern[{}]'".format(*case.needs))
    return Selection(chosen, notes)
