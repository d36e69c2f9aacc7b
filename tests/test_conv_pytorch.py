"""Living with the rest of PyTorch: autograd, checkpoints, transforms and the compiler."""

import pytest
import torch
from support import (
    BF16,
    DEVICE,
    F16,
    OUR_BACKENDS,
    assert_exact,
    channels_last,
    integers,
    pytorch_conv,
    randn,
    run_on,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import voxkern

OPTIONS = [
    {"padding": 1},
    {"padding": [(2, 0), (0, 1), (1, 1)], "stride": (1, 2, 1)},
    {"padding": [(2, 0), (1, 2), (0, 0)], "padding_mode": "replicate", "dilation": (1, 1, 2)},
    {"padding": 2, "padding_mode": "replicate", "groups": 2},
]


def operands_for(options, make=randn):
    shapes = (2, 4, 3, 5, 6), (6, 4 // options.get("groups", 1), 3, 3, 3), (6,)
    return [make(*shape).requires_grad_() for shape in shapes]


def first_and_second_gradients(op, operands, options):
    first = torch.autograd.grad(op(*operands, **options).sin().sum(), operands, create_graph=True)
    return first + torch.autograd.grad(sum(grad.square().sum() for grad in first), operands)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("options", OPTIONS)
def test_gradients(options, backend):
    operands = operands_for(options)
    with voxkern.backend(backend):
        ours = first_and_second_gradients(voxkern.conv3d, operands, options)
    truth = first_and_second_gradients(pytorch_conv, [t.double() for t in operands], options)
    for got, wanted in zip(ours, truth, strict=True):
        assert (got - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("backend", OUR_BACKENDS)
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_under_autocast_has_its_operands_type(wanted, backend):
    operands = [integers(1, 8, 5, 6), integers(8, 8, 3, 3), integers(8)]
    operands[wanted].requires_grad_()
    with torch.autocast(DEVICE, F16):
        run_on(backend, *operands, padding=1).mul_(2).sum().backward()
    (truth,) = torch.autograd.grad(2 * torch.conv2d(*operands, padding=1).sum(), operands[wanted])
    torch.testing.assert_close(operands[wanted].grad, truth, rtol=0, atol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_recompute_on_another_backend(reentrant):
    options = OPTIONS[2]
    operands = operands_for(options, integers)
    with voxkern.backend("triton"), torch.autocast(DEVICE, BF16):
        result = checkpoint(
            lambda *t: voxkern.conv3d(*t, **options), *operands, use_reentrant=reentrant
        )
    result.sum().backward()
    truth = torch.autograd.grad(pytorch_conv(*operands, **options).sum(), operands)
    for operand, wanted in zip(operands, truth, strict=True):
        torch.testing.assert_close(operand.grad, wanted, rtol=2e-2, atol=0.5)


def test_transforms_are_left_to_pytorch():
    """Our kernels would drop a tangent, and cannot see a batched tensor's memory."""
    input, weight = integers(3, 8, 5, 5, dtype=F16), integers(8, 8, 3, 3, dtype=F16)
    assert_exact(torch.vmap(voxkern.conv2d, (0, None))(input, weight), input, weight)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(input, input)
        assert_exact(forward_ad.unpack_dual(voxkern.conv2d(dual, weight)).tangent, input, weight)
        with voxkern.backend("triton"), pytest.raises(RuntimeError, match="transform"):
            voxkern.conv2d(dual, weight)


def test_inference_mode_and_a_default_device():
    with torch.inference_mode(), torch.device(DEVICE):
        input, weight = integers(1, 4, 5, 5), integers(2, 4, 3, 3)
        assert_exact(run_on("triton", input, weight), input, weight)


@pytest.mark.parametrize("backend", [*OUR_BACKENDS, "auto"])
def test_one_graph_serves_every_size(backend):
    torch.compiler.reset()
    options = {"padding": [(2, 0), 1, 1], "padding_mode": "replicate"}
    weight = integers(8, 8, 3, 3, 3).requires_grad_()
    compiled = torch.compile(
        lambda input: voxkern.conv3d(input, weight, **options) * 2,
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    for stance, size in (("default", (4, 5, 6)), ("fail_on_recompile", (5, 7, 9))):
        input = channels_last(integers(2, 8, *size))
        with (
            voxkern.backend(backend),
            torch.autocast(DEVICE, F16),
            torch.compiler.set_stance(stance),
        ):
            result = compiled(input)
            calls = voxkern.explain(compiled, input)
        assert backend == "auto" or [call.backend for call in calls] == [backend]
        assert_exact(result / 2, input, weight, **options)
        ours, truth = (
            torch.autograd.grad(output.sum(), weight)
            for output in (result, 2 * pytorch_conv(input, weight, **options))
        )
        torch.testing.assert_close(ours, truth, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("arrange", [channels_last, torch.clone])
def test_the_registered_op(arrange, backend):
    input, weight, bias = (arrange(randn(2, 4, 5, 6)), randn(3, 4, 3, 3), randn(3))
    params = ([1, 2], [1, 0], [0, 2], [1, 1], 1, [True, False], [1, 1], [1, 1], False)
    tensors = input, weight, bias, None, randn(2, 3, 4, 3)
    report = torch.library.opcheck(
        torch.ops.voxkern.convolution, (*tensors, *params, "relu", 0.0, input.dtype, backend, False)
    )
    assert set(report.values()) == {"SUCCESS"}


def test_upsampling_takes_meta_tensors():
    input, weight = torch.empty(2, 8, 4, 5, device="meta"), torch.empty(6, 8, 3, 3, device="meta")
    with voxkern.backend("auto"):
        assert voxkern.conv2d(input, weight, padding=1, upsample=2).shape == (2, 6, 8, 10)


def test_a_trace_of_upsampling_takes_another_size():
    weight, small, large = randn(4, 4, 3, 3), randn(1, 4, 4, 4), randn(1, 4, 6, 5)
    traced = torch.jit.trace(lambda x: voxkern.conv2d(x, weight, padding=1, upsample=2), small)
    expected = pytorch_conv(large, weight, padding=1, upsample=2)
    torch.testing.assert_close(traced(large), expected)
