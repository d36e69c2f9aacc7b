"""Gradients through earlier frames, upsampling, and padding that repeats pixels."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from support import (
    BF16,
    F16,
    F32,
    OUR_BACKENDS,
    assert_identical,
    channels_last,
    gradients_on,
    integers,
    op_for,
    problem_of,
    pytorch_conv,
    pytorch_gradients,
    randn,
)

import voxkern
from voxkern.conv import borders


def with_earlier(op, input, weight, bias, earlier=None, **options):
    return op(input, weight, bias, **options, **({} if earlier is None else {"earlier": earlier}))


def random_layer(draw, dtype):
    rank, upsamples, groups = draw.choice([2, 3, 3]), draw.random() < 0.4, draw.choice([1, 1, 2])
    options = {
        "padding": [(draw.randint(0, 3), draw.randint(0, 2)) for _ in range(rank)],
        "padding_mode": draw.choices(["zeros", "replicate", "replicate", "reflect"], k=rank),
        "groups": groups,
    }
    taps = [3] * rank if upsamples else draw.choices([1, 2, 3], k=rank)
    if upsamples:
        options["upsample"] = draw.choices([1, 2, 2], k=rank)
        step = draw.choice(["stride", "dilation"])
        options[step] = [draw.choice([1, 2]) if n == 1 else 1 for n in options["upsample"]]
    else:
        options["dilation"] = [draw.choice([1, 2]) if n == 2 else 1 for n in taps]
    size = [draw.randint(5, 6) for _ in range(rank)]
    shapes = [(draw.randint(1, 2), 2 * groups, *size), (2 * groups, 2, *taps), (2 * groups,)]
    if rank == 3 and draw.random() < 0.5:
        shapes.append((*shapes[0][:2], draw.randint(1, 2), *size[1:]))
    operands = [integers(*shape, dtype=dtype) for shape in shapes]
    operands[0] = draw.choice([channels_last, torch.clone])(operands[0])
    return operands, options


def check(backend, operands, options, op=None):
    made = []

    def gradient(result):
        made.append(integers(*result.shape, dtype=result.dtype))
        return made[0]

    ours = op or partial(with_earlier, op_for(operands[1]))
    found = gradients_on(backend, ours, operands, gradient, **options)
    truths = pytorch_gradients(partial(with_earlier, pytorch_conv), operands, made[0], **options)
    assert_identical(found, [truth.round().to(operands[0].dtype) for truth in truths])
    return found


@pytest.mark.seeds(60, cpu=24)
def test_random_layer(seed, monkeypatch):
    draw = random.Random(f"borders {seed}")
    operands, options = random_layer(draw, draw.choice([F32, F16]))
    if seed % 2 and "upsample" not in options:
        monkeypatch.setattr(borders, "are_thin", lambda *_: True)
    check("triton", operands, options)


@pytest.mark.seeds(30)
def test_second_derivatives_of_a_random_layer(seed, monkeypatch):
    draw = random.Random(f"second {seed}")
    (operands, options), found = random_layer(draw, F32), []
    if seed % 2 and "upsample" not in options:
        monkeypatch.setattr(borders, "are_thin", lambda *_: True)
    leaves = [randn(*operand.shape).requires_grad_() for operand in operands]
    for op in (op_for(leaves[1]), pytorch_conv):
        with voxkern.backend("torch"):
            loss = with_earlier(op, *leaves, **options).sin().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        found.append(first + torch.autograd.grad(sum(g.square().mean() for g in first), leaves))
    torch.testing.assert_close(*found, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    "options",
    [
        {"upsample": (2, 1), "stride": (1, 2), "padding": 1, "padding_mode": "replicate"},
        {"upsample": (1, 2), "stride": (2, 1), "padding": 1},
        {"upsample": 2, "padding": 3},
    ],
    ids=str,
)
def test_upsampling_beside_a_stride_or_wide_padding(options, backend):
    operands = [integers(*shape).requires_grad_() for shape in ((1, 2, 3, 5), (2, 2, 3, 3), (2,))]
    with voxkern.backend(backend):
        output = voxkern.conv2d(*operands, **options)
        assert voxkern.explain(voxkern.conv2d, *operands, **options)[0].backward == backend
    gradient = integers(*output.shape)
    truths = pytorch_gradients(pytorch_conv, operands, gradient, **options)[1:]
    assert_identical(torch.autograd.grad(output, operands, gradient), [t.float() for t in truths])


def test_no_earlier_frames_get_an_empty_gradient():
    input, weight = integers(1, 8, 3, 3, 3), integers(8, 8, 2, 1, 1)
    earlier = input[:, :, :0].clone().requires_grad_()
    with voxkern.backend("triton"):
        output = voxkern.conv3d(input, weight, earlier=earlier)
    assert_identical(output.detach(), pytorch_conv(input, weight))
    assert torch.autograd.grad(output.sum(), earlier)[0].shape == earlier.shape


def test_a_bias_reaches_output_padding_past_the_stride():
    operands = [integers(*shape).requires_grad_() for shape in ((1, 1, 3, 3), (1, 1, 3, 3), (1,))]
    with voxkern.backend("torch"):
        output = voxkern.conv_transpose2d(*operands, output_padding=1, dilation=2)
    assert torch.autograd.grad(output.sum(), operands[2])[0].item() == 64


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("mode", ["replicate", "reflect"])
def test_only_thin_slabs_of_a_large_input_are_written(mode, backend, monkeypatch):
    monkeypatch.setattr(borders, "_MIN_ELEMENTS", 0)
    shapes = (1, 8, 16, 16), (8, 8, 3, 3), (8,)
    operands = [integers(*shape, dtype=F16) for shape in shapes]
    with mock.patch.object(borders, "bordered", wraps=borders.bordered) as bordered:
        found = check(backend, operands, {"padding": 1, "padding_mode": mode})
    assert [call.args[0].numel() for call in bordered.call_args_list] == [8 * 16 * 2] * 4
    assert found[1].is_contiguous()


@pytest.mark.parametrize(
    ("size", "frames", "thin"),
    [((16, 128, 128), 0, True), ((16, 128, 127), 0, False), ((16, 128, 128), 1, False)],
)
def test_where_slabs_replace_a_copy(size, frames, thin):
    options = {"padding": [(2, 0), 1, 1], "padding_mode": "replicate"}
    problem = problem_of((1, 128, *size), (128, 128, 3, 3, 3), **options)
    input, gradient = (layout.empty("meta") for layout in (problem.input, problem.output()))
    earlier = input[:, :, :frames] if frames else None
    assert borders.are_thin(gradient, input, earlier, problem.params) == thin


@pytest.mark.parametrize("in_parts", [False, True])
def test_reflect_padding_compiles_whole(in_parts, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(borders, "_MIN_ELEMENTS", 0 if in_parts else 2**25)
    shapes = (1, 2, 8, 9, 3), (2, 2, 2, 2, 1), (2,), (1, 2, 1, 9, 3)
    options = {"padding": [0, (0, 1), 0], "padding_mode": "reflect"}
    op = partial(with_earlier, voxkern.conv3d)
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)
    check("triton", [integers(*shape) for shape in shapes], options, compiled)


@pytest.mark.parametrize(
    ("dtype", "tap", "slope"),
    [(F16, 2.0**15, 2.0**-10), (F16, 1.0, 2.0**-24), (BF16, 2.0**127, 2.0**-10)],
)
def test_summed_taps_neither_overflow_nor_lose_a_small_gradient(dtype, tap, slope):
    input = integers(1, 1, 3, 3, dtype=dtype).zero_().requires_grad_()
    weight = input.new_full((1, 1, 3, 3), tap)
    with voxkern.backend("triton"):
        output = voxkern.conv2d(input, weight, padding=1, upsample=2)
    (found,) = torch.autograd.grad(output, input, torch.full_like(output, slope))
    counts = torch.tensor([5.0, 6.0, 5.0], dtype=torch.float64, device=input.device)
    assert_identical(found[0, 0], (counts[:, None] * counts * tap * slope).to(dtype))
