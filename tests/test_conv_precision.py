"""Convolutions give up precision, and overflow, only where PyTorch's do."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    CUDA,
    DEVICE,
    F16,
    F32,
    H100,
    OUR_BACKENDS,
    assert_fused_exact,
    assert_identical,
    integers,
    pytorch_conv,
    pytorch_gradients,
    randn,
    run_on,
)

import voxkern
from voxkern.bench import accuracy
from voxkern.conv import backward, cublas, forward, precision
from voxkern.conv.backward_plan import plan_backward
from voxkern.conv.select import select
from voxkern.runtime.backend import Fallback


@contextmanager
def no_cudnn():
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        yield


def overridden():
    return mock.patch.dict("os.environ", NVIDIA_TF32_OVERRIDE="0")


DENSE, DEPTHWISE = ("conv2d", (16, 16, 3, 3), {}), ("conv2d", (16, 1, 3, 3), {"groups": 16})
TRANSPOSED = "conv_transpose2d", (16, 16, 3, 3), {"dilation": 2}
FULL_PRECISION = {
    "cuDNN disabled": (no_cudnn, *DENSE),
    "NVIDIA_TF32_OVERRIDE": (overridden, *DENSE),
    "depthwise": (nullcontext, *DEPTHWISE),
    "output padding past the stride": (
        nullcontext,
        *TRANSPOSED[:2],
        TRANSPOSED[2] | {"output_padding": 1},
    ),
}


@pytest.mark.parametrize(
    ("setting", "op", "weight", "options", "tf32"),
    [
        *(pytest.param(*case, False, id=name) for name, case in FULL_PRECISION.items()),
        (nullcontext, *DENSE, True),
        (nullcontext, *TRANSPOSED, True),
    ],
)
def test_both_passes_are_planned_in_tf32_only_where_pytorchs_are(
    setting, op, weight, options, tf32, monkeypatch
):
    torch.backends.cudnn.allow_tf32 = True
    monkeypatch.setattr(precision, "describe", lambda _: H100)
    planners = mock.Mock(wraps=select), mock.Mock(wraps=plan_backward)
    monkeypatch.setattr(forward, "select", planners[0])
    monkeypatch.setattr(backward, "plan_backward", planners[1])
    for module in (forward, backward):
        module._cached_plan.cache_clear()
    with setting(), voxkern.backend("torch"):
        input = randn(1, 16, 5, 5).requires_grad_()
        getattr(voxkern, op)(input, randn(*weight), **options).sum().backward()
    assert [planner.call_args[0][0].tf32 for planner in planners] == [tf32] * 2


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_an_upsampled_depthwise_layers_gradients_keep_fp32s_precision(mode, backend, monkeypatch):
    torch.backends.cudnn.allow_tf32 = True
    monkeypatch.setattr(precision, "describe", lambda _: H100)
    monkeypatch.setattr(backward, "plan_backward", planner := mock.Mock(wraps=plan_backward))
    backward._cached_plan.cache_clear()
    operands, gradient = (randn(1, 8, 6, 6), randn(8, 1, 3, 3)), randn(1, 8, 12, 12)
    options = {"padding": 1, "padding_mode": mode, "groups": 8, "upsample": 2}
    leaves = [operand.clone().requires_grad_() for operand in operands]
    with voxkern.backend(backend):
        found = torch.autograd.grad(voxkern.conv2d(*leaves, **options), leaves, gradient)
    (planned, *_), _ = planner.call_args
    assert not planned.tf32
    assert not planned.params.transposed  # a fallback would give that kind to cuDNN, in TF32
    truths = pytorch_gradients(pytorch_conv, operands, gradient, **options)[-2:]
    assert all(accuracy.measure(*pair).rms < 1e-6 for pair in zip(found, truths, strict=True))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("groups", "stride"), [(8, 1), (1, (1, 2))])
def test_a_written_upsampling_keeps_the_gradients_format(groups, stride, layout):
    input = randn(2, 8, 6, 6).contiguous(memory_format=layout).requires_grad_()
    with voxkern.backend("triton"):
        output = voxkern.conv2d(
            input, randn(8, 8 // groups, 3, 3), None, stride, 1, 1, groups, upsample=(2, 1)
        )
    (found,) = torch.autograd.grad(output, input, torch.randn_like(output))
    assert found.stride() == input.stride()


@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, F16), (F16, BF16)], ids=str)
def test_written_reflect_padding_takes_an_input_of_the_other_16_bit_type(dtype, autocast):
    input, weight = integers(2, 8, 4, 4, dtype=dtype), integers(8, 8, 3, 3, dtype=autocast)
    options = {"padding": 1, "padding_mode": "reflect", "upsample": 2}
    expected = voxkern.conv2d(input.to(autocast), weight, **options)
    with torch.autocast(input.device.type, autocast):
        assert_identical(voxkern.conv2d(input, weight, **options), expected)


@pytest.mark.parametrize("plan", [cublas.AS_GEMM, Fallback("cuDNN")], ids=["cublas", "cudnn"])
def test_an_exported_layer_keeps_its_type_under_another_autocast(plan, monkeypatch):
    class Layer(torch.nn.Module):
        def forward(self, input, weight):
            return voxkern.conv2d(input, weight, stride=2)

    operands = [
        torch.full(shape, value, dtype=BF16, device=DEVICE)
        for shape, value in (((2, 8, 4, 4), 2.0**17), ((8, 8, 2, 2), 1.0))
    ]
    with voxkern.backend("triton"):
        exported = torch.export.export(Layer(), tuple(operands), strict=True).module()
    monkeypatch.setattr(forward, "_cached_plan", lambda *_: plan)
    with torch.autocast(operands[0].device.type, F16):
        assert (exported(*operands) == 2.0**22).all()


FUSED_INPUTS = [{"padding_mode": "reflect"}, {"padding_mode": "replicate"}, {"upsample": 2}, {}]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, F16), (F16, BF16), (F32, BF16)], ids=str)
@pytest.mark.parametrize("options", FUSED_INPUTS, ids=str)
def test_another_autocast_changes_no_gradient_of_a_fused_input(
    options, dtype, autocast, backend, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # or its dgrad has atomics
    shapes = (1, 8, 2, 3, 3), (8, 8, 3, 3, 3), (1, 8, 1, 3, 3)
    input, weight, earlier = leaves = [
        randn(*each, dtype=dtype).requires_grad_() for each in shapes
    ]
    with voxkern.backend(backend):
        output = voxkern.conv3d(input, weight, padding=1, earlier=earlier, **options)
    plain = torch.autograd.grad(output, leaves, output.detach(), retain_graph=True)
    with torch.autocast(output.device.type, autocast):
        assert_identical(torch.autograd.grad(output, leaves, output.detach()), plain)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FULL_PRECISION)
def test_values_keep_fp32s_precision(name):
    torch.backends.cudnn.allow_tf32 = True
    setting, op, weight, options = FULL_PRECISION[name]
    operands = [randn(*shape).requires_grad_() for shape in ((2, 16, 40, 40), weight)]
    with setting(), voxkern.backend("triton"):
        result = getattr(voxkern, op)(*operands, **options)
        found = result, *torch.autograd.grad(result, operands, result.detach())
    truths = pytorch_gradients(getattr(F, op), operands, result.detach(), **options)
    assert all(accuracy.measure(*pair).rms < 1e-6 for pair in zip(found, truths, strict=True))


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("upsample", [2, (1, 2, 2), (2, 1, 1)], ids=str)
def test_folded_taps_do_not_overflow(upsample, dtype, backend):
    """Nor do the other channels' taps lose a bit, though they are as small as fp16 holds."""
    torch.backends.cudnn.allow_tf32 = backend == CUDA
    huge, tiny = (2.0**15, 2.0**-24) if dtype == F16 else (2.0**127, 2.0**-24)
    weight = torch.ones_like(integers(40, 16, 3, 3, 3, dtype=dtype))
    weight[[1, 37]] *= huge
    weight[2] *= tiny
    input = integers(1, 16, 2, 3, 4, dtype=dtype).abs() * 2.0**-10
    bias = torch.zeros_like(weight[:, 0, 0, 0, 0])
    bias[37] = huge / 4
    options = {"padding": 1, "upsample": upsample}
    result = run_on(backend, input, weight, bias, **options)
    assert result.isfinite().all()
    assert_fused_exact(result, input, weight, bias, **options)

    input = input * 2.0**10  # so that the tiny channel's results are no longer rounded away
    assert_fused_exact(
        run_on(backend, input, weight[2:10], **options), input, weight[2:10], **options
    )


@pytest.mark.cuda
def test_rounding_to_tf32_does_not_overflow():
    torch.backends.cudnn.allow_tf32 = True
    input, weight = randn(1, 16, 9, 9) * 2.0**-20, randn(16, 16, 3, 3)
    weight[3, 5, 1, 1] = torch.finfo(F32).max
    truth = pytorch_conv(input.double(), weight.double())
    assert accuracy.measure(run_on(CUDA, input, weight), truth).rms < 2**-9
