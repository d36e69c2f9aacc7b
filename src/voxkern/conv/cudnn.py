"""PyTorch's own convolution as a candidate: cuDNN in its default mode, and the ops around it.

reference.py runs it. On a GPU with no cuDNN, this stands for the vendor's library.
"""

import math
from collections.abc import Iterator

from voxkern.conv.cost import Cost, Gemm, Pass, gemm_regime
from voxkern.conv.params import ConvParams
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.backend import Fallback
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div

_K_STEP_BYTES = 64  # it pads each tap's channels to this


def unsupported(problem: Problem | WgradProblem, gpu: GpuSpec) -> None:
    return None


def cost(problem: Problem | WgradProblem, gpu: GpuSpec) -> Cost:
    params, phases = problem.params, math.prod(problem.params.in_dilation)
    if isinstance(problem, WgradProblem):
        kind, weight, output = "wgrad", problem.weight, problem.gradient
    else:
        kind = "dgrad" * (phases > 1)
        weight, output = problem.untransposed().weight, problem.output()
    outputs, inputs, pixels = weight.shape[0], weight.shape[1], output.numel // weight.shape[0]
    outputs, k = outputs // params.groups, math.prod(weight.shape[2:]) * _padded(inputs, problem)
    passes = *torch_passes(problem), *_layout_changes(problem, output)

    if params.groups > 1 and (regime := _grouped_regime(problem, inputs)):
        compute = problem.flops / gpu.fma_flops / gpu.sms
        passes = tuple(each for each in passes if each[0] != "cudnn_copy" or regime != "native")
        return Cost("cudnn", compute, f"{'wgrad' * (kind == 'wgrad')} {regime}".strip(), passes)
    if kind == "wgrad":
        compute = Gemm(k, outputs, pixels, params.groups).library_cycles(problem, gpu, 128)
    else:
        gemm = Gemm(ceil_div(pixels, phases), outputs, k / phases, params.groups * phases)
        compute = gemm.library_cycles(problem, gpu, 1)
    regime = gemm_regime(problem, has_vectors=True) or _regime(params, weight)
    return Cost("cudnn", compute, f"{kind} {regime}".strip(), passes)


def _grouped_regime(problem: Problem | WgradProblem, inputs: int) -> str | None:
    """PyTorch has a native kernel for contiguous depthwise layers that are not transposed. cuDNN
    has tuned ones for a few other small groups, and is tens of times slower on the rest.
    """
    params, last = problem.params, problem.input.looks_channels_last()
    if isinstance(problem, Problem) and problem.is_dgrad:  # the layer's input is the result here
        last = problem.is_channels_last
    is_depthwise = problem.weight.shape[1] == 1 and not problem.is_transposed
    if is_depthwise and not (last or problem.weight.looks_channels_last()):
        return "native"
    if inputs >= 16:  # such groups run as GEMMs
        return None
    plain = len(params.stride) == 2 and max(*params.dilation, *params.in_dilation) == 1
    is_tuned = plain and last and problem.dtype.itemsize == 2 and inputs in (1, 4, 8)
    return "grouped tuned" if is_tuned else "grouped slow"


def _regime(params: ConvParams, weight: TensorMeta) -> str:
    """Outside wide layers with square filters, cuDNN's default choice is often a poor one."""
    out_channels, in_channels, *size = weight.shape
    is_thin = min(in_channels, out_channels // params.groups) < 64
    is_oblong = size[-1] < size[0]
    if is_thin or is_oblong or max(params.dilation) > 1:
        return "thin 1x1" if is_thin and max(size) == 1 else "erratic"
    return "strided" if max(params.stride) > 1 else "1x1" * (max(size) == 1)


def launches(problem: Problem | WgradProblem, gpu: GpuSpec) -> Fallback:
    return Fallback("cuDNN runs it")


def torch_passes(problem: Problem | WgradProblem) -> Iterator[Pass]:
    """The ops that PyTorch runs beside a library's kernel, for what ours fuse."""
    params, itemsize = problem.params, problem.dtype.itemsize
    for operand in (problem.input, problem.weight):
        if operand.dtype != problem.dtype:
            yield "torch_op", operand.nbytes + operand.numel * itemsize
    input = problem.input.numel * itemsize
    if params.needs_padded_copy and not params.transposed:
        yield "torch_pad", 2 * input * params.phases
    if isinstance(problem, WgradProblem):
        return
    if problem.earlier:
        yield "torch_op", 2 * math.prod(problem.joined_shape) * itemsize
    if params.phases > 1:
        yield "torch_op", input * (1 + params.phases)
    output, activates = problem.output().nbytes, problem.activation != IDENTITY
    for fused in (problem.gain, problem.shift, problem.shuffle, problem.rms_norm):
        if fused:
            yield "torch_broadcast", 2 * output
    if problem.residual or activates:
        yield "torch_op", (3 * bool(problem.residual) + 2 * activates) * output


def _layout_changes(problem: Problem | WgradProblem, output: TensorMeta) -> Iterator[Pass]:
    """Tensor cores take channels-last operands, in whole vectors. cuDNN copies any others."""
    params = problem.params
    pointwise = max(*problem.weight.shape[2:], *params.stride, *params.in_dilation) == 1
    for operand in (problem.input, problem.weight, output):
        is_last = operand.is_dense(channels_last=True)
        if not (pointwise or is_last) or (is_last and operand.shape[1] % 8 and not pointwise):
            yield "cudnn_copy", 2 * operand.numel * problem.dtype.itemsize
    if isinstance(problem, Problem) and problem.bias:
        yield "torch_broadcast", 2 * output.nbytes


def _padded(channels: int, problem: Problem | WgradProblem) -> int:
    step = 8 if channels <= 8 else _K_STEP_BYTES // problem.dtype.itemsize
    return ceil_div(channels, step) * step
