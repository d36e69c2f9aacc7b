"""Which backend runs a problem. A plan is a pure function of problem, device and backend."""

import math

from voxkern.conv.problem import Problem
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

    if problem.window.transposed:
        return _plan_transposed(problem, device, backend)
    if problem.rms_eps is not None:  # without the Hopper kernel, the caller runs the norm apart
        bias = problem.bias or problem.input._replace(dtype=problem.dtype)
        fits = backend != "triton" and (problem.gain or bias).dtype == bias.dtype
        return _plan_hopper(problem, device, "auto") if fits else LeftToTorch("no fused norm")
    if backend != "triton":
        attempt = _plan_hopper(problem, device, backend)
        if not (isinstance(attempt, LeftToTorch) and _suits_triton(problem)):
            return attempt
    # The backends are imported on first use: Triton and cuda-bindings may be missing, and are slow.
    from voxkern.conv.portable import plan as portable
    from voxkern.conv.portable import transposed

    planner = transposed.plan if max(problem.window.spread) > 1 else portable.plan
    return planner(problem, device)


def _plan_transposed(problem: Problem, device: Device, backend: str) -> Plan:
    """Rearrange the weight, and run the ordinary convolution that is left."""
    from voxkern.conv.operands import flipping_launch

    flipped = problem.flipped()
    rest = plan(flipped, device, backend)
    if isinstance(rest, LeftToTorch):
        return rest
    pipeline = Pipeline(rest.backend, *problem.operands)
    input, weight, *others = pipeline.inputs
    rearranged = pipeline.scratch(flipped.weight)
    launch = flipping_launch(flipped.weight, problem.weight, problem.window.groups)
    pipeline.add(launch, rearranged, weight)
    pipeline.include(rest, input, rearranged, *others)
    pipeline.kernel = rest.kernel
    return pipeline


def _plan_hopper(problem: Problem, device: Device, backend: str) -> Plan:
    if device.no_hopper:
        return decline(backend, device.no_hopper)
    from voxkern.conv.hopper import plan as hopper

    if reason := hopper.obstacle(problem):
        return decline(backend, reason)
    if backend == "auto" and (reason := hopper.handicap(problem, device)):
        return LeftToTorch(reason)
    return hopper.plan(problem, device)


def _suits_triton(problem: Problem) -> bool:
    """Stems and 1x1 heads, whose few channels cuDNN pads, and layers that cost PyTorch more passes.

    On other layers cuDNN is the faster.
    """
    out_channels, in_channels, *filter_size = problem.weight.shape
    taps, narrow = math.prod(filter_size), problem.dtype.itemsize == 2
    stem = narrow and in_channels <= 4 and in_channels * taps <= 512 and out_channels <= 128
    head = narrow and out_channels <= 4 and in_channels % 8 == 0 and taps == 1
    # With few outputs those passes are short, and too few programs share the sums.
    copies = problem.window.phases > 1 or any(problem.window.replicate)
    fused = problem.is_fused and (copies or problem.output().numel >= 2**20)
    fused &= (narrow or problem.tf32) and in_channels % 8 == 0
    strided = narrow and max(*problem.window.stride, *problem.window.spread) > 1
    strided &= in_channels % 8 == 0 and out_channels % 8 == 0
    return problem.window.groups == 1 and (stem or head or fused or strided)
