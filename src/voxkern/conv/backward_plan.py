"""Which backend computes each gradient of a convolution. Ours share one pipeline."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxkern.conv import product
from voxkern.conv.arguments import Window
from voxkern.conv.plan import CONTIGUOUS_HEAD, Plan, is_contiguous_head, plan
from voxkern.conv.problem import FEW_FLOPS, Problem, WeightProblem, is_head
from voxkern.reduce.problem import Problem as Reduction
from voxkern.runtime.backend import LeftToTorch, Refusal
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.routing import device_obstacle


class Backward(NamedTuple):
    """The backward pass of a convolution that is padded with zeros, and does not upsample."""

    gradient: Layout  # of the output
    input: Layout  # of the gradient's type
    weight: Layout
    window: Window
    dtypes: tuple[torch.dtype | None, ...]  # of the input's, weight's and bias's, where wanted
    tf32: bool = False
    added: Layout | None = None  # the input's gradient from its other readers

    @property
    def is_channels_last(self) -> bool:
        """The input's gradient."""
        return self.input.looks_channels_last() or self.weight.looks_channels_last()

    def results(self) -> list[Layout | None]:
        """The weight's lies as the weight does, which spares autograd and DDP a copy."""
        formats = self.is_channels_last, self.weight.looks_channels_last(), False
        shapes = self.input.shape, self.weight.shape, self.gradient.shape[1:2]
        return [
            None if dtype is None else Layout.dense(shape, dtype, channels_last=last)
            for shape, dtype, last in zip(shapes, self.dtypes, formats, strict=True)
        ]

    @property
    def adjoint(self) -> Window:
        sizes = (layout.shape[2:] for layout in (self.weight, self.input, self.gradient))
        return self.window.adjoint(*sizes)


class BackwardPlan(NamedTuple):
    pipeline: Pipeline  # from gradient, input and weight to the results of the parts that are ours
    parts: Sequence[Plan | None]  # for the input, the weight and the bias, which may share one
    adds: bool = False  # the pipeline also takes `added`, and its kernel adds that


def plan_backward(problem: Backward, device: Device, backend: str) -> BackwardPlan:
    pipeline = Pipeline(backend, problem.gradient, problem.input, problem.weight)
    empty = problem.gradient.numel == 0 or problem.input.numel == 0
    if reason := "the result is empty" if empty else device_obstacle(device, backend):
        return BackwardPlan(
            pipeline, [LeftToTorch(reason) if dtype else None for dtype in problem.dtypes]
        )
    from voxkern.permute.plan import copy_launch

    gradient, input, weight = pipeline.inputs
    dense = Layout.dense(problem.gradient.shape, problem.gradient.dtype, channels_last=True)
    parts = _is_worth_one_copy(problem) and _plan_parts(
        problem._replace(gradient=dense), device, backend
    )
    if parts and all(isinstance(part, Pipeline) for part in parts[:2]):
        source, gradient = gradient, pipeline.scratch(dense)
        pipeline.add(copy_launch(dense, source.layout), gradient, source)
    else:
        parts = _plan_parts(problem, device, backend)

    of_input = [gradient, weight]
    if problem.added and isinstance(parts[0], Pipeline):
        adding = _plan_input(problem._replace(gradient=gradient.layout), device, backend, True)
        # A pass costs less than a change to a kernel that suits the layer less.
        if isinstance(adding, Pipeline) and adding.family == parts[0].family:
            parts[0] = adding
            of_input += None, None, pipeline.add_input(problem.added)

    pixels = (gradient, input) if problem.window.transposed else (input, gradient)
    operands = of_input, pixels, (gradient,)
    # A pipeline that serves both the weight and the bias runs once, on the weight's operands.
    ours = {part: operands[parts.index(part)] for part in parts if isinstance(part, Pipeline)}
    outputs = {part: list(map(pipeline.output, part.outputs)) for part in ours}
    for part in reversed(ours):  # the input's gradient last, so that its reader finds it in L2
        pipeline.include(part, *ours[part], outputs=outputs[part])
    return BackwardPlan(pipeline, parts, adds=len(of_input) > 2)


def _plan_parts(problem: Backward, device: Device, backend: str) -> list[Plan | None]:
    from voxkern.reduce.plan import plan as plan_reduction

    of_input, of_weight, of_bias = problem.results()
    parts: list[Any] = [
        of_input and _plan_input(problem, device, backend),
        of_weight and _plan_weight(problem, of_weight, device, backend),
    ]
    if not of_bias:
        return [*parts, None]
    if of_weight and getattr(parts[1], "family", "") == "weight_gemm":
        from voxkern.conv.portable import weight_gradient

        layer, transposed = _weight_problem(problem, of_weight), problem.window.transposed
        if weight_gradient.can_total(layer, of_input=transposed):
            both = weight_gradient.plan(layer, device, total=of_bias, of_input=transposed)
            return [parts[0], both, both]
    summed = (0, *range(2, len(problem.gradient.shape)))
    reduction = Reduction("sum", problem.gradient, summed, False, of_bias.dtype)
    return [*parts, plan_reduction(reduction, device)]


def _is_worth_one_copy(problem: Backward) -> bool:
    """Otherwise both kernels would make their own, of a gradient that they cannot read."""
    gradient = problem.gradient
    whole_vectors = gradient.shape[1] % gradient.vector == 0
    return all(problem.dtypes[:2]) and whole_vectors and not gradient.has_channel_vectors()


def _plan_input(problem: Backward, device: Device, backend: str, adds: bool = False) -> Plan:
    if backend == "auto" and _is_product(problem):
        return product.AS_PRODUCT
    operands = problem.gradient, problem.weight, None, problem.adjoint
    dtype, added = problem.dtypes[0] or problem.input.dtype, problem.added if adds else None
    adjoint = Problem(*operands, dtype, problem.tf32, problem.is_channels_last, residual=added)
    try:
        return plan(adjoint, device, backend)
    except Refusal:  # Hopper took the forward pass, and that call cannot fail now
        return plan(adjoint, device, "triton")


def _plan_weight(problem: Backward, result: Layout, device: Device, backend: str) -> Plan:
    chosen = plan_weight(_weight_problem(problem, result), device, backend)
    return product.AS_PRODUCT if type(chosen) is LeftToTorch and _is_product(problem) else chosen


def _is_product(problem: Backward) -> bool:
    operands = problem.input, problem.weight, None, problem.window
    return product.suits(Problem(*operands, problem.gradient.dtype))


def _weight_problem(problem: Backward, result: Layout) -> WeightProblem:
    """A transposed layer's weight is that of its adjoint, whose input and output are swapped."""
    if problem.window.transposed:
        return WeightProblem(problem.gradient, problem.input, result, problem.adjoint, problem.tf32)
    return WeightProblem(problem.input, problem.gradient, result, problem.window, problem.tf32)


def plan_weight(problem: WeightProblem, device: Device, backend: str) -> Plan:
    from voxkern.conv.portable import few_channels_plan as few_channels
    from voxkern.conv.portable import weight_gradient as portable

    if backend == "auto" and is_contiguous_head(problem.result, problem.input, problem.window):
        return CONTIGUOUS_HEAD
    if backend != "hopper" and few_channels.takes(problem.result, problem.gradient, problem.window):
        return few_channels.plan_weight(problem, device)
    if backend != "triton" and not device.no_hopper:
        from voxkern.conv.hopper import plan as hopper

        if chosen := hopper.plan_weight(problem, device, backend):
            return chosen
    if backend == "auto" and not _suits_triton(problem):
        return LeftToTorch("cuDNN's weight gradient is likely to be faster on this layer")
    return portable.plan(problem, device)


def _suits_triton(problem: WeightProblem) -> bool:
    """Layers too thin for cuDNN's tiles, or small ones whose result PyTorch would convert."""
    out_channels, in_channels, *size = problem.result.shape
    window, thinner = problem.window, min(in_channels, out_channels)
    terms = in_channels * math.prod(size)
    stem = in_channels <= 4 and terms <= 64
    head = is_head(out_channels, in_channels) and terms == in_channels
    thin = thinner <= 32 or (thinner <= 64 and terms <= 512)
    suits = (
        thin
        or (window.skips_or_tiles(size) and in_channels <= 128)
        or (not problem.suits_cudnn and problem.flops <= FEW_FLOPS)
    )
    vectors = in_channels % 8 == 0 and out_channels % 8 == 0
    narrow = problem.gradient.dtype.itemsize == 2 and window.groups == 1
    return narrow and (stem or head or (vectors and suits))
