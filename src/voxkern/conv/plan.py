"""Which backend runs a problem. A plan is a pure function of problem, device and backend."""

import math

from voxkern.conv import product
from voxkern.conv.problem import FEW_FLOPS, Problem, is_head
from voxkern.runtime.backend import LeftToTorch, decline
from voxkern.runtime.device import Device
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.routing import device_obstacle

Plan = Pipeline | LeftToTorch


def plan(problem: Problem, device: Device, backend: str) -> Plan:
    if problem.output().numel == 0 or problem.input.numel == 0:
        return LeftToTorch("the result is empty, so no kernel runs")
    if reason := device_obstacle(device, backend):
        return decline(backend, reason)

    if problem.rms_eps is not None:  # without the Hopper kernel, the caller runs the norm apart
        bias = problem.bias or problem.input._replace(dtype=problem.dtype)
        fits = backend != "triton" and (problem.gain or bias).dtype == bias.dtype
        return _plan_hopper(problem, device, "auto") if fits else LeftToTorch("no fused norm")

    direct = None if backend == "triton" else _plan_direct(problem, device, backend)
    if isinstance(direct, Pipeline):
        return direct

    weight = problem.weight
    repacks = weight.dtype != problem.dtype or not weight.is_dense(channels_last=True)
    ordinary = problem.ordinary()
    chosen = LeftToTorch("") if backend == "triton" else _plan_hopper(ordinary, device, backend)
    if isinstance(chosen, LeftToTorch):
        if backend == "auto" and product.suits(problem):
            return product.AS_PRODUCT
        if backend == "hopper" or (backend == "auto" and not _suits_triton(ordinary, repacks)):
            return decline(backend, (direct or chosen).reason)
        # Backends are imported on first use: Triton and cuda-bindings may be missing, and are slow.
        from voxkern.conv.portable import plan as portable
        from voxkern.conv.portable import transposed

        planner = transposed.plan if max(problem.window.spread) > 1 else portable.plan
        chosen = planner(ordinary, device)
    return _after_flipping(problem, chosen) if problem.window.transposed else chosen


def _after_flipping(problem: Problem, rest: Pipeline) -> Pipeline:
    """Rearrange a transposed problem's weight, and run the ordinary convolution that is left."""
    from voxkern.conv.operands import flipping_launch

    pipeline = Pipeline(rest.backend, *problem.operands)
    input, weight, *others = pipeline.inputs
    flipped = pipeline.scratch(problem.ordinary().weight)
    pipeline.add(
        flipping_launch(flipped.layout, weight.layout, problem.window.groups), flipped, weight
    )
    pipeline.include(rest, input, flipped, *others)
    pipeline.kernel = rest.kernel
    return pipeline


def _plan_direct(problem: Problem, device: Device, backend: str) -> Plan | None:
    if device.no_hopper:
        return None
    from voxkern.conv.hopper.direct import plan as direct

    return direct.plan(problem, device, backend)


def _plan_hopper(problem: Problem, device: Device, backend: str) -> Plan:
    if device.no_hopper:
        return LeftToTorch(device.no_hopper)
    from voxkern.conv.hopper import plan as hopper

    if reason := hopper.obstacle(problem):
        return LeftToTorch(reason)
    if backend == "auto" and (reason := hopper.handicap(problem, device)):
        return LeftToTorch(reason)
    return hopper.plan(problem, device)


def _suits_triton(problem: Problem, repacks: bool) -> bool:
    """Stems and 1x1 heads, whose few channels cuDNN pads, and layers that cost PyTorch more passes.

    On other layers cuDNN is the faster.
    """
    out_channels, in_channels, *filter_size = problem.weight.shape
    taps, narrow = math.prod(filter_size), problem.dtype.itemsize == 2
    stem = narrow and in_channels <= 4 and in_channels * taps <= 512 and out_channels <= 128
    # A head, or its input's gradient.
    head = (
        narrow
        and taps == 1
        and (is_head(out_channels, in_channels) or is_head(in_channels, out_channels))
    )
    # With few outputs those passes are short, and too few programs share the sums.
    copies = problem.window.phases > 1 or any(problem.window.replicate)
    fused = problem.is_fused and (copies or problem.output().numel >= 2**20)
    fused &= (narrow or problem.tf32) and in_channels % 8 == 0
    strided = (
        narrow
        and in_channels % 8 == 0
        and out_channels % 8 == 0
        and _suits_a_stride(problem, repacks)
    )
    return problem.window.groups == 1 and (stem or head or fused or strided)


def _suits_a_stride(problem: Problem, repacks: bool) -> bool:
    """cuDNN's kernel is a little faster on all but thin outputs, but PyTorch adds to its work."""
    output, spread = problem.output(), math.prod(problem.window.spread)
    terms = math.prod(problem.weight.shape[1:]) / spread
    thin = spread > 1 and output.shape[1] <= 32
    saves_a_pass = bool(problem.bias) and problem.is_channels_last and terms <= 2048
    saves_launches = repacks and 2 * output.numel * terms <= FEW_FLOPS
    return max(spread, *problem.window.stride) > 1 and (thin or saves_a_pass or saves_launches)
