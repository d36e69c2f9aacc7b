"""A convolution, an instance norm and an activation as one call, and one autograd node.

The kernels are those of the separate ops. What this saves is host time, for which the GPU waits
in all the small layers of a U-Net: the arguments are checked once, when they are first planned.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import reference as conv_reference
from voxkern.conv.arguments import Window, parse_window
from voxkern.conv.backward_plan import Backward as ConvBackward
from voxkern.conv.backward_plan import plan_backward as plan_conv_backward
from voxkern.conv.plan import plan as plan_conv
from voxkern.conv.problem import Problem as Conv
from voxkern.norm import reference as norm_reference
from voxkern.norm.problem import Backward as NormBackward
from voxkern.norm.problem import Norm, statistics_layout
from voxkern.norm.problem import Problem as Normalization
from voxkern.runtime import routing, trace
from voxkern.runtime.arguments import autocast_dtype
from voxkern.runtime.backend import LeftToTorch, current_backend
from voxkern.runtime.device import Device, describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprint, fingerprints
from voxkern.runtime.library import applier
from voxkern.runtime.nonlinearity import Nonlinearity
from voxkern.runtime.pipeline import Pipeline

# Of the result. A larger layer hides its host time, and as two nodes frees its memory sooner.
_MOST_ELEMENTS = 2**25


class _Plan(NamedTuple):
    forward: Pipeline  # gives the convolution's result, the output and the statistics
    conv: Conv
    norm: Norm
    affine: tuple[Layout | None, ...]
    device: Device
    backend: str
    backward: dict[Any, Pipeline | None]  # as they are met


def conv_norm_at_once(
    conv: Any, norm: Any, activation: Nonlinearity, input: Tensor
) -> Tensor | None:
    """For a recipe. None leaves the layers to the separate ops, with their errors and reports."""
    if trace.recording.calls is not None or routing.may_be_in_a_checkpoint():
        return None
    operands = input, conv.weight, conv.bias, norm.weight, norm.bias
    devices = tuple([operand.device for operand in operands if operand is not None])
    settings = (conv.stride, conv.padding, conv.dilation, conv.groups), norm.eps, activation
    context = autocast_dtype(input), current_backend(), devices
    plan = _cached_plan(fingerprints(operands), *settings, *context)
    if plan is None:
        return None
    if routing.needs_gradient(*operands):
        return _differentiable(*operands, plan)  # type: ignore[no-any-return]
    return plan.forward(*operands)[1]


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[Fingerprint | None],
    geometry: tuple[Any, Any, Any, int],
    eps: float,
    activation: Nonlinearity,
    autocast: torch.dtype | None,
    backend: str,
    devices: Sequence[torch.device],
) -> _Plan | None:
    from voxkern.norm.plan import plan as plan_norm  # imports Triton, which may be missing

    layouts: list[Any] = [key and Layout(*key) for key in operands]
    input, weight, bias, gain, shift = layouts
    if len(set(devices)) > 1 or not _are_usual(layouts, autocast):
        return None
    window = parse_window(weight.shape[2:], *geometry, "zeros")
    conv = Conv(input, weight, bias, window, input.dtype, channels_last=True)
    hidden, device = conv.output(), describe(devices[0])
    if not hidden.shape[0] * hidden.shape[1] < hidden.numel <= _MOST_ELEMENTS:
        return None
    convolving = plan_conv(conv, device, backend)
    if isinstance(convolving, LeftToTorch):
        return None

    norm = Norm("instance_norm", float(eps), activation)
    normalizing = Normalization(hidden, gain, shift, None, None, None, norm, hidden, True)
    pipeline = Pipeline(convolving.backend, *layouts)
    (result,) = pipeline.include(convolving, *pipeline.inputs[:3])
    pipeline.include(plan_norm(normalizing, device), result, *pipeline.inputs[3:])
    plan = _Plan(pipeline, conv, norm, (gain, shift), device, backend, {})
    return plan if _plan_backward(plan, hidden, input, (True, True, False, False, False)) else None


def _are_usual(layouts: Sequence[Any], autocast: torch.dtype | None) -> bool:
    """A 16-bit input that needs no cast, and parameters that suit it."""
    input, weight, *per_channel = layouts
    dtypes = {input.dtype, torch.float32} if autocast else {input.dtype}
    return (
        input.dtype.itemsize == 2
        and autocast in (None, input.dtype)
        and all(layout.dtype in dtypes for layout in layouts if layout)
        and all(layout[:2] == (weight.shape[:1], (1,)) for layout in per_channel if layout)
    )


def _plan_backward(
    plan: _Plan, gradient: Layout, input: Layout, needed: Sequence[bool]
) -> Pipeline | None:
    """It gives those that are wanted of: the hidden tensor, gain, shift, input, weight, bias."""
    from voxkern.norm.backward_plan import plan_backward as plan_norm_backward
    from voxkern.permute.plan import zeros_launch

    hidden, weight = plan.conv.output(), plan.conv.weight
    statistics = statistics_layout(plan.norm.op, hidden.shape)
    tensors = hidden, gradient, *plan.affine, None, None, statistics
    pipeline = Pipeline(plan.backend, *tensors, input, weight)
    wanted = needed[0] or needed[1], needed[3], needed[4]
    norm = plan_norm_backward(NormBackward._make([*tensors, plan.norm, wanted]), plan.device)
    results = pipeline.include(norm, *pipeline.inputs[:7])
    if wanted[0]:
        dtypes = input.dtype if needed[0] else None, weight.dtype if needed[1] else None, None
        problem = ConvBackward(results[0].layout, input, weight, plan.conv.window, dtypes)
        conv = plan_conv_backward(problem, plan.device, plan.backend)
        if any(isinstance(part, LeftToTorch) for part in conv.parts):
            return None
        pipeline.include(conv.pipeline, results[0], *pipeline.inputs[7:])
    if needed[2] and plan.conv.bias:  # the norm subtracts the bias again, so it has no effect
        of_bias = pipeline.output(plan.conv.bias._replace(aligned=True))
        pipeline.add(zeros_launch(of_bias.layout), of_bias)
    return pipeline


class _ConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        *operands, context.plan = arguments
        hidden, output, statistics = context.plan.forward(*operands)
        context.save_for_backward(*operands, hidden, statistics)
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan, needed = context.plan, context.needs_input_grad
        input, weight, bias, gain, shift, hidden, statistics = context.saved_tensors
        with torch._C.DisableTorchFunctionSubclass():  # a saved activation may stay as it lies
            pipeline = None
            if not routing.backward_needs_torch(gradient):
                key = fingerprint(gradient), fingerprint(input), needed
                if key not in plan.backward:
                    plan.backward[key] = _plan_backward(
                        plan, Layout(*key[0]), Layout(*key[1]), needed
                    )
                pipeline = plan.backward[key]
            if pipeline is None:
                operands = input, weight, bias, gain, shift
                return *_in_torch(gradient, operands, plan.conv.window, plan.norm), None

            found = pipeline(hidden, gradient, gain, shift, None, None, statistics, input, weight)
        results: list[Tensor | None] = [None] * len(needed)
        for operand in (2, 1, 0, 4, 3):  # from the pipeline's last output backwards
            if needed[operand]:
                results[operand] = found.pop()
        return tuple(results)


_differentiable = applier(_ConvNorm)


def _in_torch(
    gradient: Tensor, operands: Sequence[Tensor | None], window: Window, norm: Norm
) -> list[Tensor | None]:
    """By running PyTorch's ops in fp32. These gradients can be differentiated."""

    def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *affine: Any) -> Tensor:
        hidden = conv_reference.convolve(input, weight, bias, window, torch.float32)
        return norm_reference.normalize(
            norm, hidden, affine[0], affine[1], norm_reference.Running()
        )

    return norm_reference.differentiate(forward, operands, gradient)
