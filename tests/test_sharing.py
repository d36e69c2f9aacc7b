"""`accelerate(model, group=...)`: ranks share one call, and each gets the whole result."""

import copy
import gc
import math
import os
import pickle
import random
import threading
import zlib
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial, reduce
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import vaes
from guarded import always
from programs import aliasing, results_of
from ranks import Ranks
from recorded import with_endless_compiles
from support import BF16, CUDA, DEVICE, F16, F32, H100, integers, randn
from test_attention import kernels_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

import voxkern
from voxkern.bench import accuracy
from voxkern.capture import outermost, record, stretch
from voxkern.fusion import attention
from voxkern.fusion.graph import Attention, Node
from voxkern.fusion.placement import Placement
from voxkern.fusion.program import Program
from voxkern.fusion.split.convolutions import _BandConvolution
from voxkern.runtime import torch_internals as internals
from voxkern.runtime import trace
from voxkern.runtime.link import Link
from voxkern.runtime.specs import spec_for
from voxkern.runtime.tensor_meta import TensorMeta

BACKEND = "triton"


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """A failure may leave messages under way, so the next test then gets new processes."""
    running = []

    def ranks():
        if not running:
            running.append(Ranks(3, tmp_path_factory.mktemp("ranks")))
        return running[0]

    yield ranks, running
    for each in running:
        each.close()


@pytest.fixture
def ranks(pool, request):
    failures = request.session.testsfailed
    yield pool[0]()
    if request.session.testsfailed > failures:
        pool[1].pop().close()


@pytest.fixture
def guard_bands():
    """The ranks are other processes."""


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def shared(group, function, *inputs, backend=BACKEND):
    """The result of a shared call, and its kernels."""
    with torch.no_grad(), voxkern.backend(backend), trace.record() as calls:
        return voxkern.accelerate(Formula(function), group=group)(*inputs), calls


def checksum(tensor):
    return zlib.crc32(tensor.float().cpu().numpy().tobytes())


def rows_of_convolutions(calls):
    inputs = (call.operands.split()[0] for call in calls if call.op.startswith("conv"))
    return [int(sizes.split("x")[-2]) for sizes in inputs]


def bytes_sent(calls):
    return [int(call.operands.split()[2]) for call in calls if call.op == "send"]


def overlapping(wanted):
    """Whether the rows to send are computed first."""
    stretch.plan.cache_clear()
    return mock.patch.object(_BandConvolution, "_is_worth_overlapping", return_value=wanted)


def run_vae(group, family, op, backend, dtype):
    model, input = vaes.tiny(family, op)
    scale = {"encode": 4 if family != "hunyuan" else 7, "decode": 7}[op]
    rows = input.shape[-2] * scale if op == "encode" else scale
    input = randn(*input.shape[:2], *[min(n, 5) for n in input.shape[2:-2]], rows, input.shape[-1])
    with torch.no_grad():
        truth = vaes.run(model, op, input)
        model, input = nn.Module.to(model, dtype), input.to(dtype)
        with voxkern.backend(backend):
            with trace.record() as whole:
                alone = (
                    vaes.run(voxkern.accelerate(model), op, input) if DEVICE == "cuda" else truth
                )
            with trace.record() as calls:
                found = vaes.run(voxkern.accelerate(model, group=group), op, input)
    assert found.stride() == truth.stride()
    errors = [accuracy.measure(each, truth).rms for each in (found, alone)]
    assert errors[0] < max(1.3 * errors[1], 2e-5), errors
    assert {call.backend for call in calls if call.op.startswith("conv")} != {"torch"}, whole
    assert max(rows_of_convolutions(calls)) < 0.8 * max(rows, found.shape[-2])
    return checksum(found)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("op", ["encode", "decode"])
@pytest.mark.parametrize("family", ["wan2.1", "hunyuan", "ltx2", "sd"])
def test_an_autoencoder_matches_one_rank(ranks, family, op, count):
    assert len(set(ranks.run(count, run_vae, family, op, BACKEND, torch.float32))) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("op", ["encode", "decode"])
@pytest.mark.parametrize("family", vaes.VARIANTS)
def test_an_autoencoder_on_the_gpus_own_kernels(ranks, family, op):
    assert len(set(ranks.run(3, run_vae, family, op, CUDA, BF16))) == 1


def random_layer(draw, x):
    """A convolution of any geometry along the rows, with what may be fused into it."""
    taps, dilation = draw.choice([1, 2, 3, 3, 3, 4, 5]), draw.choice([1, 1, 1, 2, 3])
    stride, reach = draw.choice([1, 1, 1, 2, 3]), dilation * (taps - 1) + 1
    weight = integers(2, 2, taps, draw.choice([1, 3])).clamp(-1, 1)
    if draw.random() < 0.2:
        padding = draw.randint(0, min(reach, ((x.shape[2] - 1) * stride + reach - 1) // 2))
        settings = (stride, 1), (padding, 0), (draw.randrange(stride), 0), 1, (dilation, 1)
        return F.conv_transpose2d(x, weight, None, *settings)
    skip = x
    if draw.random() < 0.25:
        x = F.interpolate(x, scale_factor=2.0)
    mode = draw.choice(["constant", "constant", "replicate", "reflect", "circular"])
    most = 6 if mode in ("constant", "replicate") else x.shape[2] - 1
    sides = [min(draw.choice([reach // 2, reach // 2, draw.randint(0, 6)]), most) for _ in "ab"]
    x = F.pad(x, [weight.shape[3] // 2] * 2 + sides, mode)
    if x.shape[2] < reach:
        return x
    y = F.conv2d(x, weight, None, (stride, 1), 0, (dilation, 1))
    return y + skip if y.shape == skip.shape else y


def random_move(draw, x):
    rows = x.shape[2]
    first = draw.randrange(rows)
    return draw.choice(
        [
            *[lambda: x] * 6,
            lambda: x[:, :, first // 3 :],
            lambda: x[:, :, : first + 1],
            lambda: x[:, :, first % 2 :: 2],
            lambda: x.flatten(2).relu().view(x.shape),
            lambda: F.pixel_shuffle(x.repeat(1, 4, 1, 1), 2)[..., :4],
            lambda: (
                x[:, :1, : rows // 2 * 2].unflatten(2, (-1, 2)).movedim(3, 1)[:, :, 0]
                if rows > 1
                else x
            ),
            lambda: x[:, :, 1:] + x[:, :, :-1] if rows > 1 else x,
            lambda: x.transpose(2, 3).clone().transpose(2, 3),
            lambda: torch.cat([x, x], draw.choice([0, 2]))[:2],
        ]
    )()


def run_random_layers(group, seed):
    def layers(x):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        for _ in range(3):
            x = random_move(draw, random_layer(draw, x)).clamp(-9, 9)
        return x

    input = integers(1, 2, random.Random(-seed).randint(2, 24), 3)
    with overlapping(seed % 4 < 2):
        found, calls = shared(group, layers, input)
    assert torch.equal(found.cpu(), layers(input).round().cpu())
    return len(bytes_sent(calls))


@pytest.mark.seeds(100, cpu=60)
def test_random_filters_strides_paddings_and_views_are_exact(ranks, seed):
    ranks.run(2 + seed % 2, run_random_layers, seed)


def run_random_program(group, seed):
    with mock.patch("programs.random_input", tall_input):
        with voxkern.backend("torch"):
            expected = results_of(seed, lambda model: model)
        with voxkern.backend(BACKEND):
            found = results_of(seed, lambda model: voxkern.accelerate(model, group=group))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert aliasing(found) == aliasing(expected)
    return [checksum(each) for each in found]


def tall_input(draw, seed):
    torch.manual_seed(seed)
    return randn(1, 8, *[draw.randint(1, 2)] * draw.randint(0, 1), draw.randint(6, 11), 4)


@pytest.mark.seeds(50, cpu=40)
def test_a_random_program_gives_stocks_values_and_aliases(ranks, seed):
    first, *others = ranks.run(2 + seed % 2, run_random_program, seed)
    assert all(each == first for each in others)


def run_causal_blocks(group, overlaps, kernel):
    """Two chunks of a Wan-like block, in bf16."""
    weights = [randn(16, 16, 3, 3, 3) / 20 for _ in range(2)]

    def blocks(*chunks):
        caches, results = [None, None], []
        for x in chunks:
            y = x = F.conv3d(x, weights[0][:, :, :1].to(x), padding=(0, 1, 1))
            for index, weight in enumerate(weights):
                y = F.silu(F.normalize(y, dim=1) * 4)
                cache, caches[index] = caches[index], y[:, :, -2:].clone()
                y = F.pad(y, (0, 0, 0, 0, 2, 0)) if cache is None else torch.cat([cache, y], 2)
                y = F.conv3d(y, weight.to(x), padding=(0, 1, 1))
            results.append(y + x)
        return torch.cat(results, 2)

    chunks = [randn(1, 16, 4, 12, 4) for _ in range(2)]
    with overlapping(overlaps), always(kernel):
        found, calls = shared(group, blocks, *(chunk.to(BF16) for chunk in chunks))
    assert accuracy.measure(found, blocks(*chunks)).rms < 0.015
    convolutions = [call for call in calls if call.op == "conv3d"]
    assert kernel == "implicit_gemm" or any("normalize" in call.fused for call in convolutions)
    return [call.op for call in calls if call.op in ("conv3d", "send")], bytes_sent(calls)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("kernel", ["implicit_gemm", "winograd_gemm"])
def test_only_halo_rows_travel_and_caches_stay_split(ranks, kernel, overlaps):
    """A row is 4 frames of 4 pixels, of 16 channels and perhaps their sum of squares."""
    (order, sizes), _ = ranks.run(2, run_causal_blocks, overlaps, kernel)
    layer = ["conv3d", "send", "conv3d"] if overlaps else ["conv3d", "send"]
    assert order == (["conv3d", *layer * 2] * 2) + ["send"]
    assert {size // 16 for size in sizes[:-1]} <= {32, 36}


def run_one_exchange(group):
    weight = integers(2, 2, 1, 3, 3).clamp(-1, 1)

    def layers(x):
        """The first reads the whole input, so only the second needs its neighbours."""
        return F.conv3d(F.conv3d(x, weight, padding=(0, 1, 1)), weight, padding=(0, 1, 1))

    counted = mock.patch.object(
        Placement, "overwrite", autospec=True, side_effect=Placement.overwrite
    )
    with overlapping(False), counted as overwrite:
        found, calls = shared(group, layers, input := integers(1, 2, 3, 12, 5))
    assert torch.equal(found, layers(input).round())
    before_the_send = calls[: [call.op for call in calls].index("send")]
    return [call.operands for call in before_the_send if call.op == "copy"], overwrite.call_count


def test_one_launch_packs_both_edges_and_one_puts_both_in_place(ranks):
    assert ranks.run(3, run_one_exchange)[1] == (["2x1x2x3x1x5 float32"], 1)


def run_norm(group, offset):
    weight = torch.eye(4, device=DEVICE)[..., None, None]

    def normalized(x):
        return F.group_norm(F.conv2d(x, weight.to(x)), 2)

    input = randn(2, 4, 11, 5) + offset * (1 + torch.arange(11, device=DEVICE)[:, None] / 1e4)
    found, calls = shared(group, normalized, input)
    assert accuracy.measure(found, normalized(input.double())).rms < 1e-6
    return bytes_sent(calls)[0], checksum(found)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_norms_exchange_only_statistics_and_keep_their_precision(ranks, offset):
    assert {size for size, _ in set(ranks.run(3, run_norm, offset))} == {2 * 3 * 2 * 4 * 4}


def run_twins(group):
    """On some ranks, the band of a crop or of a padding is that of its source."""
    weight = integers(2, 2, 3, 3)

    def twins(x):
        y = F.conv2d(x, weight, padding=1)
        pads = (F.pad(y, (0, 0, 0, 1), mode) for mode in ("constant", "replicate"))
        return y, y[:, :, 1:].clone(), *pads

    found, _ = shared(group, twins, input := integers(1, 2, 12, 4))
    torch.testing.assert_close(found, twins(input))


def test_a_value_and_its_crop_or_padding_are_each_gathered(ranks):
    ranks.run(3, run_twins)


def run_mean_of_rows(group):
    weight = randn(16, 2, 1, 1)

    def pooled(x):
        return F.conv2d(x, weight).permute(0, 2, 3, 1).mean((1, 2))

    return checksum(shared(group, pooled, randn(1, 2, 24, 8))[0])


def test_all_ranks_sum_what_they_gather_in_one_order(ranks):
    assert len(set(ranks.run(2, run_mean_of_rows))) == 1


def run_transformed(group):
    layer = voxkern.accelerate(nn.Conv2d(2, 2, 3).to(DEVICE).requires_grad_(False), group=group)
    input = randn(1, 2, 9, 4)
    torch.func.jvp(layer, (input,), (input,))
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer(input)


def test_a_call_under_a_transform_or_a_dispatch_mode_runs_whole(ranks):
    ranks.run(2, run_transformed)


def run_attention(group, mask):
    weight = randn(24, 8, 1, 1) / 3

    def attend(x):
        tokens = F.conv2d(x, weight).flatten(2).transpose(1, 2)[:, None].contiguous()
        return F.scaled_dot_product_attention(*tokens.chunk(3, -1), is_causal=mask, scale=0.3)

    found, calls = shared(group, attend, input := randn(1, 8, 12, 2))
    torch.testing.assert_close(found, attend(input), rtol=1e-4, atol=1e-4)
    return [call.operands for call in calls if "attention" in call.op]


def test_each_rank_attends_for_its_own_queries_unless_there_is_a_mask(ranks):
    assert ranks.run(2, run_attention, False)[0] == ["1x1x14x8 * 1x1x24x8 float32"]
    assert ranks.run(2, run_attention, True)[0] == ["1x1x24x8 * 1x1x24x8 float32"]


EFFICIENT = SDPBackend.EFFICIENT_ATTENTION
RECORDED, AT_ITS_LINE = "attention", "scaled_dot_product_attention"  # as `explain` names the op


def attention_node(queries, keys, features=384, kernel=EFFICIENT, is_a_band=True):
    inputs = [Node("input", (), (1, 1, rows, features), BF16) for rows in (queries, keys, keys)]
    settings = Attention(None, kernel, is_a_band)
    return Node("attention", inputs, inputs[0].shape, BF16, settings)


@pytest.mark.parametrize(
    ("node", "gpu", "parts"),
    [
        (attention_node(2240, 14400), H100, 5),
        (attention_node(14400, 14400), H100, 1),
        (attention_node(40, 2048), H100, 8),
        (attention_node(40, 2053), H100, 1),
        (attention_node(40, 2048, features=256), H100, 1),
        (attention_node(40, 2048, kernel=SDPBackend.CUDNN_ATTENTION), H100, 1),
        (attention_node(40, 2048, is_a_band=False), H100, 1),
        (attention_node(40, 2048), spec_for("hip", "gfx942", 304), 1),
    ],
)
def test_keys_are_dealt_into_parts_only_where_few_wide_queries_leave_the_gpu_idle(node, gpu, parts):
    assert attention.key_parts(node, gpu) == parts


def efficient_attention_on_a_cpu(query, key, value, attn_bias, compute_log_sumexp, scale):
    """As the GPU's kernel: it scales for exp2, pads its log sums, and gives 0 for a log of 0."""
    scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    unseen = (scores * math.log2(math.e)).isneginf().all(-1)
    log_sums = scores.logsumexp(-1).masked_fill(unseen, 0)
    results = scores.softmax(-1).masked_fill(unseen[..., None], 0) @ value.float()
    return results.to(query.dtype), F.pad(log_sums, (0, -log_sums.shape[-1] % 32), value=math.inf)


@pytest.fixture
def in_parts(monkeypatch):
    """A function that attends with the keys in three parts, in one, and in fp64."""
    if DEVICE == "cpu":
        monkeypatch.setattr(internals, "efficient_attention", efficient_attention_on_a_cpu)

    def run(query, key, value, scale):
        operands = query, key, value
        with sdpa_kernel(SDPBackend.MATH if DEVICE == "cpu" else EFFICIENT):
            one = F.scaled_dot_product_attention(*operands, scale=scale)
        truth = F.scaled_dot_product_attention(*map(torch.Tensor.double, operands), scale=scale)
        layout = TensorMeta.dense(truth.shape, query.dtype, channels_last=False)
        return attention.attend(Attention(scale, EFFICIENT), 3, layout, *operands)[0], one, truth

    return run


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(
    ("scale", "features", "width"),
    [(None, 264, 264), (2.0, 264, 264), (None, 264, 520), (2.0, 520, 264)],
)
def test_attention_in_parts_is_as_accurate_as_in_one(dtype, scale, features, width, in_parts):
    shapes = (37, features), (600, features), (600, width)
    query, key, value = (randn(2, 3, *shape).to(dtype) for shape in shapes)
    query[..., -1] = 1
    unseen = -1e4 if dtype == F32 else -math.inf  # the GPU's fp32 kernel makes NaN of an infinity
    key[0, 0, :200, -1] = key[1, 1, 1::3, -1] = unseen  # a region, and a whole part
    three, one, truth = in_parts(query, key, value, scale)
    assert accuracy.measure(three, truth).rms < 1.5 * accuracy.measure(one, truth).rms + 1e-6


@pytest.mark.parametrize(
    ("scores", "values", "expected"),
    [
        ([0, 0, -math.inf, -math.inf, -math.inf, -math.inf], [1, 3, 9, 9, 9, 9], 2),
        ([0, -math.inf, -math.inf, -math.inf, 0, -math.inf], [1, 9, 9, 9, 3, 9], 2),
        ([0, -math.inf, -math.inf, -math.inf, 0, -math.inf], [4, 9, 9, 9, 0, 9], 2),
        ([-50, torch.finfo(BF16).min, -50] * 2, [1, 9, 3] * 2, 2),
        ([-math.inf] * 6, [9] * 6, 0),
        ([0, 0, 0, 0, math.nan, 0], [9] * 6, math.nan),
    ],
    ids=["first key", "later key", "zero value", "overflow", "no key", "nan"],
)
def test_a_part_whose_sum_is_one_is_told_from_a_part_with_none(scores, values, expected, in_parts):
    query, key, value = (torch.zeros(1, 1, n, 264, dtype=BF16, device=DEVICE) for n in (2, 6, 6))
    query[..., 0], key[..., 0], value.mT[:] = 1, key.new_tensor(scores), key.new_tensor(values)
    three, *_ = in_parts(query, key, value, 1.0)
    torch.testing.assert_close(three, torch.full_like(query, expected), equal_nan=True)


def run_wide_attention(group, features):
    weight = randn(3 * features, 8, 1, 1) / 3

    def attend(x):
        tokens = F.conv2d(x, weight.to(x)).flatten(2).transpose(1, 2)[:, None].contiguous()
        return F.scaled_dot_product_attention(*tokens.chunk(3, -1))

    found, calls = shared(group, attend, (input := randn(2, 8, 48, 30)).to(BF16))
    assert accuracy.measure(found, attend(input)).rms < 0.01
    (call,) = (call for call in calls if "attention" in call.op)
    return call.op, call.reason, checksum(found)


@pytest.mark.cuda
@pytest.mark.parametrize("features", [384, 260])
def test_a_wide_head_attends_in_parts_if_pytorchs_kernel_takes_it(ranks, features):
    ((op, reason, _),) = set(ranks.run(3, run_wide_attention, features))
    assert op == (RECORDED if features % 8 == 0 else AT_ITS_LINE)
    assert ("keys are in 5 parts" in reason) == (features % 8 == 0)


def run_attention_on(group, kernel, dtype):
    def attend(x):
        tokens = F.conv2d(x, randn(8, 8, 1, 1).to(x)).permute(0, 3, 2, 1).contiguous()
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return F.scaled_dot_product_attention(tokens, tokens, tokens)

    (_, calls), kernels = kernels_of(lambda: shared(group, attend, randn(1, 8, 12, 2).to(dtype)))
    return [call.op for call in calls if "attention" in call.op], kernels


@pytest.mark.parametrize(
    ("kernel", "dtype", "op", "name"),
    [
        ("MATH", F32, AT_ITS_LINE, "attention_math"),
        ("FLASH_ATTENTION", BF16, RECORDED, "flash_attention" + "_for_cpu" * (DEVICE == "cpu")),
    ],
)
def test_attention_runs_on_the_kernel_that_its_line_chose(ranks, kernel, dtype, op, name):
    ops, kernels = ranks.run(2, run_attention_on, kernel, dtype)[0]
    assert (ops, kernels) == ([op], {f"aten::_scaled_dot_product_{name}"})


def run_with_cycles(group):
    weight = randn(4, 4, 3, 3) / 6

    def leaking(x):
        for _ in range(10):
            x = F.conv2d(x, weight, padding=1)
            cycle = [x]
            cycle.append(cycle)
            x = x.relu()
            del cycle
            if group.rank() == 0:
                gc.collect()
        return x

    found, _ = shared(group, leaking, input := randn(1, 4, 6, 3))
    assert gc.isenabled()
    assert any(each is leaking for each in gc.get_objects()), "it is still frozen"
    torch.testing.assert_close(found, leaking(input))


def test_a_rank_that_collects_garbage_exchanges_what_the_others_do(ranks):
    ranks.run(2, run_with_cycles)


def run_differently(group, difference):
    is_odd = group.rank() == 1
    layer = voxkern.accelerate(nn.Conv2d(2, 2, 3).to(DEVICE), group=group)
    input = randn(1, 2, 9 + (is_odd and difference == "shape"), 4)
    backend = "torch" if is_odd and difference == "backend" else BACKEND
    is_watched = is_odd and difference == "mode"
    mode = torch.overrides.BaseTorchFunctionMode() if is_watched else nullcontext()
    kernels = (
        sdpa_kernel(SDPBackend.MATH) if is_odd and difference == "attention" else nullcontext()
    )
    if difference == "priority":
        order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
        F.scaled_dot_product_attention(input, input, input)  # a process's first sets the order
        kernels = sdpa_kernel(order[::-1] if is_odd else order, set_priority=True)
    with torch.no_grad(), voxkern.backend(backend), mode, kernels:
        layer(input)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("shape", "shape (1, 2, 10, 4)"),
        ("backend", "has torch"),
        ("mode", "mode is active"),
        ("attention", "has MATH"),
        pytest.param("priority", "has MATH, CUDNN", marks=pytest.mark.gpu),
    ],
)
def test_ranks_that_disagree_all_get_an_error_and_can_go_on(ranks, difference, message):
    for error, _ in ranks.outcomes(3, run_differently, difference):
        assert "ValueError: the ranks that share this call disagree" in error
        assert message in error
    ranks.run(3, run_differently, "none")


def nine_layers():
    """They are enough to end a stretch."""
    weight = integers(1, 1, 3, 3).sign() / 4
    return lambda x: reduce(partial(F.conv2d, padding=1), [weight] * 9, x)


def send_or_receive(group, message):
    return (dist.recv if group.rank() else dist.send)(message, 1 - group.rank(), group)


def run_and_wait_while_one_rank_compiles(group, name):
    layers, input, message = nine_layers(), integers(1, 1, 12, 2), torch.ones(2) * group.rank()
    unseen = group.barrier  # bound before the call, it is like another library's wait
    wait = {
        "barrier": lambda: dist.barrier(group),
        "monitored_barrier": lambda: dist.monitored_barrier(group),
        "broadcast": lambda: dist.broadcast(message, 0, group),
        "objects": lambda: dist.broadcast_object_list([1], 0, group),
        "send": lambda: send_or_receive(group, message),
        "unseen": lambda: unseen().wait(),
    }[name]
    Link(group).known_graphs.clear()
    for _ in "new to the group", "known":
        stretch.plan.cache_clear()
        with mock.patch.object(Program, "begin_compiling", return_value=[Future()] * group.rank()):
            found, calls = shared(group, lambda x: (layers(x), wait())[0], input)
        assert bytes_sent(calls)
        torch.testing.assert_close(found, layers(input))
    assert name not in ("broadcast", "send") or not message.any()


@pytest.mark.parametrize(
    "name", ["barrier", "monitored_barrier", "broadcast", "objects", "send", "unseen"]
)
def test_a_wait_within_the_call_leaves_no_rank_waiting_for_rows(ranks, name):
    ranks.run(2, run_and_wait_while_one_rank_compiles, name)


def run_twice_and_list_the_launches(group):
    layers, input = nine_layers(), integers(1, 1, 12, 2)
    Link(group).known_graphs.clear()
    with pytest.MonkeyPatch.context() as patch:
        events = with_endless_compiles(patch)
        for _ in range(2):
            shared(group, lambda x: (layers(x), events.append("end"))[0], input)
    return " ".join(events)


def test_new_stretches_compile_side_by_side_and_known_ones_launch_at_once(ranks):
    events = ranks.run(2, run_twice_and_list_the_launches)
    assert set(events) == {"compile end compile run run run end run"}


def run_a_long_first_call(group):
    """Returns by how many stretches the recording was ever ahead of the launches."""
    layers, input, leads = nine_layers(), integers(1, 1, 12, 2), []

    def chunks(x):
        for _ in range(8):
            x = layers(x)
            leads.append(events.count("planned") - events.count("run"))
        return x

    Link(group).known_graphs.clear()
    with pytest.MonkeyPatch.context() as patch:
        events, queued = with_endless_compiles(patch), record._QueuedProgram
        patch.setattr(record, "_QueuedProgram", lambda *of: events.append("planned") or queued(*of))
        patch.setattr(record, "_MAX_WAITING", 3)
        shared(group, chunks, input)
    return max(leads)


def test_a_first_call_holds_no_more_stretches_for_being_long(ranks):
    assert set(ranks.run(2, run_a_long_first_call)) <= {2, 3}


def run_a_batch_of_messages(group):
    """gloo stands in for NCCL, which opens and closes a batch."""
    layers, input, events = nine_layers(), integers(1, 1, 12, 2), []
    message, op = torch.ones(2) * group.rank(), dist.irecv if group.rank() else dist.isend
    works, post = [], {name: getattr(group, name) for name in ("send", "recv")}

    def close(*_):
        events.append("close")
        return mock.Mock(wait=lambda: [works.pop().wait() for _ in list(works)])

    def with_a_batch(x):
        x = layers(x)
        (work,) = dist.batch_isend_irecv([dist.P2POp(op, message, 1 - group.rank(), group)])
        work.wait()
        return x

    with pytest.MonkeyPatch.context() as patch:
        outermost._guard_unseen_calls()  # so that undoing the patches keeps the guards
        patch.setattr(dist.ProcessGroupGloo, "supports_coalescing", True)
        patch.setattr(dist.ProcessGroup, "_start_coalescing", lambda *_: events.append("open"))
        patch.setattr(dist.ProcessGroup, "_end_coalescing", close)
        patch.setattr(dist.ProcessGroup, "send", lambda _, *a: works.append(post["send"](*a)))
        patch.setattr(dist.ProcessGroup, "recv", lambda _, *a: works.append(post["recv"](*a)))
        found, calls = shared(group, with_a_batch, input)
    torch.testing.assert_close(found, layers(input))
    assert events == ["open", "close"] * (len(bytes_sent(calls)) + 1)
    assert not message.any()


def test_rows_do_not_join_a_batch_of_the_users_messages(ranks):
    ranks.run(2, run_a_batch_of_messages)


def run_with_a_message_under_way(group):
    layers, input, message = nine_layers(), integers(1, 1, 12, 2), torch.ones(2) * group.rank()
    sending = group.rank() == 0 and dist.isend(message, 1, group)  # as large as a row
    found, _ = shared(group, layers, input)
    sending.wait() if sending else dist.recv(message, 0, group)
    torch.testing.assert_close(found, layers(input))
    assert not message.any()


def test_a_message_of_the_users_is_not_taken_for_rows(ranks):
    ranks.run(2, run_with_a_message_under_way)


def run_with_a_broadcast_weight(group, by_method):
    def twice(weight, x):
        x = F.conv2d(x, weight, padding=1)
        group.broadcast([weight]).wait() if by_method else dist.broadcast(weight, 0, group)
        return F.conv2d(x, weight, padding=1)

    own, input = integers(2, 2, 3, 3) + group.rank(), integers(1, 2, 5, 4)
    found, calls = shared(None, partial(twice, nn.Parameter(own.clone(), False)), input)
    assert [call.backend for call in calls if call.op.startswith("conv")] == [BACKEND] * 2
    torch.testing.assert_close(found, twice(own, input))


@pytest.mark.parametrize("by_method", [False, True])
def test_a_layer_reads_its_weight_before_a_group_overwrites_it(ranks, by_method):
    ranks.run(2, run_with_a_broadcast_weight, by_method)


def run_a_barrier_of_a_subclass(group):
    class Subclass(dist.ProcessGroup):
        pass

    shared(None, nine_layers(), integers(1, 1, 12, 2))  # which guards the groups' methods
    own, cpu = Subclass(group.rank(), group.size()), torch.device("cpu")
    own._set_default_backend(own.BackendType.GLOO)
    own._register_backend(cpu, own.BackendType.GLOO, group._get_backend(cpu))
    return own.barrier().wait()


def test_a_subclass_of_process_group_keeps_its_methods(ranks):
    assert all(ranks.run(2, run_a_barrier_of_a_subclass))


def run_with_mocked_barriers(group):
    outermost._guard_unseen_calls()
    with mock.patch.object(dist.ProcessGroup, "barrier", autospec=True) as after_the_guards:
        dist.barrier(group)
    with mock.patch.object(dist.ProcessGroup, "barrier") as before_them:
        outermost._guard_unseen_calls.__wrapped__()
        dist.barrier(group)
    return after_the_guards.call_count, before_them.call_count


def test_a_groups_methods_can_be_mocked(ranks):
    assert ranks.run(1, run_with_mocked_barriers) == ((1, 1),)


def run_with_a_hook_on_one_rank(group):
    weight, counter = randn(2, 2, 3, 3), torch.zeros(1, device=DEVICE)

    def hooked(x):
        x = F.conv2d(F.conv2d(x, weight, padding=1), weight, padding=1)
        if group.rank() == 0:
            counter.add_(1)  # which first runs the pending layers, without the activation
        return F.conv2d(F.silu(x), weight, padding=1)

    shared(group, hooked, randn(1, 2, 12, 5))


def test_ranks_that_ran_other_code_get_an_error_and_no_seam(ranks):
    for error, _ in ranks.outcomes(2, run_with_a_hook_on_one_rank):
        assert "did not run the same ops" in error


def run_after_one_rank_has_met_compiled_code(group):
    layer, halved = nn.Conv2d(2, 2, 3).to(DEVICE), torch.compile(lambda x: x / 2, backend="eager")
    model, input = Formula(lambda x: halved(layer(x))), randn(1, 2, 9, 4)
    model.layer = layer
    with torch.no_grad(), voxkern.backend(BACKEND):
        expected = layer(input) / 2
        if group.rank() == 0:
            voxkern.accelerate(model)(input)
        torch.compiler.reset()
        for _ in range(2):
            torch.testing.assert_close(voxkern.accelerate(model, group=group)(input), expected)


def test_what_one_rank_ran_alone_before_is_no_disagreement(ranks):
    ranks.run(2, run_after_one_rank_has_met_compiled_code)


def run_and_fail(group, how):
    weight = randn(2, 2, 3, 3)

    def failing(x):
        x = F.conv2d(F.conv2d(x, weight), weight)
        if how == "all raise":
            raise KeyError("the model's own")
        if group.rank() == 1:
            os._exit(1) if how == "exits" else threading.Event().wait(8)
            raise KeyError("too late")
        return x

    shared(group, failing, randn(1, 2, 12, 5))


def test_an_error_on_every_rank_leaves_the_group_usable(ranks):
    assert all(
        "the model's own" in error for error, _ in ranks.outcomes(2, run_and_fail, "all raise")
    )
    ranks.run(2, run_differently, "none")


@pytest.mark.parametrize("how", ["exits", "stalls"])
def test_a_lost_rank_ends_the_others(how, tmp_path):
    ranks = Ranks(2, tmp_path, timeout_s=5)
    try:
        ranks.run(2, barrier_after_imports)
        (error, _), _ = ranks.outcomes(2, run_and_fail, how)
    finally:
        ranks.close()
    assert ("Timed out" if how == "stalls" else "by peer") in error


def barrier_after_imports(_):
    """A short timeout must not count the time that a rank takes to start."""
    shared(None, lambda x: F.conv2d(x, x), randn(2, 2, 3, 3))
    dist.barrier()


def run_copies_and_gradients(group):
    model = voxkern.accelerate(nn.Conv2d(2, 2, 3).to(DEVICE), group=group)
    input, copies = randn(1, 2, 9, 4), (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    with voxkern.backend(BACKEND):
        exchanges = [bool(bytes_sent(voxkern.explain(model, input)))]
        with torch.no_grad():
            exchanges += [bool(bytes_sent(voxkern.explain(each, input))) for each in copies]
    return exchanges


@pytest.mark.parametrize("count", [1, 2])
def test_a_copy_keeps_the_group_but_a_pickle_and_training_do_not(ranks, count):
    assert ranks.run(count, run_copies_and_gradients)[0] == [False, count > 1, False]


@pytest.mark.parametrize("group", [2, "world", dist.GroupMember.NON_GROUP_MEMBER])
def test_a_bad_group_is_refused(group):
    with pytest.raises(TypeError, match="group must be"):
        voxkern.accelerate(nn.Conv2d(1, 1, 1), group=group)
