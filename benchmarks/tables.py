"""The manual's tables, as functions of the stored results. Each yields its headings, then rows."""

# ruff: noqa: RUF001  (the manual writes sizes and ranges with their own signs)

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from voxkern.bench.cases.case import Case
from voxkern.bench.cases.rows import identity, is_backward
from voxkern.bench.cases.vaes import FAMILIES
from voxkern.bench.files.reading import read_run
from voxkern.bench.results import Measurement, Result, Run
from voxkern.bench.totals import Totals, pairs_of

RESULTS = Path(__file__).with_name("results")
AUTO, DEFAULT = "voxkern auto", "pytorch default"
COMPILED = "compiled", "compiled-plain"
IN_GRAPHS = "compiled-graphs", "compiled-plain-graphs"
OUR_BACKEND = "voxkern-compiled", "voxkern-compiled-graphs"
MODELS = {
    "wan2.1-decode": "Wan 2.1 decode",
    "wan2.1-decode-fp32": "Wan 2.1 decode, fp32 with TF32",
    "wan2.1-encode": "Wan 2.1 encode",
    "wan2.2-decode": "Wan 2.2 decode",
    "wan2.2-encode": "Wan 2.2 encode",
    "hunyuan-decode": "HunyuanVideo decode",
    "hunyuan-encode": "HunyuanVideo encode",
    "cogvideox-decode": "CogVideoX decode",
    "cogvideox-encode": "CogVideoX encode",
    "ltx-decode": "LTX decode",
    "ltx-encode": "LTX encode",
    "sd-decode": "SD decode",
    "sd-encode": "SD encode",
    "qwen-image-decode": "Qwen-Image decode",
    "ltx2-decode": "LTX-2 decode",
    "hunyuan15-decode": "HunyuanVideo 1.5 decode",
    "nnunet-infer": "nnU-Net prediction",
    "nnunet": "nnU-Net step",
    "basicunet": "BasicUNet step",
    "nnunet-anisotropic": "Anisotropic nnU-Net step",
    "mednext": "MedNeXt-S step",
    "segresnet": "SegResNet step",
    "dynunet": "DynUNet step",
    "monai-unet": "MONAI UNet step",
    "resnet50": "ResNet-50 step",
    "convnext-t": "ConvNeXt-T step",
}

Rows = Iterator[list[str]]
Column = Callable[[Measurement], str]


@functools.cache
def runs() -> list[Run]:
    """The oldest first."""
    return sorted(map(read_run, RESULTS.glob("*.json")), key=lambda run: run.started)


@functools.cache
def newest(name: str) -> Run:
    return next(run for run in reversed(runs()) if name in run.suites)


def suite(*names: str) -> list[Measurement]:
    return [found for name in names for found in newest(name).suites[name]]


def case(suite_name: str, name: str) -> Measurement:
    return next(found for found in suite(suite_name) if found.case.name == name)


def model(name: str) -> Measurement:
    every = (found for run in reversed(runs()) for found in run.measurements)
    return next(found for found in every if found.case.name == name)


def result(found: Measurement, contender: str | None = None) -> Result:
    """By default the first, which is ours."""
    return next(each for each in found.results if contender in (None, each.contender))


def fastest(found: Measurement, *contenders: str) -> Result | None:
    timed = (each for each in found.results if each.contender in contenders and each.samples_ms)
    return min(timed, key=lambda each: each.median_ms, default=None)


def best_ms(found: Measurement) -> float:
    return min(rival.median_ms for rival in found.rivals)


def ratio(found: Measurement, contender: str | None = None) -> float:
    return best_ms(found) / result(found, contender).median_ms


def mean_ratio(measurements: Iterable[Measurement], contender: str | None = None) -> float:
    own = (found for found in measurements if not result(found, contender).is_left_to_pytorch)
    return geometric_mean(ratio(found, contender) for found in own)


def share_of_limit(found: Measurement, contender: str | None = None) -> float:
    limits = newest(found.suite).limits
    assert limits and isinstance(found.case, Case)  # noqa: PT018
    return limits.floor_ms(found.case) / result(found, contender).median_ms


def sizes(values: Sequence[int]) -> str:
    return "×".join(map(str, values))


def typeset(text: str) -> str:
    text = re.sub(r"(?<=\d)x(?=\d)", "×", text).replace(">", "→").replace("*", "by")
    return text.replace("bfloat16", "bf16").replace("float32", "fp32")


def name(found: Measurement) -> str:
    return typeset(found.case.name)


def ms(contender: str | None = None, digits: int = 3) -> Column:
    return lambda found: f"{result(found, contender).median_ms:.{digits}f}"


def ratio_cell(found: Measurement) -> str:
    return f"{ratio(found):.2f}" + " †" * result(found).is_left_to_pytorch


def best_cell(found: Measurement) -> str:
    return f"{best_ms(found):.3f}"


NAMED: dict[str, Column] = {"Case": name, "Input": lambda found: sizes(found.case.input)}
VERSUS: dict[str, Column] = {"Best": best_cell, "`auto`": ms(), "Ratio": ratio_cell}


def listing(measurements: Sequence[Measurement], columns: dict[str, Column], **means: str) -> Rows:
    """`means` names the contender of each column that ends in a geometric mean."""
    yield list(columns)
    yield from ([cell(found) for cell in columns.values()] for found in measurements)
    if means:
        cells = {
            heading: f"**{mean_ratio(measurements, who):.2f}**" for heading, who in means.items()
        }
        yield ["**Geometric mean**", *(cells.get(heading, "") for heading in list(columns)[1:])]


def versus(suite_name: str) -> Rows:
    return listing(suite(suite_name), NAMED | VERSUS, Ratio=AUTO)


def not_among_the_cliffs(suite_name: str) -> list[Measurement]:
    cliffs = {identity(found.case) for found in suite("conv-cliffs")}
    return [found for found in suite(suite_name) if identity(found.case) not in cliffs]


def gradients(suite_name: str) -> Rows:
    columns = NAMED | VERSUS | {"Backends": lambda found: result(found).backend}
    return listing(not_among_the_cliffs(suite_name), columns, Ratio=AUTO)


def dense() -> Rows:
    columns = NAMED | {
        "cuDNN's best": best_cell,
        "`hopper`": ms(),
        "TFLOP/s": lambda f: f"{getattr(f.case, 'flops', 0) / result(f).median_ms / 1e9:.0f}",
        "Ratio": ratio_cell,
        "`triton` ratio": lambda found: f"{ratio(found, 'voxkern triton'):.2f}",
    }
    means = {"Ratio": "voxkern hopper", "`triton` ratio": "voxkern triton"}
    return listing(suite("conv-dense"), columns, **means)


def both_passes(suite_name: str) -> Rows:
    passes = [
        [f for f in suite(suite_name) if is_backward(f.case) == back] for back in (False, True)
    ]
    forward = listing(passes[0], NAMED | VERSUS, Ratio=AUTO)
    backward = listing(passes[1], {"Case": name} | VERSUS, Ratio=AUTO)
    next(forward), next(backward)
    yield [*NAMED, "Forward: best", "`auto`", "Ratio", "Backward: best", "`auto`", "Ratio"]
    yield from (left + right[1:] for left, right in zip(forward, backward, strict=True))


def host_times() -> Rows:
    def spread(suite_name: str, contender: str) -> str:
        times = [result(found, contender).host_us or 0 for found in suite(suite_name)]
        return f"{median(times):.0f} ({min(times):.0f}–{max(times):.0f})"

    yield ["Operands", "voxkern", "PyTorch"]
    for operands, suite_name, ours in (
        ("Channels-last, `hopper`", "conv-dense", "voxkern hopper"),
        ("Channels-last, `triton`", "conv-dense", "voxkern triton"),
        ("Contiguous, with a bias", "conv-contiguous", AUTO),
    ):
        yield [operands, spread(suite_name, ours), spread(suite_name, DEFAULT)]


def patches() -> Rows:
    def convolving(found: Measurement) -> str:
        peers = (peer for peer in found.rivals if peer.contender != "torch.matmul")
        return f"{min(peer.median_ms for peer in peers):.4f}"

    columns = {"Case": name, "PyTorch's best convolution": convolving}
    return listing(
        suite("conv-patches"),
        columns | {"The equal matrix product": ms("torch.matmul", 4), "`auto`": ms(digits=4)},
    )


def ggml() -> Rows:
    def megabytes(measured: Result | None) -> str:
        return f"{((measured and measured.peak_bytes) or 0) / 1e6:.0f}"

    columns: dict[str, Column] = {
        "Channels": lambda found: "{1}→{0}".format(*getattr(found.case, "weight", ())),
        "Size": lambda found: sizes(found.case.input[2:]),
        **VERSUS,
        "Best, MB": lambda found: megabytes(found.best),
        "`auto`, MB": lambda found: megabytes(result(found)),
    }
    return listing(suite("conv-ggml"), columns)


@functools.cache
def workloads() -> dict[str, Totals]:
    names = dict.fromkeys(
        name for run in runs() for name in run.suites if name.startswith("layers-")
    )
    return {name.removeprefix("layers-"): Totals(pairs_of(suite(name), AUTO)) for name in names}


def layers() -> Rows:
    yield [
        "Workload",
        "Cases",
        "Best, ms",
        "`auto`, ms",
        "Ratio",
        "PyTorch's share, %",
        "Worst layer",
        "Its ratio",
    ]
    for workload, totals in workloads().items():
        times = f"{totals.baseline_ms:.2f}", f"{totals.candidate_ms:.2f}"
        by_time = f"**{totals.weighted_ratio:.2f}**", f"{100 * totals.pytorchs_share:.0f}"
        layer = its_ratio = ""
        if worst := totals.worst:
            layer = re.sub(r" pad [\dx]+", "", worst.case.name)
            its_ratio = f"{worst.ratio.value:.3f}" + " †" * worst.candidate.is_left_to_pytorch
        yield [workload, str(len(totals.pairs)), *times, *by_time, typeset(layer), its_ratio]


def memory_ops(suite_name: str) -> Rows:
    columns = NAMED | {
        "Eager": ms(DEFAULT),
        "`torch.compile`": ms("torch.compile"),
        "voxkern": ms(),
    }
    columns |= {"Of copy": lambda found: f"{share_of_limit(found):.0%}", "Ratio": ratio_cell}
    return listing(suite(suite_name), columns)


def memory_summary() -> Rows:
    cases = suite("pool", "reduce", "permute")
    yield ["", "Of copy, geometric mean", "At worst", "Host µs, median"]
    for label, who in (("voxkern", AUTO), ("`torch.compile`", "torch.compile"), ("Eager", DEFAULT)):
        shares = [share_of_limit(found, who) for found in cases]
        host_us = median(result(found, who).host_us or 0 for found in cases)
        yield [label, f"{geometric_mean(shares):.0%}", f"{min(shares):.0%}", f"{host_us:.0f}"]


def other_reductions() -> Rows:
    cells: dict[str, dict[str, str]] = {}
    for found in suite("reduce-others"):
        op, axes = found.case.name.split(" ", 1)
        cells.setdefault(axes, {})[f"`{op}`"] = f"{ms()(found)} ({ratio(found):.2f})"
    yield ["Axes", *cells["rows"]]
    yield from ([axes, *row.values()] for axes, row in cells.items())


def scaling() -> Rows:
    yield ["Case", "ms", "At 10×", "Growth", "MB", "At 10×", "Ratio", "At 10×"]
    cases = suite("scaling")
    for pair in zip(cases[::2], cases[1::2], strict=True):
        usual, grown = ours = [result(found) for found in pair]
        yield [
            name(pair[0]),
            *map(ms(), pair),
            f"{grown.median_ms / usual.median_ms:.1f}",
            *(f"{(each.peak_bytes or 0) / 1e6:.1f}" for each in ours),
            *map(ratio_cell, pair),
        ]


def modes(*names: str) -> Rows:
    yield ["Model", "Mode", "ms", "Over voxkern", "Peak memory, GB", "Error, %"]
    for found in map(model, names):
        ours = result(found)
        for each in (ours, *sorted(found.results[1:], key=lambda other: other.median_ms)):
            over = f"{each.median_ms / ours.median_ms:.2f}"
            yield [
                MODELS[found.case.name] if each is ours else "",
                "voxkern" if each is ours else f"`{each.contender}`",
                f"{each.median_ms:.1f}",
                "" if each is ours else f"**{over}**" if each is found.best else over,
                f"{(each.peak_bytes or 0) / 1e9:.2f}",
                f"{100 * (each.rms_error or 0):.2f}",
            ]


def steps(figure: Callable[[Result], float], digits: int, ratios: bool = False) -> Rows:
    """Of each group of modes, the fastest."""
    groups = {
        "Shipped": ("shipped",),
        "Compiled": COMPILED,
        "Compiled, graphs": IN_GRAPHS,
        "`accelerate`": (AUTO,),
        "Our backend, graphs": OUR_BACKEND[1:],
    }
    yield ["Model", *groups, *["`accelerate`'s ratio", "The backend's"] * ratios]
    for found in (model(name) for name, label in MODELS.items() if label.endswith(" step")):
        chosen = [fastest(found, *group) for group in groups.values()]
        cells = [f"{figure(each):.{digits}f}" if each else "" for each in chosen]
        rivals = chosen[1], found.best
        for rival, ours in zip(rivals, chosen[3:], strict=True) if ratios else ():
            cells.append(f"**{figure(rival) / figure(ours):.2f}**" if rival and ours else "")
        yield [MODELS[found.case.name].removesuffix(" step"), *cells]


def other_vaes() -> Rows:
    columns: dict[str, Column] = {
        "Case": lambda found: MODELS[found.case.name],
        "Video": lambda found: sizes(FAMILIES[getattr(found.case, "model", "")].video[1:]),
        "Shipped": ms("shipped", 1),
        "voxkern": ms(digits=1),
        "Ratio": ratio_cell,
    }
    return listing([found for found in suite("vae") if len(found.rivals) == 1], columns)


def headline_ops() -> Rows:
    yield ["Op", "PyTorch, ms", "voxkern, ms", "Ratio"]
    for label, suite_name, case_name in (
        ("`conv3d`, nnU-Net 32→32", "conv-dense", "nnunet 32>32"),
        ("`conv3d`, Wan VAE 96→96", "conv-dense", "wan 96>96"),
        ("`conv3d`, HunyuanVideo VAE 256→256", "conv-dense", "hunyuan 256>256"),
        ("`conv3d`, depthwise 7×7×7", "conv-varied", "depthwise 7x7x7 32>32"),
        ("`max_pool3d`, 3×3×3, stride 2, channels-last", "pool", "k3 s2 NDHWC"),
        ("`var_mean` over tall columns", "reduce", "var_mean tall columns"),
    ):
        found = case(suite_name, case_name)
        yield [label, *(cell(found) for cell in VERSUS.values())]
    for label, suite_name in (
        ("Dense convolutions", "conv-dense"),
        ("Their gradients", "conv-backward"),
        ("Stems, a head and depthwise layers, both passes", "conv-cliffs"),
        ("`max_pool3d` with backward", "pool-backward"),
    ):
        cases = suite(suite_name)
        yield [f"{label}, geometric mean of {len(cases)}", "", "", f"{mean_ratio(cases):.2f}"]


TABLES: dict[str, Callable[[], Rows]] = {
    "headline-ops": headline_ops,
    "dense": dense,
    "host-times": host_times,
    "ends": lambda: listing(not_among_the_cliffs("conv-ends"), NAMED | VERSUS),
    "patches": patches,
    "ggml": ggml,
    "layers": layers,
    "memory": memory_summary,
    "reduce-others": other_reductions,
    "scaling": scaling,
    "vaes-compiled": partial(
        modes, "wan2.1-decode", "hunyuan-decode", "qwen-image-decode", "ltx2-decode", "nnunet-infer"
    ),
    "vaes-shipped": other_vaes,
    "steps": partial(steps, lambda each: each.median_ms, 1, ratios=True),
    "step-memory": partial(steps, lambda each: (each.peak_bytes or 0) / 1e9, 2),
    "step-errors": partial(steps, lambda each: 100 * (each.rms_error or 0), 2),
    **{each: partial(versus, each) for each in ("conv-contiguous", "conv-small")},
    **{each: partial(both_passes, each) for each in ("conv-cliffs", "conv-varied")},
    **{each: partial(gradients, each) for each in ("conv-backward", "conv-backward-others")},
    **{each: partial(memory_ops, each) for each in ("pool", "pool-backward", "reduce", "permute")},
}
