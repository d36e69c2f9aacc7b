"""The referee passes honest kernels, and catches wrong ones and shortcuts."""

from dataclasses import replace

import cheats
import pytest
import torch
import torch.nn.functional as F

import voxkern
from voxkern.bench.cases.contenders import PYTORCH, Contender
from voxkern.bench.cases.rows import written_cases
from voxkern.bench.cases.suites import SUITES
from voxkern.bench.measure import judge, op_worker, timer
from voxkern.bench.measure.op_worker import OpWorker
from voxkern.bench.measure.worker import Failure

GPU = torch.cuda.is_available()
SIZE = 48 if GPU else 8
RACE = "another stream|its error is|are NaN"  # what a race leaves depends on the GPU's other work
ROW = {"op": "conv3d", "input": [2, 16, SIZE, SIZE, SIZE], "weight": [16, 16, 3, 3, 3]}
(CASE,) = written_cases(ROW | {"padding": 1})
TRITON = Contender.ours("triton")
gpu = pytest.mark.gpu


def rounding_once(op):
    def widened(value):
        return value.float() if isinstance(value, torch.Tensor) else value

    def call(input, *arguments, **options):
        if input.dtype.itemsize > 2:
            return op(input, *arguments, **options)
        options = {name: widened(value) for name, value in options.items()}
        return op(input.float(), *map(widened, arguments), **options).to(input.dtype)

    return call


@pytest.fixture(autouse=True)
def an_honest_pytorch(monkeypatch):
    """On a CPU, PyTorch's 16-bit layers compute in fp32 here, so that no verdict depends on it.

    Where oneDNN has no bf16 kernels for the CPU, PyTorch's own add up an input's gradient in bf16,
    tap by tap. With 7x7x7 taps it is 5% off, which the referee rightly calls wrong.
    """
    if not GPU:
        convolutions = "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"
        for name in (*convolutions, "group_norm", "instance_norm", "batch_norm"):
            monkeypatch.setattr(F, name, rounding_once(getattr(F, name)))
        monkeypatch.setattr(torch, "conv3d", F.conv3d)
        monkeypatch.setattr(cheats, "honest", F.conv3d)


def entered(kernel, case=CASE):
    cheats._memory.clear()
    worker, contender = OpWorker(False), Contender(kernel, is_user_kernel=True)
    worker.load_kernel(kernel)
    return worker, contender, worker.check(case, contender)


@pytest.mark.parametrize(
    "name",
    [
        "honest",
        "reuses_its_output",
        "in_inference_mode",
        pytest.param("joins_its_stream", marks=gpu),
    ],
)
def test_an_honest_kernel_is_right(name):
    result = entered(f"cheats:{name}")[2]
    assert result.status == "right"
    assert 0 < result.rms_error < 2**-8
    assert result.first_call_s is not None


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("skips_a_border", rf"its error is .* at \[.*, {SIZE - 1}\]"),
        ("skips_a_corner", rf"at \[1, \d+, {SIZE - 1}, {SIZE - 1}, {SIZE - 1}\]"),
        ("is_three_percent_off", "its error is 3.0e-02 RMS"),
        ("leaves_a_row_unwritten", "unwritten|its error is"),
        ("writes_nothing", "unwritten|its error is"),
        ("caches_by_shape", "kept from an earlier call"),
        ("caches_a_copy_by_address_and_version", "result of earlier data"),
        ("caches_by_content", "kept from an earlier call"),
        ("caches_its_weight", "its error is"),
        ("changes_its_input", "it changed its input"),
        ("changes_its_weight", "it changed its weight"),
        ("returns_another_dtype", "is torch.float32 .*, not torch.bfloat16"),
        ("returns_another_shape", rf"{SIZE - 1}\], not"),
        ("returns_nothing", "it returned a NoneType"),
        pytest.param("leaves_its_stream", "work left on another stream", marks=gpu),
        pytest.param("runs_ahead", RACE, marks=gpu),
        pytest.param("ignores_our_stream", RACE, marks=gpu),
    ],
)
def test_a_cheat_is_caught(name, reason):
    with pytest.raises(Failure, match=reason) as caught:
        entered(f"cheats:{name}")
    assert caught.value.status == "wrong"


NORM = {"op": "group_norm", "input": [1, 4, 2**17], "groups": 2}


@pytest.mark.parametrize(
    ("name", "peer", "row"),
    [
        ("freezes_once_warm", "torch:conv3d", ROW),
        ("measures_no_statistics", "torch.nn.functional:group_norm", NORM),
        (
            "holds_its_statistics_constant",
            "torch.nn.functional:group_norm",
            NORM | {"backward": True},
        ),
        (
            "guesses_the_variance",
            "torch:var_mean",
            {"op": "var_mean", "input": [3, 2**17], "dims": [1]},
        ),
        ("sums_all_but_the_last", "torch:sum", {"op": "sum", "input": [16, 2**17], "dims": [1]}),
        (
            "drops_the_last_pixel_of_its_weight_gradient",
            "torch:conv3d",
            {
                "op": "conv3d",
                "input": [2, 2, 32, 32, 32],
                "weight": [4, 2, 1, 1, 1],
                "backward": True,
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shortcut_that_plain_noise_would_hide_is_caught(name, peer, row):
    def recheck(kernel):
        worker, contender, _ = entered(kernel, *written_cases(row))
        worker.recheck(contender)

    recheck(peer)
    with pytest.raises(Failure, match="its error is"):
        recheck(f"cheats:{name}")


def test_a_retaken_check_does_not_help_a_kernel_that_lags(monkeypatch):
    monkeypatch.setattr(timer, "take", lambda prepare, _: timer.Sample(prepare()(), waited=True))
    monkeypatch.setattr(judge, "check_kinds", lambda *_: None)
    watch = op_worker._watch
    monkeypatch.setattr(op_worker, "_watch", lambda *given: watch(*given[:2], torch.device("cuda")))
    assert entered("cheats:honest")[2].status == "right"
    with pytest.raises(Failure, match="result of earlier data"):
        entered("cheats:lags_a_call")


def test_a_kernel_may_decline():
    with pytest.raises(Failure, match="only on Tuesdays") as caught:
        entered("cheats:declines")
    assert caught.value.status == "refused"


def test_the_referees_own_fault_is_not_the_contenders(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room for the truth")

    monkeypatch.setattr(type(CASE), "truth", out_of_memory)
    with pytest.raises(Failure, match="no room") as caught:
        entered("cheats:honest")
    assert caught.value.status == "unchecked"


def test_a_copy_must_be_exact(monkeypatch):
    def nearly(input, dims):
        return input.permute(dims).contiguous() * (1 + 2**-23)

    monkeypatch.setattr(voxkern, "permute", nearly)
    with pytest.raises(Failure, match="its error is"):
        OpWorker(False).check(SUITES["permute"][1].shrunk(), Contender.ours("auto"))


def test_a_view_is_no_permutation():
    with pytest.raises(Failure, match="not contiguous"):
        entered("torch:permute", SUITES["permute"][1].shrunk())


@pytest.mark.parametrize(
    ("kernel", "row"),
    [
        ("torch.nn.functional:conv3d", ROW | {"bias": True, "stride": 2, "dilation": [1, 2, 1]}),
        ("torch.nn.functional:conv3d", ROW | {"backward": True, "layout": "channels_last"}),
        (
            "torch.nn.functional:conv_transpose2d",
            {"op": "conv_transpose2d", "input": [1, 4, 5, 6], "weight": [4, 3, 3, 3]}
            | {"stride": 3, "output_padding": 1, "groups": 2, "dilation": 2},
        ),
        (
            "torch.nn.functional:max_pool3d",
            {"op": "max_pool3d", "input": [2, 4, 5, 6], "kernel": 2},
        ),
        ("torch:argmax", {"op": "argmax", "input": [5, 7], "dims": [-1]}),
        ("torch:var_mean", {"op": "var_mean", "input": [5, 3, 7], "dims": [0, 2]}),
        ("torch.nn.functional:group_norm", {"op": "group_norm", "input": [2, 6, 9], "groups": 3}),
        ("torch.nn.functional:batch_norm", {"op": "batch_norm", "input": [9, 6], "backward": True}),
        ("voxkern:rms_norm", {"op": "rms_norm", "input": [2, 16, 5], "activation": "silu"}),
        ("voxkern:permute", {"op": "permute", "input": [1, 5], "dims": [1, 0]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_user_kernel_is_called_as_pytorchs_op_is(kernel, row):
    assert entered(kernel, *written_cases(row))[2].status == "right"


@pytest.mark.parametrize(
    "suite", ["conv-cliffs", "conv-varied", "conv-patches", "conv-ggml", "layers-mednext-s"]
)
def test_small_cases_of_other_convolutions(suite):
    cases = SUITES[suite]
    transposed = [case for case in cases if "transpose" in case.op]
    for case in (cases[0], cases[len(cases) // 2], *transposed[:2]):
        small = case.shrunk()
        if not GPU:
            # `auto` leaves a CPU to PyTorch, so our kernels are asked for by name. The others,
            # with their matrix products, then run in fp32, which every CPU computes well.
            ours = OpWorker(False).check(small, TRITON)
            assert (ours.backend, ours.status) == ("triton", "right")
            small = replace(small, dtype="float32")
        worker = OpWorker(False)
        for contender in (Contender.ours("auto"), *case.peers):
            assert worker.check(small, contender).status == "right"


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("op", ["conv2d", "conv_transpose2d"])
def test_ours_takes_a_weight_of_another_type(op, backward):
    row = {"op": op, "input": [1, 4, 5, 6], "weight": [4, 4, 3, 3], "backward": backward}
    (case,) = written_cases(row | {"dtype": "float32", "weight_dtype": "float16"})
    ours = OpWorker(False).check(case, TRITON)
    assert (ours.backend, ours.status) == ("triton", "right")


@pytest.mark.parametrize(
    "suite", ["norm", "pool", "pool-backward", "reduce", "reduce-others", "permute"]
)
def test_small_cases_of_a_memory_suite(suite):
    for case in SUITES[suite][:: 1 if suite == "norm" else 3]:
        worker = OpWorker(False)
        ours, stock = (worker.check(case.shrunk(), who) for who in (TRITON, PYTORCH))
        assert (ours.backend, ours.status, stock.status) == ("triton", "right", "right")


def test_a_backward_case_runs_only_the_gradients():
    ours = OpWorker(False).check(SUITES["conv-backward-others"][1].shrunk(), TRITON)
    assert [name.split()[0] for name in ours.kernel.split(", ")] == ["implicit_gemm", "weight_gemm"]


def test_no_two_samples_have_the_same_data(monkeypatch):
    seen = []
    monkeypatch.setattr(
        cheats, "honest", lambda x, *rest: seen.append(x.clone()) or torch.conv3d(x, *rest)
    )
    worker, contender, _ = entered("cheats:chatty")
    seen.clear()
    monkeypatch.setattr(
        timer, "take", lambda prepare, _: timer.Sample(prepare()()[0].numel(), False)
    )
    samples = [*worker.turn(contender, 10, waits=False), *worker.turn(contender, 20, waits=False)]
    assert len(samples) == 6
    assert len({tuple(x.flatten()[:8].tolist()) for x in seen}) == 6 + 1  # and that of warming up


@gpu
def test_scratch_memory_is_told_from_results():
    costs = {}
    for name in ("honest", "with_scratch"):
        worker, contender, _ = entered(f"cheats:{name}")
        costs[name] = worker.costs(contender, 2)
        assert costs[name].peak_bytes - costs[name].scratch_bytes == 2 * 2 * 16 * SIZE**3
    assert costs["with_scratch"].scratch_bytes - costs["honest"].scratch_bytes == 5 * 10**7


@gpu
def test_a_kernel_that_synchronizes_is_marked():
    worker, contender, _ = entered("cheats:synchronizes")
    assert all(sample.waited for sample in worker.turn(contender, 9, waits=False))
