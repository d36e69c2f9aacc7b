"""Pooling, reductions and permute beside checkpoints, second derivatives and the compiler."""

import pytest
import torch
import torch.nn.functional as F
from support import channels_last, randn
from torch.utils.checkpoint import checkpoint

import voxkern

CALLS = {
    "max_pool3d": (
        lambda x: voxkern.max_pool3d(x, 3, 2, 1, (1, 2, 1), True),
        lambda x: F.max_pool3d(x, 3, 2, 1, (1, 2, 1), True),
    ),
    "mean": (lambda x: voxkern.mean(x, (0, 3)), lambda x: x.mean((0, 3))),
    "amin": (lambda x: voxkern.amin(x, (2, 1)), lambda x: x.amin((2, 1))),
    "var_mean": (
        lambda x: torch.mul(*voxkern.var_mean(x, (2, 4))),
        lambda x: torch.mul(*torch.var_mean(x, (2, 4))),
    ),
    "permute": (lambda x: voxkern.permute(x, (3, 0, 4, 2, 1)), lambda x: x.permute(3, 0, 4, 2, 1)),
}

pytestmark = pytest.mark.parametrize(("ours", "stock"), CALLS.values(), ids=CALLS)


def volume(*size):
    return channels_last(randn(2, 8, *size or (4, 6, 7))).requires_grad_()


def gradient_of(result, input, **options):
    return torch.autograd.grad(result.sin().sum(), input, **options)[0]


def test_second_derivatives(ours, stock):
    input = volume()
    with voxkern.backend("triton"):
        got, expected = (
            gradient_of(gradient_of(op(input), input, create_graph=True), input)
            for op in (ours, stock)
        )
    torch.testing.assert_close(got, expected)


def test_a_batch_of_gradients(ours, stock):
    input = volume()
    with voxkern.backend("triton"):
        results = ours(input), stock(input)
    seeds = randn(2, *results[0].shape)
    got, expected = (torch.autograd.grad(r, input, seeds, is_grads_batched=True) for r in results)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("first", "second"), [("triton", "torch"), ("torch", "triton")])
def test_a_checkpoint_may_recompute_on_another_backend(first, second, ours, stock):
    input, backends = volume(), iter([first, second])

    def block(input):
        with voxkern.backend(next(backends)):
            return ours(input).cos()

    result = checkpoint(block, input, use_reentrant=False)
    torch.testing.assert_close(gradient_of(result, input), gradient_of(stock(input).cos(), input))


def test_one_graph_serves_every_size(ours, stock):
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, size in (("default", (6, 7, 9)), ("fail_on_recompile", (10, 11, 13))):
        input = volume(*size)
        with voxkern.backend("triton"), torch.compiler.set_stance(stance):
            result = compiled(input)
            assert {call.backend for call in voxkern.explain(compiled, input)} == {"triton"}
        torch.testing.assert_close(result, stock(input))
        torch.testing.assert_close(gradient_of(result, input), gradient_of(stock(input), input))


def test_hopper_has_no_such_kernel(ours, stock):
    with voxkern.backend("hopper"), pytest.raises(RuntimeError, match="hopper backend cannot"):
        ours(volume())
