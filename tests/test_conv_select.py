"""The selector: how well it chooses, and what it takes to add a kernel."""

import importlib
import re
import sys
from dataclasses import replace
from statistics import geometric_mean
from types import SimpleNamespace

import pytest
from support import F32, H100, OTHER_GPUS, PACKAGE, problem_of
from test_conv_plans import backward_of

from voxkern.conv import cudnn
from voxkern.conv import select as selector
from voxkern.conv.arguments import parse_transposed_params
from voxkern.conv.cost import Cost
from voxkern.conv.problem import RmsNorm
from voxkern.conv.select import Candidate, rank, select
from voxkern.runtime.activation import SILU
from voxkern.runtime.backend import Refusal
from voxkern.runtime.launch_plan import LaunchPlan

WIDE = problem_of((8, 256, 64, 64), (256, 256, 3, 3), padding=1)


@pytest.fixture
def costs(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE.parents[1] / "benchmarks")
    return importlib.import_module("costs")


def test_no_pinned_layer_gets_a_slower_kernel(costs):
    gpu, samples = costs.read(costs.SAMPLES)
    pinned = [sample for sample in samples if sample.is_pinned]
    assert len(pinned) > 800
    for problem, times, _ in pinned:
        chosen = rank(problem, gpu, "auto")[0][0].cost.kernel
        assert times[chosen] <= 1.02 * next(iter(times.values())), problem


def test_its_choices_are_near_the_fastest_in_the_published_times(costs):
    gpu, samples = costs.read(costs.SAMPLES)
    losses = costs.losses(gpu, samples[::4])
    assert len(losses) > 0.97 * len(samples[::4])  # the rest chose a kernel that was not timed
    assert geometric_mean(losses) < 1.04
    assert sum(loss > 1.5 for loss in losses) < 0.02 * len(losses)


def test_the_libraries_are_ranked_among_our_kernels():
    pointwise = problem_of((8, 256, 64, 64), (256, 256, 1, 1))
    offers, refusals = rank(pointwise, H100, "auto")
    kernels = {"halo_conv", "im2col_conv", "implicit_gemm", "cudnn", "cublas"}
    assert {offer.cost.kernel for offer in offers} == kernels
    assert [offer.cycles for offer in offers] == sorted(offer.cycles for offer in offers)
    assert "depthwise takes only grouped layers" in refusals


@pytest.mark.parametrize(("cycles", "wins"), [(1, True), (1e9, False)])
def test_a_new_kernel_is_one_module_and_one_line(cycles, wins, monkeypatch):
    plan = LaunchPlan("triton")
    module = SimpleNamespace(
        unsupported=lambda *_: None, cost=lambda *_: Cost("new", cycles), launches=lambda *_: plan
    )
    monkeypatch.setitem(sys.modules, "voxkern.conv.new", module)
    monkeypatch.setattr(selector, "FORWARD", (*selector.FORWARD, Candidate("triton", "new")))
    assert (select(WIDE, H100, "auto") is plan) == wins


def test_costs_follow_the_spec():
    slow = replace(H100, tensor_flops=H100.tensor_flops / 8)
    usual, slower = (rank(WIDE, gpu, "triton")[0][0].cycles for gpu in (H100, slow))
    assert slower > 4 * usual


def test_a_fallback_gives_both_times():
    exact = problem_of((8, 256, 64, 64), (256, 256, 3, 3), F32, bias=False)
    reason = select(exact, H100, "auto").reason
    theirs, ours = re.fullmatch(r"cuDNN should take (\d+) us, and \w+ (\d+)", reason).groups()
    assert int(theirs) < int(ours)


def test_a_forced_backend_gives_each_kernels_reason():
    with pytest.raises(Refusal, match=r"halo_conv takes float32 only .*; im2col_conv takes"):
        select(WIDE._replace(dtype=F32), H100, "hopper")


@pytest.mark.parametrize("gpu", OTHER_GPUS, ids=lambda gpu: gpu.architecture)
@pytest.mark.parametrize("taps", [7, 31])
def test_pytorchs_depthwise_kernel_beats_a_gemm_of_one_channel(taps, gpu):
    layer = problem_of((32, 96, 56, 56), (96, 1, taps, taps), last=False, groups=96, padding="same")
    assert "cuDNN should take" in select(layer, replace(gpu, no_ampere="absent"), "auto").reason


def test_a_candidate_with_too_large_a_grid_leaves_the_layer_to_another():
    layer = problem_of((70000, 2000, 33, 33, 33), (24000, 2, 33, 33, 33), stride=33, groups=1000)
    offers, refusals = rank(backward_of(layer).dgrad(layer.dtype), H100, "auto")
    assert offers
    assert any("thread blocks" in reason for reason in refusals)


@pytest.mark.parametrize("fused", [{"activation": SILU}, {"gain": WIDE.bias}, {"shuffle": (2, 2)}])
def test_no_kernel_for_transposed_strides_ignores_a_fusion(fused):
    dgrad = backward_of(problem_of((2, 32, 64, 64), (32, 32, 2, 2), stride=2)).dgrad(WIDE.dtype)
    kernels = {offer.cost.kernel for offer in rank(dgrad._replace(**fused), H100, "auto")[0]}
    assert len(rank(dgrad, H100, "auto")[0]) == 5
    assert kernels <= {"cudnn", "cublas"}


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_a_tf32_dgrad_copies_its_weight_once(backend):
    layer = problem_of((2, 64, 16, 16), (64, 64, 3, 3), F32, tf32=True)
    plan = select(backward_of(layer).dgrad(F32), H100, backend)
    (copy,) = (launch for launch, _ in plan.steps if launch.name == "copy_tiles")
    assert copy.arguments["ROUND_TO_TF32"]


@pytest.mark.parametrize(
    ("weight", "regime"), [((16, 1), "native"), ((128, 1), "native"), ((8, 2), "grouped slow")]
)
def test_every_pass_of_a_grouped_layer_agrees_on_pytorchs_kernel(weight, regime):
    layer = problem_of((2, 8 * weight[1], 32, 32), (*weight, 3, 3), last=False, groups=8)
    backward = backward_of(layer)
    passes = layer, backward.dgrad(layer.dtype), backward.wgrad(layer.weight, None)
    assert [cudnn.cost(each, H100).regime for each in passes] == [regime, regime, f"wgrad {regime}"]


@pytest.mark.parametrize("last", [False, True])
def test_a_depthwise_dgrad_is_priced_by_the_layout_of_the_layers_input(last):
    layers = [problem_of((2, 8, 32, 32), (8, 1, 3, 3), last=x, groups=8) for x in (False, True)]
    layer = layers[last]._replace(weight=layers[False].weight)
    backward = backward_of(layer)._replace(gradient=layers[not last].output())
    regime = cudnn.cost(backward.dgrad(layer.dtype), H100).regime
    assert regime == ("grouped tuned" if last else "native")


@pytest.mark.parametrize("inputs", [8, 16])
def test_no_pass_of_a_transposed_layer_is_priced_as_pytorchs_depthwise_kernel(inputs):
    layer = problem_of((2, inputs, 32, 32), (inputs, 1, 4, 4), last=False, bias=False)
    layer = layer._replace(params=parse_transposed_params((4, 4), 2, 1, 0, 8, 1))
    backward = backward_of(layer)
    passes = layer, backward.dgrad(layer.dtype), backward.wgrad(layer.weight, None)
    assert all(cudnn.cost(each, H100).regime.endswith("grouped slow") for each in passes)


def test_the_few_channels_kernel_refuses_too_large_a_grid():
    layer = problem_of((2**20, 1, 2**10, 2**10), (1, 1, 1, 1))
    assert any(re.match("few_channels .* blocks", each) for each in rank(layer, H100, "auto")[1])


def test_no_kernel_of_ours_takes_a_residual_beside_an_rms_norm():
    normed = problem_of((8, 96, 64, 64), (96, 96, 3, 3))._replace(rms_norm=RmsNorm(1e-6))
    assert rank(normed, H100, "hopper")[0]
    offers, _ = rank(normed._replace(residual=normed.output()), H100, "auto")
    assert [offer.cost.kernel for offer in offers] == ["cudnn"]
