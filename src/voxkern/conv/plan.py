"""Which backend runs a problem. A plan is a pure function of problem, device and backend."""

import math

from voxkern.conv import product
from voxkern.conv.arguments import Window
from voxkern.conv.problem import FEW_FLOPS, Problem, is_head, is_ready
from voxkern.runtime.backend import LeftToTorch, decline
from voxkern.runtime.device import Device
from voxkern.runtime.layout import VECTOR_BYTES, Layout
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.routing import device_obstacle

Plan = Pipeline | LeftToTorch

CONTIGUOUS_HEAD = LeftToTorch("we are no faster on a 1x1 head that needs a change of layout")


def plan(problem: Problem, device: Device, backend: str) -> Plan:
    if problem.output().numel == 0 or problem.input.numel == 0:
        return LeftToTorch("the result is empty, so no kernel runs")
    if reason := device_obstacle(device, backend):
        return decline(backend, reason)

    if problem.joins_channels and not _joins_whole_vectors(problem):
        return LeftToTorch("we read a cat of channels in place only as whole vectors, ungrouped")
    if problem.rms_norm is not None:  # without the Hopper kernel, the caller runs the norm apart
        if backend == "triton":
            return LeftToTorch("no fused norm")
        return _plan_hopper(problem, device, "auto")

    features = problem.output() if problem.window.transposed else problem.input
    if backend == "auto" and is_contiguous_head(problem.weight, features, problem.window):
        return CONTIGUOUS_HEAD
    # Backends are imported on first use: Triton and cuda-bindings may be missing, and are slow.
    from voxkern.conv.operands import after_flipping
    from voxkern.conv.portable import few_channels_plan as few_channels

    simple = backend != "hopper" and not (problem.earlier or problem.gain or problem.shuffle)
    if simple and few_channels.takes(problem.weight, problem.output(), problem.window):
        return after_flipping(problem, few_channels.plan(problem.ordinary()))
    if backend != "triton":
        chosen = _plan_hopper(problem, device, backend)
        if isinstance(chosen, Pipeline):
            return chosen
        if backend == "hopper":
            return decline(backend, chosen.reason)
        if not _suits_triton(problem):
            return product.AS_PRODUCT if product.suits(problem) else chosen
    from voxkern.conv.portable import plan as portable
    from voxkern.conv.portable import transposed

    planner = transposed.plan if max(problem.window.spread) > 1 else portable.plan
    return after_flipping(problem, planner(problem.ordinary(), device))


def _joins_whole_vectors(problem: Problem) -> bool:
    parts = problem.earlier_size, problem.input.shape[1]
    whole = not any(channels * problem.dtype.itemsize % VECTOR_BYTES for channels in parts)
    return whole and problem.window.groups == 1 and not problem.window.transposed


def _plan_hopper(problem: Problem, device: Device, backend: str) -> Plan:
    if device.no_hopper:
        return LeftToTorch(device.no_hopper)
    from voxkern.conv.hopper import plan as hopper

    return hopper.plan(problem, device, backend)


def is_contiguous_head(weight: Layout, features: Layout, window: Window) -> bool:
    """A 1x1 layer to a few channels, whose input or its gradient we would have to transpose."""
    out_channels, in_channels, *size = weight.shape
    pointwise = max(*size, *window.stride, *window.spread, window.groups) == 1
    return pointwise and out_channels <= 4 < in_channels and features.strides[1] > 1


def _suits_triton(problem: Problem) -> bool:
    """On whole vectors cuDNN's best kernel is a little faster, but not by what PyTorch adds."""
    out_channels, in_channels, *filter_size = problem.ordinary().weight.shape
    taps, narrow = math.prod(filter_size), problem.dtype.itemsize == 2
    if problem.window.groups > 1:
        return False
    if in_channels % 8 == 0 and (narrow or problem.tf32) and _saves_long_passes(problem):
        return True
    if in_channels % 8 == 0 and out_channels % 8 == 0:
        return narrow and _suits_whole_vectors(problem)
    # What Hopper's stems and heads leave. cuDNN pads their channels.
    stem = in_channels <= 4 and in_channels * taps <= 512 and out_channels <= 128
    head = taps == 1 and (is_head(out_channels, in_channels) or is_head(in_channels, out_channels))
    return narrow and (stem or head) and not (taps > 1 and product.suits(problem))


def _saves_long_passes(problem: Problem) -> bool:
    """With few outputs the fused passes are short, and too few programs share the sums."""
    copies = problem.window.phases > 1 or any(problem.window.replicate)
    return problem.is_fused and (copies or problem.output().numel >= 2**20)


def _suits_whole_vectors(problem: Problem) -> bool:
    window, outputs = problem.window, problem.output().numel
    out_channels, in_channels, *size = problem.ordinary().weight.shape
    strided = max(window.stride + window.spread) > 1
    if not strided and max(size[-2:]) == 1:
        return False  # a matrix product, at which Hopper or cuBLAS is faster
    # cuDNN's tiles are too wide for these, and its default choice is at times several times slower.
    thin = max(out_channels, in_channels) <= 32 or (problem.is_transposed and out_channels <= 32)
    sparse = window.skips_or_tiles(size) and out_channels <= 128
    terms = problem.flops / (2 * outputs)
    short = terms <= 2048 or (terms <= 8192 and outputs >= 2**20)
    saves_a_pass = bool(problem.bias) and problem.is_channels_last and short
    saves_launches = not is_ready(problem.weight, problem.dtype) and problem.flops <= FEW_FLOPS
    return thin or sparse or saves_a_pass or (strided and saves_launches)
