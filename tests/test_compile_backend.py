"""`torch.compile(model, backend="voxkern")`, and accelerated models under other backends."""

import copy
from unittest import mock

import pytest
import torch
import unets
from monai.data import MetaTensor
from support import DEVICE, F16, randn
from test_training import SHAPE, gradients_of, leave_the_group, step
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from unets import build

import voxkern
from voxkern.bench import accuracy
from voxkern.conv import forward
from voxkern.runtime import trace


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with voxkern.backend("triton"):
        yield


def compiled(model, **options):
    twin = copy.deepcopy(model)
    twin.compile(backend="voxkern", fullgraph=True, **options)
    return twin


def assert_same_step(stock, fast, input):
    with trace.record() as calls:
        found = step(fast, input)
    assert accuracy.measure(found, step(stock, input)).rms < 1e-4
    torch.testing.assert_close(fast.state_dict(), stock.state_dict())
    return {call.op for call in calls if call.backend == "triton"}


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        (unets.plain, {"conv3d", "conv_transpose3d", "instance_norm"}),
        (unets.tutorial, {"conv3d", "batch_norm"}),
        pytest.param(unets.segresnet, {"group_norm", "interpolate"}, marks=pytest.mark.gpu),
        pytest.param(unets.basic, {"max_pool3d"}, marks=pytest.mark.gpu),
        pytest.param(unets.mednext, {"group_norm"}, marks=pytest.mark.gpu),
    ],
)
def test_a_step_matches_stock(family, ops):
    stock = build(family)
    assert assert_same_step(stock, compiled(stock), randn(*SHAPE)) >= ops


def test_one_graph_serves_every_size():
    stock = build(unets.segresnet)
    fast = compiled(stock, dynamic=True)
    for stance, size in (("default", (8, 10, 12)), ("fail_on_recompile", (10, 8, 14))):
        with torch.compiler.set_stance(stance):
            assert assert_same_step(stock, fast, randn(2, 1, *size)) >= {"conv3d", "interpolate"}


class Checkpointed(nn.Sequential):
    def forward(self, input):
        return checkpoint(self[1], self[0](input), use_reentrant=False).view(2, -1)


def test_a_checkpoint_runs_on_our_kernels():
    block = nn.Sequential(nn.Conv3d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
    stock = Checkpointed(nn.Conv3d(1, 8, 1), block).to(DEVICE)
    assert "group_norm" in assert_same_step(stock, compiled(stock), randn(*SHAPE))


def test_inductor_knows_every_op_beforehand():
    """Otherwise a deep network takes hours to compile."""
    from torch._inductor.lowering import lowerings

    import voxkern.capture.backend  # noqa: F401

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("voxkern::")]
    known = {op.name() for op in lowerings if isinstance(op, torch._ops.OpOverload)}
    assert known >= set(names) > {"voxkern::interpolate"}


@torch.no_grad()
def test_inference_with_an_accelerated_model():
    stock, input = build(unets.monai_blocks).eval(), randn(*SHAPE)
    fast = compiled(voxkern.accelerate(copy.deepcopy(stock)))
    with trace.record() as calls:
        torch.testing.assert_close(
            fast(input), stock(input), check_stride=True, rtol=1e-4, atol=1e-4
        )
    assert [call.op for call in calls] == ["conv3d", "batch_norm", "conv_transpose3d", "group_norm"]


@pytest.mark.filterwarnings("ignore:Dynamo detected")
@pytest.mark.parametrize("prepare", [copy.deepcopy, voxkern.accelerate])
def test_a_monai_tensor_goes_in_and_comes_out(prepare):
    stock, input = nn.Conv3d(8, 8, 1).to(DEVICE), MetaTensor(randn(2, 8, 2, 3, 4))
    fast = torch.compile(prepare(copy.deepcopy(stock)), backend="voxkern")
    with voxkern.backend("triton"), mock.patch.object(forward, "_run", wraps=forward._run) as run:
        results = [model(input) for model in (stock, fast)]
    assert (type(results[1]), run.call_count) == (MetaTensor, 1)
    torch.testing.assert_close(*(result.as_tensor() for result in results))
    gradients = torch.autograd.grad(sum(results).sum(), [stock.weight, fast.weight])
    torch.testing.assert_close(*gradients)


def test_under_inductor_the_convolutions_are_ours_and_channels_last():
    stock = Checkpointed(nn.Conv3d(8, 8, 1), nn.Conv3d(8, 8, 3, padding=1)).to(DEVICE)
    fast = voxkern.accelerate(copy.deepcopy(stock))
    fast.compile(fullgraph=True)
    with mock.patch.object(forward, "_run", side_effect=forward._run) as run:
        assert_same_step(stock, fast, randn(2, 8, 2, 3, 4))
    assert {call.args[0][0].stride(1) for call in run.call_args_list} == {1}


@pytest.mark.gpu
def test_cuda_graphs_give_the_bits_of_plain_launches():
    stock = build(unets.residual)
    plain, graphed = compiled(stock), compiled(stock, mode="reduce-overhead")
    run = torch.autocast(DEVICE, F16)(lambda model, input: model(input))
    skips = counters["inductor"]["cudagraph_skips"]
    with voxkern.backend("auto"):
        for _ in range(4):
            input = randn(2, 1, 16, 32, 32)
            assert torch.equal(step(graphed, input, run), step(plain, input, run))
    assert counters["inductor"]["cudagraph_skips"] == skips


def train_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.backends.cudnn.allow_tf32 = False
    model, input = torch.load(folder / "job.pt", weights_only=False)
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1024  # so that Dynamo splits the graph
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    with voxkern.backend("triton"), trace.record() as calls:
        step(torch.compile(parallel, backend="voxkern"), input[rank : rank + 1])
    assert {call.op for call in calls} >= {"conv3d", "instance_norm"}
    torch.save(gradients_of(model), folder / f"{rank}.pt")
    leave_the_group()


def test_two_processes_average_their_gradients(tmp_path):
    stock, input = build(unets.plain), randn(*SHAPE)
    torch.save((stock, input), tmp_path / "job.pt")
    torch.multiprocessing.spawn(train_one_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    assert accuracy.measure(first, step(stock, input)).rms < 1e-4
