"""The manual's tables and figures, from the stored results. A table yields headings, then rows."""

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
from voxkern.bench.results import Limits, Measurement, Result, Run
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
STEPS = [name for name, label in MODELS.items() if label.endswith(" step")]
INFERENCE = [name for name in MODELS if name not in STEPS]
# A column of a table of models shows the fastest of its modes.
MODES = {
    "Shipped": ("shipped",),
    "Tuned": ("tuned",),
    "`torch.compile`": COMPILED,
    "`accelerate`": (AUTO,),
    "`torch.compile`, graphs": IN_GRAPHS,
    "Our backend, graphs": OUR_BACKEND[1:],
}

Rows = Iterator[list[str]]
Column = Callable[[Measurement], str]


@functools.cache
def runs() -> list[Run]:
    """Every stored run, oldest first."""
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
    """A contender's result on a case. By default it is the first contender's, which is ours."""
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


def rates(suite_name: str) -> Limits:
    """The rates of a copy and of a cuBLAS GEMM, as measured in the same run as a suite."""
    measured = newest(suite_name).limits
    assert measured
    return measured


def share_of_rate(found: Measurement, contender: str | None = None) -> float:
    """A contender's speed as a share of a copy's or of cuBLAS's, whichever bounds the case."""
    assert isinstance(found.case, Case)
    return rates(found.suite).floor_ms(found.case) / result(found, contender).median_ms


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


def share_cell(found: Measurement) -> str:
    return f"{share_of_rate(found):.0%}"


def interval_cell(found: Measurement) -> str:
    judged = found.ratio(result(found))
    return "{:.2f}–{:.2f}".format(*judged.interval) if judged and judged.interval else ""


NAMED: dict[str, Column] = {"Case": name, "Input": lambda found: sizes(found.case.input)}
VERSUS: dict[str, Column] = {"Best": best_cell, "voxkern": ms(), "Ratio": ratio_cell}
VERSUS_COPY = VERSUS | {"Of copy": share_cell}


def listing(
    measurements: Sequence[Measurement], columns: dict[str, Column], **means: float
) -> Rows:
    """`means` gives, by heading, the figures of a last row of geometric means."""
    yield list(columns)
    yield from ([cell(found) for cell in columns.values()] for found in measurements)
    if means:
        cells = (f"**{means[each]:.2f}**" if each in means else "" for each in list(columns)[1:])
        yield ["**Geometric mean**", *cells]


def versus(cases: Sequence[Measurement], columns: dict[str, Column] = NAMED | VERSUS) -> Rows:
    return listing(cases, columns, Ratio=mean_ratio(cases))


def side_by_side(halves: dict[str, list[Measurement]], columns: dict[str, Column]) -> Rows:
    """Two lists of matching cases, such as forward and backward, each under its own label."""
    first, second = halves.values()
    left, right = versus(first, NAMED | columns), versus(second, NAMED | columns)
    next(left), next(right)
    leading, *others = columns
    yield [*NAMED, *(h for label in halves for h in (f"{label}: {leading.lower()}", *others))]
    yield from (a + b[len(NAMED) :] for a, b in zip(left, right, strict=True))


def gradient_cases() -> list[Measurement]:
    """Leaves out the stem, which `conv-cliffs` has too, so that no case counts twice."""
    cliffs = {identity(found.case) for found in suite("conv-cliffs")}
    cases = suite("conv-backward", "conv-backward-others")
    return [found for found in cases if identity(found.case) not in cliffs]


def gradients() -> Rows:
    columns = NAMED | VERSUS | {"Backends": lambda found: result(found).backend}
    return versus(gradient_cases(), columns)


def dense() -> Rows:
    cases, triton = suite("conv-dense"), "voxkern triton"
    columns = NAMED | {
        "Best": best_cell,
        "`hopper`": ms(),
        "Ratio": ratio_cell,
        "99% interval": interval_cell,
        "Of cuBLAS's rate": share_cell,
        "`triton` ratio": lambda found: f"{ratio(found, triton):.2f}",
        "Contiguous ratio": lambda found: ratio_cell(case("conv-contiguous", found.case.name)),
    }
    means = {
        "Ratio": mean_ratio(cases),
        "`triton` ratio": mean_ratio(cases, triton),
        "Contiguous ratio": mean_ratio(suite("conv-contiguous")),
    }
    return listing(cases, columns, **means)


def posing(*names: str, backward: bool) -> list[Measurement]:
    """Its run has a folder of its own, or it would be the newest of these suites."""
    run = read_run(RESULTS / "posing/h100-as-sm89.json")
    cases = (found for name in names for found in run.suites[name])
    return [found for found in cases if is_backward(found.case) == backward]


def posing_dense() -> Rows:
    passes = {"Pass": lambda found: "backward" if is_backward(found.case) else "forward"}
    cases = posing("conv-dense", backward=False) + posing("conv-backward", backward=True)
    return versus(cases, NAMED | passes | VERSUS)


def posing_cliffs() -> Rows:
    forward, backward = (posing("conv-cliffs", backward=each) for each in (False, True))
    return side_by_side({"Forward": forward, "Backward": backward}, VERSUS)


def winograd() -> Rows:
    cases, ours = suite("conv-winograd"), f"{AUTO} winograd"
    columns = NAMED | {
        "Best": best_cell,
        "Direct": ms(),
        "Winograd": ms(ours),
        "Ratio": lambda found: f"{ratio(found, ours):.2f}",
        "Over direct": lambda found: f"{ratio(found, ours) / ratio(found):.2f}",
        "Error over direct's": lambda found: f"{error_ratio(found, ours):.2f}",
    }
    return listing(cases, columns)


def error_ratio(found: Measurement, contender: str) -> float:
    own, first = result(found, contender).rms_error, result(found).rms_error
    assert own
    assert first
    return own / first


def both_passes(suite_name: str) -> Rows:
    forward = [found for found in suite(suite_name) if not is_backward(found.case)]
    backward = [found for found in suite(suite_name) if is_backward(found.case)]
    return side_by_side({"Forward": forward, "Backward": backward}, VERSUS)


def host_times() -> Rows:
    def summary(suite_name: str, contender: str) -> str:
        times = [result(found, contender).host_us or 0 for found in suite(suite_name)]
        return f"{median(times):.0f} ({min(times):.0f}–{max(times):.0f})"

    yield ["Operands", "voxkern", "PyTorch"]
    for operands, suite_name, ours in (
        ("Channels-last, `hopper`", "conv-dense", "voxkern hopper"),
        ("Channels-last, `triton`", "conv-dense", "voxkern triton"),
        ("Contiguous, with a bias", "conv-contiguous", AUTO),
        ("Both gradients, through autograd", "conv-backward", AUTO),
    ):
        yield [operands, summary(suite_name, ours), summary(suite_name, DEFAULT)]


def patches() -> Rows:
    def convolving(found: Measurement) -> str:
        peers = (peer for peer in found.rivals if peer.contender != "torch.matmul")
        return f"{min(peer.median_ms for peer in peers):.4f}"

    columns = {"Case": name, "PyTorch's best convolution": convolving}
    return listing(
        suite("conv-patches"),
        columns | {"The equal GEMM": ms("torch.matmul", 4), "voxkern": ms(digits=4)},
    )


def ggml() -> Rows:
    def megabytes(measured: Result | None) -> str:
        return f"{((measured and measured.peak_bytes) or 0) / 1e6:.0f}"

    columns: dict[str, Column] = {
        "Channels": lambda found: "{1}→{0}".format(*getattr(found.case, "weight", ())),
        "Size": lambda found: sizes(found.case.input[2:]),
        **VERSUS,
        "Best, MB": lambda found: megabytes(found.best),
        "voxkern, MB": lambda found: megabytes(result(found)),
    }
    return listing(suite("conv-ggml"), columns)


@functools.cache
def workloads() -> dict[str, Totals]:
    names = dict.fromkeys(
        name for run in runs() for name in run.suites if name.startswith("layers-")
    )
    return {name.removeprefix("layers-"): Totals(pairs_of(suite(name), AUTO)) for name in names}


def layers() -> Rows:
    headings = "Best", "voxkern", "Ratio", "Fallback, %", "Worst layer", "Its ratio"
    yield ["Workload", "Cases", *headings]
    for workload, totals in workloads().items():
        times = f"{totals.baseline_ms:.2f}", f"{totals.candidate_ms:.2f}"
        by_time = f"**{totals.weighted_ratio:.2f}**", f"{100 * totals.pytorchs_share:.0f}"
        layer = its_ratio = ""
        if worst := totals.worst:
            layer = re.sub(r" pad [\dx]+", "", worst.case.name)
            its_ratio = f"{worst.ratio.value:.3f}" + " †" * worst.candidate.is_left_to_pytorch
        yield [workload, str(len(totals.pairs)), *times, *by_time, typeset(layer), its_ratio]


def ratio_without_stem_backward(workload: str) -> str:
    """A network's stem needs no input gradient, which its backward case nonetheless times."""
    pairs = workloads()[workload].pairs
    rest = [pair for pair in pairs if not (is_backward(pair.case) and pair.case.input[1] <= 4)]
    return f"{Totals(rest).weighted_ratio:.2f}"


def pooling() -> Rows:
    halves = {"Forward": suite("pool"), "Both passes": suite("pool-backward")}
    return side_by_side(halves, VERSUS_COPY)


def permutes() -> Rows:
    cases = suite("permute")
    for order, *cells in side_by_side({"bf16": cases[::2], "fp32": cases[1::2]}, VERSUS_COPY):
        yield [order.removesuffix(" bf16"), *cells]


def memory_summary() -> Rows:
    cases = suite("pool", "reduce", "permute")
    yield ["", "Of copy, geometric mean", "At worst", "Host µs, median"]
    for label, who in (("voxkern", AUTO), ("`torch.compile`", "torch.compile"), ("Eager", DEFAULT)):
        shares = [share_of_rate(found, who) for found in cases]
        host_us = median(result(found, who).host_us or 0 for found in cases)
        yield [label, f"{geometric_mean(shares):.0%}", f"{min(shares):.0%}", f"{host_us:.0f}"]


def reductions() -> Rows:
    rows: dict[str, dict[str, str]] = {}
    for found in suite("reduce", "reduce-others"):
        op, axes = found.case.name.split(" ", 1)
        row = rows.setdefault(axes, {"Axes": axes, "Input": sizes(found.case.input)})
        row[f"`{op}`"] = f"{ratio(found):.2f} ({share_cell(found)})"
    yield list(rows["rows"])
    yield from (list(row.values()) for row in rows.values())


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


def in_mode(mode: str, show: Callable[[Result], str] = lambda r: f"{r.median_ms:.1f}") -> Column:
    """A column for a key of `MODES`. It is empty for a model that was not run that way."""
    return lambda found: show(best) if (best := fastest(found, *MODES[mode])) else ""


def speedup(ours: str, rival: str) -> Column:
    def cell(found: Measurement) -> str:
        own, theirs = fastest(found, *MODES[ours]), fastest(found, *MODES[rival])
        return f"**{theirs.median_ms / own.median_ms:.2f}**" if own and theirs else ""

    return cell


def model_size(found: Measurement) -> str:
    """A VAE's size is that of its video, whether it encodes or decodes."""
    family = FAMILIES.get(getattr(found.case, "model", ""))
    return sizes(family.video[1:] if family else found.case.input)


MODEL: dict[str, Column] = {"Model": lambda found: MODELS[found.case.name]}
VERSUS_COMPILED = {
    **{mode: in_mode(mode) for mode in ("Shipped", "`torch.compile`", "`accelerate`")},
    "Ratio": speedup("`accelerate`", "`torch.compile`"),
    **{mode: in_mode(mode) for mode in ("`torch.compile`, graphs", "Our backend, graphs")},
    "Ratio, graphs": speedup("Our backend, graphs", "`torch.compile`, graphs"),
}


def compiled_models() -> list[Measurement]:
    return [found for found in map(model, MODELS) if fastest(found, *COMPILED)]


def inference() -> Rows:
    columns = MODEL | {
        "Size": model_size,
        **{mode: in_mode(mode) for mode in ("Shipped", "Tuned", "`torch.compile`", "`accelerate`")},
        "Over shipped": speedup("`accelerate`", "Shipped"),
        "Over compiled": speedup("`accelerate`", "`torch.compile`"),
    }
    return listing([*map(model, INFERENCE)], columns)


def steps() -> Rows:
    return listing([*map(model, STEPS)], MODEL | {"Input": model_size} | VERSUS_COMPILED)


def memory_and_error() -> Rows:
    def show(measured: Result) -> str:
        return f"{(measured.peak_bytes or 0) / 1e9:.2f} ({measured.rms_error or 0:.2%})"

    return listing(compiled_models(), MODEL | {mode: in_mode(mode, show) for mode in MODES})


def headline_ops() -> Rows:
    yield ["Ops", "Cases", "Ratio, geometric mean", "Worst", "Best"]
    for label, cases in (
        ("Large dense convolutions", suite("conv-dense")),
        ("Convolutions' gradients", gradient_cases()),
        ("Stems, a head and depthwise layers, forward and backward", suite("conv-cliffs")),
        ("`max_pool3d`, without and with its backward pass", suite("pool", "pool-backward")),
        ("Reductions and `permute`", suite("reduce", "reduce-others", "permute")),
    ):
        figures = mean_ratio(cases), min(map(ratio, cases)), max(map(ratio, cases))
        yield [label, str(len(cases)), *(f"{figure:.2f}" for figure in figures)]


def rounds(cases: Iterable[Measurement]) -> str:
    counts = [len(found.rounds(result(found))) for found in cases]
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


TABLES: dict[str, Callable[[], Rows]] = {
    "headline-models": lambda: listing(compiled_models(), MODEL | VERSUS_COMPILED),
    "headline-ops": headline_ops,
    "inference": inference,
    "steps": steps,
    "memory-and-error": memory_and_error,
    "dense": dense,
    "conv-small": lambda: versus(suite("conv-small")),
    "posing-dense": posing_dense,
    "posing-cliffs": posing_cliffs,
    "winograd": winograd,
    "gradients": gradients,
    **{each: partial(both_passes, each) for each in ("conv-cliffs", "conv-varied")},
    "patches": patches,
    "ggml": ggml,
    "host-times": host_times,
    "layers": layers,
    "memory": memory_summary,
    "pool": pooling,
    "reduce": reductions,
    "permute": permutes,
    "scaling": scaling,
}
FIGURES: dict[str, Callable[..., str]] = {
    "rounds": lambda *names: rounds(suite(*names)),
    "inference-rounds": lambda: rounds(map(model, INFERENCE)),
    "step-rounds": lambda: rounds(map(model, STEPS)),
    "layer-rounds": lambda: rounds(suite(*(f"layers-{each}" for each in workloads()))),
    "cublas-rate": lambda name: f"{rates(name).matmul_flops_per_s / 1e12:.0f} TFLOP/s",
    "copy-rate": lambda name: f"{rates(name).copy_bytes_per_s / 1e12:.2f} TB/s",
    "without-stem-backward": ratio_without_stem_backward,
}
