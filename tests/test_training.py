"""Training through `accelerate`: real networks, mixed precision, checkpoints and DDP."""

import copy
import math
import os

import pytest
import torch
import unets
from support import BF16, DEVICE, F16, assert_identical, randn
from torch import nn
from torch.utils.checkpoint import checkpoint
from unets import build, loss_of
from vaes import tiny

import voxkern
from voxkern.bench import accuracy

SHAPE = (2, 1, 4, 4, 6)
BACKEND = "auto" if torch.cuda.is_available() else "triton"


def gradients_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def pair(family, **changes):
    stock = build(family, **changes)
    return stock, voxkern.accelerate(copy.deepcopy(stock))


def step(model, input, run=lambda model, input: model(input)):
    model.zero_grad()
    loss_of(run(model, input)).backward()
    return gradients_of(model)


def assert_same_step(stock, fast, input, backend="triton"):
    with voxkern.backend(backend):
        calls = voxkern.explain(step, fast, input)
    assert accuracy.measure(gradients_of(fast), step(stock, input)).rms < 1e-4
    torch.testing.assert_close(fast.state_dict(), stock.state_dict())
    assert all(p.grad is None or p.grad.stride() == p.stride() for p in fast.parameters())
    return calls


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        (unets.plain, {"leaky_relu", "cat", "add"}),
        (unets.residual, {"leaky_relu", "add leaky_relu", "cat", "add"}),
        (unets.basic, {"leaky_relu", "add"}),
        (unets.monai_blocks, {"relu", "gelu"}),
        (unets.mednext, {"add"}),
        (unets.segresnet, {"relu", "add"}),
        (unets.tutorial, {"prelu", "prelu add", "add"}),
    ],
)
def test_a_step_matches_stock(family, fused):
    calls = assert_same_step(*pair(family), randn(*SHAPE))
    assert {call.backend for call in calls} == {"triton"}
    assert {call.fused for call in calls if call.op != "copy"} - {""} == fused


def test_batch_norm_in_two_dimensions_trains_and_then_evaluates():
    changes = {
        "conv_op": nn.Conv2d,
        "norm_op": nn.BatchNorm2d,
        "kernel_sizes": 3,
        "nonlin": nn.ReLU,
    }
    stock, fast = pair(unets.residual, **changes)
    for training in (True, False):  # in evaluation, the convolutions' biases have a gradient
        assert_same_step(stock.train(training), fast.train(training), randn(2, 1, 4, 6))


@pytest.mark.parametrize("change", ["dropout", "backward hook", "activation first"])
def test_a_changed_block_still_runs_on_our_kernels(change):
    changes = {
        "dropout": {"dropout_op": nn.Dropout3d, "dropout_op_kwargs": {"p": 0.0}},
        "activation first": {"nonlin_first": True},
    }
    encoders = [model.encoder.stages[0] for model in pair(unets.plain, **changes.get(change, {}))]
    seen = []
    if change == "backward hook":
        encoders[1][0].convs[0].conv.register_full_backward_hook(lambda *_: seen.append(1))
    calls = assert_same_step(*encoders, randn(*SHAPE).requires_grad_())
    assert [call.backend for call in calls if call.op in ("conv3d", "instance_norm")] == [
        "triton"
    ] * 2
    assert len(seen) == (change == "backward hook")


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_autocast_is_as_accurate_as_stock(dtype):
    (stock, fast), input = pair(unets.plain, nonlin=nn.SiLU), randn(*SHAPE)
    truth = step(stock, input)
    run = torch.autocast(DEVICE, dtype)(lambda model, input: model(input))
    with voxkern.backend(BACKEND):
        ours, theirs = (accuracy.measure(step(m, input, run), truth).rms for m in (fast, stock))
    assert ours < 2 * theirs


@pytest.mark.parametrize(
    ("needs_input", "frozen"),
    [
        (False, ("norm.weight",)),
        (True, ("conv.weight",)),
        (False, ("conv.weight", "norm.bias")),
        (False, ("conv.weight", "norm.bias", "norm.weight")),
    ],
)
def test_a_partly_frozen_block(needs_input, frozen):
    blocks = [model.encoder.stages[1][0].convs[0] for model in pair(unets.plain)]
    input, found = randn(2, 8, 4, 4, 6).requires_grad_(needs_input), []
    for block in blocks:
        for name in frozen:
            block.get_parameter(name).requires_grad_(False)
        with voxkern.backend("triton"):
            leaves = [t for t in (input, *block.parameters()) if t.requires_grad]
            found.append(torch.autograd.grad(loss_of(block(input)), leaves))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


def test_a_bias_before_a_norm_has_a_gradient_of_zero():
    block = pair(unets.plain)[1].encoder.stages[1][0].convs[0]
    with voxkern.backend("triton"):
        step(block, randn(2, 8, 4, 4, 6))
    assert not block.conv.bias.grad.any()


def test_bad_arguments_raise_stocks_errors_and_leave_the_model_captured():
    block = pair(unets.plain)[1].encoder.stages[1][0].convs[0]
    input = randn(2, 8, 4, 4, 6)
    with voxkern.backend("triton"):
        with pytest.raises(RuntimeError, match="to have 8 channels"):
            block(input[:, :7])
        with pytest.raises(ValueError, match="more than 1 spatial element"):
            block(input[:, :, :2, :2, :2])
        assert {call.backend for call in voxkern.explain(block, input)} == {"triton"}


def test_the_scaler_skips_a_step_that_overflows():
    _, fast = pair(unets.plain)
    optimiser, scaler = torch.optim.SGD(fast.parameters()), torch.GradScaler(DEVICE, 2.0**40)
    before = copy.deepcopy(fast.state_dict())
    with voxkern.backend(BACKEND), torch.autocast(DEVICE, F16):
        loss = loss_of(fast(randn(*SHAPE)))
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    assert not fast.encoder.stages[0][0].convs[0].conv.weight.grad.isfinite().any()
    assert scaler.get_scale() == 2.0**39
    assert_identical(fast.state_dict(), before)


@pytest.mark.parametrize(
    ("first", "again", "reentrant"),
    [("triton", "torch", False), ("torch", "triton", False), ("triton", "triton", True)],
)
def test_a_checkpoint_may_recompute_on_another_backend(first, again, reentrant):
    stock, fast = (model.encoder.stages[1] for model in pair(unets.residual))
    input = randn(1, 8, 4, 4, 4).requires_grad_()

    def run(model, input):
        with voxkern.backend(first):
            return checkpoint(model, input, use_reentrant=reentrant)

    with voxkern.backend(again):
        assert accuracy.measure(step(fast, input, run), step(stock, input)).rms < 1e-4


def test_a_block_saves_its_input_and_the_convolutions_result():
    block, saved = pair(unets.plain)[1].encoder.stages[0], []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with voxkern.backend("triton"), hooks:
        block(randn(*SHAPE))
    sizes = [tensor.numel() for tensor in saved if not isinstance(tensor, nn.Parameter)]
    assert list(filter(None, sizes)) == [math.prod(SHAPE), 8 * math.prod(SHAPE)]


@pytest.mark.parametrize("family", [unets.residual, unets.segresnet, unets.tutorial])
def test_second_derivatives(family):
    models, input = pair(family), randn(2, 1, 4, 4, 4).requires_grad_()

    def penalty(model, input):
        return torch.autograd.grad(loss_of(model(input)), input, create_graph=True)[0] * 100

    with voxkern.backend("triton"):
        truth, found = (step(model, input, penalty) for model in models)
    assert accuracy.measure(found, truth).rms < 1e-4


def test_a_transposed_layer_takes_an_output_size():
    stock, fast = pair(lambda: nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1))
    input = randn(1, 4, 3, 3)
    with voxkern.backend("triton"):
        assert {call.backend for call in voxkern.explain(fast, input, (6, 5))} == {"triton"}
        found = fast(input, output_size=(6, 5))
    torch.testing.assert_close(found, stock(input, (6, 5)), check_stride=True)


def test_an_accelerated_network_compiles_whole():
    torch.compiler.reset()
    stock, fast = pair(unets.plain)
    fast.compile(backend="aot_eager", fullgraph=True)
    input = randn(*SHAPE)
    with voxkern.backend("triton"):
        assert accuracy.measure(step(fast, input), step(stock, input)).rms < 1e-4


@pytest.mark.gpu
def test_inductor_compiles_an_accelerated_network_once_for_every_size():
    torch.compiler.reset()
    stock, fast = pair(unets.plain)
    fast.compile(fullgraph=True, dynamic=True)
    for stance, size in (("default", (12, 20, 28)), ("fail_on_recompile", (20, 36, 44))):
        input = randn(2, 1, *size)
        with voxkern.backend("triton"), torch.compiler.set_stance(stance):
            assert accuracy.measure(step(fast, input), step(stock, input)).rms < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("family", [unets.plain, unets.residual, unets.basic])
def test_every_step_gives_the_same_bits(family):
    (_, fast), input = pair(family), randn(2, 1, 32, 48, 65 if family is unets.basic else 64)
    run = torch.autocast(DEVICE, F16)(lambda model, input: model(input))
    first = step(fast, input, run)
    assert all(torch.equal(step(fast, input, run), first) for _ in range(20))


@pytest.mark.gpu
def test_a_whole_step_replays_from_a_cuda_graph():
    (_, fast), input, graph = pair(unets.plain), randn(2, 1, 16, 32, 32), torch.cuda.CUDAGraph()
    run = torch.autocast(DEVICE, F16, cache_enabled=False)(lambda model, input: model(input))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(fast, input, run)
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(fast, input, run)
    input.normal_()
    graph.replay()
    assert torch.equal(replayed, step(fast, input, run))


def test_a_transposed_layer_reads_its_weight_once():
    stock, fast = pair(lambda: nn.utils.parametrizations.spectral_norm(nn.ConvTranspose2d(4, 6, 2)))
    assert_same_step(stock, fast, randn(1, 4, 3, 3))


def leave_the_group():
    """With no clean-up: freeing DDP can hold the GIL while it waits for a thread of Gloo's."""
    torch.distributed.barrier()
    os._exit(0)


def train_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.backends.cudnn.allow_tf32 = False
    model, input = torch.load(folder / "job.pt", weights_only=False)
    parallel = nn.parallel.DistributedDataParallel(voxkern.accelerate(model))
    with voxkern.backend("triton"):
        calls = voxkern.explain(step, parallel, input[rank : rank + 1])
    assert {call.backend for call in calls} == {"triton"}
    torch.save(gradients_of(model), folder / f"{rank}.pt")
    leave_the_group()


def test_two_processes_average_their_gradients(tmp_path):
    stock, input = build(unets.plain), randn(*SHAPE)
    torch.save((stock, input), tmp_path / "job.pt")
    torch.multiprocessing.spawn(train_one_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    assert accuracy.measure(first, step(stock, input)).rms < 1e-4


@pytest.mark.parametrize("family", ["wan2.1", "hunyuan", "sd"])
def test_fine_tuning_a_decoder(family):
    stock, input = tiny(family, "decode")
    models = stock.requires_grad_(), voxkern.accelerate(copy.deepcopy(stock))

    def run(model, input):
        return model.decode(input).sample

    with voxkern.backend("triton"):
        calls = voxkern.explain(step, models[1], input, run)
    assert accuracy.measure(gradients_of(models[1]), step(stock, input, run)).rms < 1e-3
    fused = {name for call in calls for name in call.fused.split()}
    assert fused >= {"silu", "add"}
    assert not [call for call in calls if call.op.startswith("conv") and call.backend == "torch"]


def test_parameters_can_still_be_swapped():
    model = voxkern.accelerate(nn.Sequential(nn.Conv2d(2, 2, 3)).to(DEVICE))
    with voxkern.backend("triton"):
        assert voxkern.explain(model, randn(1, 2, 4, 4))[0].backend == "triton"
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.zeros(3)))
    assert model[0].weight.shape == (3,)
