"""The manual's tables about benchmarking itself, from the stored results."""

import re
from collections.abc import Callable
from functools import partial
from statistics import median

from tables import DEFAULT, Rows, case, model, ms, name, result, sizes, suite, workloads

from voxkern.bench.results import Measurement
from voxkern.bench.totals import pairs_of

_PEERS = {
    "Default mode": DEFAULT,
    "Benchmark mode": "pytorch benchmark",
    "Contiguous, benchmark mode": "pytorch contiguous",
}


def _layer(found: Measurement) -> str:
    return f"{name(found)} on {sizes(found.case.input)}"


def host_clock() -> Rows:
    yield ["PyTorch's convolution", "The call returns after, µs", "The GPU takes, µs"]
    for found in (case("conv-dense", "wan 96>96"), case("conv-varied", "cifar 64>64")):
        stock = result(found, DEFAULT)
        yield [_layer(found), f"{stock.host_us:.0f}", f"{stock.median_ms * 1e3:.0f}"]


def launch_bound() -> Rows:
    yield ["Convolution", "Contender", "Host, µs", "Device, µs"]
    found = case("conv-varied", "cifar 64>64")
    for each in (result(found), result(found, DEFAULT)):
        yield [_layer(found), each.contender, f"{each.host_us:.0f}", f"{each.median_ms * 1e3:.0f}"]


def first_calls() -> Rows:
    yield ["Wan 2.1 decode", "First call, s", "Warm call, s"]
    for each in model("wan2.1-decode").results:
        yield [f"`{each.contender}`", f"{each.first_call_s:.1f}", f"{each.median_ms / 1e3:.2f}"]


def baselines() -> Rows:
    yield ["PyTorch's convolution, ms", *_PEERS]
    for suite_name, case_name in (
        ("conv-small", "anisotropic 32>32"),
        ("conv-cliffs", "r3d stem 3>64"),
        ("conv-varied", "resnext 3d groups of 4 128>128"),
    ):
        found = case(suite_name, case_name)
        ran = {each.contender for each in found.results}
        yield [_layer(found), *(ms(who)(found) if who in ran else "" for who in _PEERS.values())]


def noise() -> Rows:
    """Where `auto` hands a layer to cuDNN, it and PyTorch's default mode run the same kernels."""
    layers = suite(*(f"layers-{workload}" for workload in workloads()))
    same = [f for f in layers if result(f).is_left_to_pytorch and "cuBLAS" not in result(f).reason]
    yield [f"The same kernels twice, on {len(same)} layers", "Over 1% apart", "Over 3% apart"]
    for label, count in (("One sample each", 1), ("Medians of three rounds", None)):
        times = [
            [median(result(f, who).samples_ms[:count]) for who in (None, DEFAULT)] for f in same
        ]
        yield [label, *(str(sum(max(t) > gap * min(t) for t in times)) for gap in (1.01, 1.03))]


def weights() -> Rows:
    yield ["Workload", "The best layer's ratio", "Geometric mean of our layers", "By time"]
    for workload in ("mednext-s", "wan2.2-decode"):
        totals = workloads()[workload]
        figures = (
            max(p.ratio.value for p in totals.pairs),
            totals.geometric_mean,
            totals.weighted_ratio,
        )
        yield [workload, *(f"{figure:.2f}" for figure in figures)]


def one_voxel() -> Rows:
    (found,) = suite("check")
    errors = re.findall(r"\d\.\de[-+]\d+", result(found).reason)
    rms, peak, *allowed = (f"{float(error):g}" for error in errors)
    yield [f"One voxel left at zero, of {sizes(found.case.input[1:])}", "Its error", "Allowed"]
    yield ["RMS", rms, allowed[0]]
    yield ["Largest", peak, allowed[1]]


def ways_of_timing(pitfall: str) -> Rows:
    (found,) = suite(pitfall)
    yield [name(found).partition(" pad")[0], "µs"]
    yield from ([each.contender, f"{each.median_ms * 1e3:.1f}"] for each in found.results)


def referee() -> Rows:
    yield ["A kernel against", "Its time, µs", "The right verdict", "Given", "Median time ratio"]
    for label, cases, contender, truth in (
        ("Itself", "long", "referee:twin", "no difference"),
        ("Itself", "short", "referee:twin", "no difference"),
        ("Itself, 5% slower", "long", "referee:slowed", "slower"),
    ):
        ratios = [pair.ratio for pair in pairs_of(suite(cases), contender)]
        times = [result(found).median_ms * 1e3 for found in suite(cases)]
        given = f"{sum(ratio.verdict == truth for ratio in ratios)} of {len(suite(cases))}"
        middle = f"{median(1 / ratio.value for ratio in ratios):.3f}"
        yield [label, f"{min(times):.0f}–{max(times):.0f}", f"`{truth}`", given, middle]  # noqa: RUF001


PITFALL_TABLES: dict[str, Callable[[], Rows]] = {
    "host-clock": host_clock,
    "launch-bound": launch_bound,
    "first-calls": first_calls,
    "baselines": baselines,
    "noise": noise,
    "weights": weights,
    "one-voxel": one_voxel,
    "referee": referee,
    **{
        f"pitfall-{each}": partial(ways_of_timing, each)
        for each in ("mode", "precision", "cache", "power")
    },
}
