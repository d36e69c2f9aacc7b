"""Attention in a model that runs on one GPU. test_sharing.py has it on several."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from recorded import CHANNELS, as_stock, explained, pair, with_endless_compiles
from support import BF16, DEVICE, F16, F32, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from voxkern.bench import accuracy
from voxkern.capture import stretch
from voxkern.capture.calls.attention import describe_settings
from voxkern.fusion import attention

SHAPE = 2, CHANNELS, 3, 4
MATH, FLASH = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION
EFFICIENT, CUDNN = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
attend = F.scaled_dot_product_attention


def tokens_of(x, heads=1):
    return x.flatten(2).unflatten(1, (heads, -1)).transpose(2, 3).contiguous()


def block(model, x, attend=attend, heads=1, features=CHANNELS):
    """As in an autoencoder: one layer makes the queries, keys and values."""
    tokens = tokens_of(model.widening(x), heads)[..., : 3 * features // heads]
    return attend(*tokens.chunk(3, -1))


def recorded(calls):
    (op,) = (call.op for call in calls if "attention" in call.op)
    return op == "attention"  # a call that runs at its line keeps the function's name


def test_recording_goes_past_it_while_kernels_compile(monkeypatch):
    events = with_endless_compiles(monkeypatch)

    def code(model, x):
        x = F.avg_pool2d(x, 1)
        events.clear()
        for _ in range(6):
            x = x + model.second(block(model, x).transpose(2, 3).reshape(x.shape))
        return x

    stock, fast = pair(code, rank=2)
    expected = stock(input := randn(*SHAPE))
    torch.testing.assert_close(explained(fast, input)[0], expected, rtol=1e-4, atol=1e-4)
    assert events == sorted(events)
    assert events.count("compile") > 1


@pytest.mark.parametrize(
    ("how", "heads", "expected"),
    [
        (attend, 1, True),
        (partial(attend, scale=0.7), 1, True),
        (lambda q, k, v: attend(value=v, key=k, query=q), 1, True),
        (lambda q, k, v: attend(q[:, :, :1], k, v), 1, True),
        (lambda q, k, v: attend(q, k, torch.arange(384.0, device=DEVICE).view(k.shape)), 1, True),
        (lambda q, k, v: attend(q, k, v[..., :8]), 1, DEVICE == "cuda"),  # a CPU has only math
        (lambda q, k, v: attend(q[:1].expand(2, -1, -1, -1), k, v), 1, False),
        (attend, 2, False),
        (partial(attend, is_causal=True), 1, False),
        (lambda q, k, v: attend(q, k, v, torch.eye(12, device=DEVICE)), 1, False),
        (lambda q, k, v: attend(q, k[:1], v[:1]), 1, False),
        (lambda q, k, v: attend(q[:, 0], k[:, 0], v[:, 0]), 1, False),
        (lambda q, k, v: attend(q, k, v, scale=torch.tensor(0.7)), 1, False),
    ],
)
def test_only_one_plain_head_is_recorded(how, heads, expected):
    calls = as_stock(partial(block, attend=how, heads=heads), randn(*SHAPE), rank=2)
    assert recorded(calls) == expected


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("features", [12, 16])  # the GPU's flash kernel pads the first
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_stocks_type_and_strides(autocast, features, dtype):
    stock, fast = pair(partial(block, features=features), 2, F32 if autocast else dtype)
    input = randn(*SHAPE).to(stock.gain.dtype)
    with torch.autocast(DEVICE, dtype, enabled=autocast and dtype != F32):
        expected, (result, calls) = stock(input), explained(fast, input)
    assert recorded(calls) == (features == 16)
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    assert accuracy.measure(result, expected).rms < max(4 * torch.finfo(dtype).eps, 1e-5)


def test_a_slice_reaches_pytorchs_kernel_aligned(monkeypatch):
    offsets, run = [], attention.attend

    def watched(*call):
        offsets.extend(operand.data_ptr() % 16 for operand in call[-3:])
        return run(*call)

    def code(model, x):
        token = model.widening(x)[:, 3:19].reshape(1, 1, 1, 16).clone()
        return attend(token, token, token)

    monkeypatch.setattr(attention, "attend", watched)
    stretch.plan.cache_clear()
    as_stock(code, randn(1, CHANNELS, 1, 1), rank=2)
    stretch.plan.cache_clear()
    assert offsets == [0] * 3


def on(kernels, **how):
    def attend_on(*operands):
        with sdpa_kernel(kernels, **how):
            return attend(*operands)

    return partial(block, attend=attend_on)


def kernels_of(call):
    call()  # a translation runs the op on a sample
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, {each.name for each in profile.events() if "::_scaled_dot" in each.name}


@pytest.mark.parametrize("by_priority", [False, True])
@pytest.mark.parametrize(
    "kernel",
    [MATH, FLASH, *(pytest.param(each, marks=pytest.mark.cuda) for each in (EFFICIENT, CUDNN))],
)
def test_it_runs_on_the_kernel_that_its_line_chose(kernel, by_priority):
    others = [each for each in (MATH, FLASH, EFFICIENT, CUDNN) if each != kernel and by_priority]
    stock, fast = pair(on([kernel, *others], set_priority=by_priority), 2, BF16)
    input = randn(2, CHANNELS, 9, 11).to(BF16)
    expected, theirs = kernels_of(lambda: stock(input))
    (result, calls), ours = kernels_of(lambda: explained(fast, input))
    assert (ours, len(ours), result.stride()) == (theirs, 1, expected.stride())
    assert recorded(calls) == (ours != {"aten::_scaled_dot_product_attention_math"})
    assert accuracy.measure(result, expected).rms < 0.02


@pytest.mark.parametrize(
    ("device", "others", "matters"),
    [
        ("cuda", [FLASH, EFFICIENT, MATH], False),
        ("cuda", [FLASH, MATH, EFFICIENT], True),
        ("cuda", [MATH], True),
        ("cpu", [MATH], False),
    ],
)
def test_ranks_compare_cudnns_priority_only_where_it_matters(device, others, matters, monkeypatch):
    monkeypatch.setattr("voxkern.capture.calls.attention._settle_priorities", lambda _: None)
    descriptions = set()
    for order in [CUDNN, *others], [*others, CUDNN]:
        with sdpa_kernel(order, set_priority=True):
            descriptions.add(describe_settings(torch.device(device)))
    assert len(descriptions) == 1 + matters


def test_a_launch_neither_reads_nor_sets_the_choice_of_kernels(monkeypatch):
    def code(model, x):
        pending = block(model, x)
        with sdpa_kernel([]), monkeypatch.context() as patch:
            patch.setattr(torch._C, "_set_sdp_use_math", None)  # `sdpa_kernel` would call it
            pending.data_ptr()
        return pending

    assert recorded(as_stock(code, randn(*SHAPE), rank=2))


def test_the_math_kernel_has_the_precision_of_its_line():
    def overflowing_in_fp16(*operands):
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
        with sdpa_kernel(MATH):
            result = attend(*(300 * each for each in operands))
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        return result

    _, fast = pair(partial(block, attend=overflowing_in_fp16), 2, F16)
    try:
        result, calls = explained(fast, randn(*SHAPE).half())
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    assert result.isfinite().all()
    assert not recorded(calls)


@pytest.mark.cuda
def test_strict_determinism_does_not_inherit_cudnns_kernel():
    stock, fast = pair(on([CUDNN, FLASH], set_priority=True), 2, BF16)
    input = randn(2, CHANNELS, 9, 11).to(BF16)
    try:
        for warn_only, kernel in (True, "cudnn"), (False, "flash"):
            torch.use_deterministic_algorithms(True, warn_only=warn_only)
            _, ours = kernels_of(partial(explained, fast, input))
            assert ours == kernels_of(partial(stock, input))[1]
            assert ours == {f"aten::_scaled_dot_product_{kernel}_attention"}
    finally:
        torch.use_deterministic_algorithms(False)
