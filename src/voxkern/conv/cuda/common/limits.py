"""The limits that our CUDA kernels share. Those of one kernel are in its own module."""

import math

from voxkern.conv.operands import MAX_GAP_BYTES_BESIDE_SPLITS, gap_bytes
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.runtime.launch import MAX_COUNT
from voxkern.runtime.tensor_meta import ceil_div

_MAX_SPAN_BYTES = 2**40 - 16  # the longest stride that TMA takes


def unsupported_size(problem: Problem | WgradProblem) -> str | None:
    """Addresses have 64 bits, but TMA's coordinates and the kernels' counters are `int`s."""
    volume = problem.as_volume()
    weight, params = volume.weight, volume.params
    if isinstance(volume, WgradProblem):
        tensors = [volume.input, volume.gradient]
    else:
        tensors = [volume.input._replace(shape=volume.joined_shape), volume.output()]
        tensors += [volume.shuffled_output()] if volume.shuffle else []
        tensors += [volume.earlier] if volume.earlier else []
    padding = max(abs(before) + abs(after) for before, after in params.padding)
    counts = [weight.span, weight.numel * params.phases, *params.stride, *params.in_dilation]
    counts += params.dilation
    for tensor in tensors:
        images, channels, *size = tensor.shape
        pixels = images * math.prod(size)
        counts += pixels, channels, max(size) + padding
        copied = pixels * ceil_div(channels, tensor.vector) * tensor.vector
        if max(tensor.span, copied) * tensor.dtype.itemsize > _MAX_SPAN_BYTES:
            return "takes only tensors that span less than 1 TiB"
    if max(counts) > MAX_COUNT:
        return f"counts pixels, weights and strides in 32 bits, and {max(counts):,} is too many"
    return None


def unsupported_halo_wgrad(problem: WgradProblem) -> str | None:
    (_, in_channels, *size), params = problem.weight.as_volume().shape, problem.params
    if size not in ([1, 3, 3], [3, 3, 3]) or max(params.dilation) > 1 or problem.dtype.itemsize > 2:
        return "takes only undilated 3x3 filters, in the 16 bits that it can transpose"
    gaps = sum(gap_bytes(operand.shape, operand.dtype) for operand in problem[:2])
    if gaps > MAX_GAP_BYTES_BESIDE_SPLITS or (params.groups > 1 and in_channels % 8):
        return "takes this layer only with channels in multiples of 8"
    if min(problem.read_size) <= 0:
        return "takes no layer that reads only its padding"
    return unsupported_size(problem)


def unsupported_type(problem: Problem) -> str | None:
    """Tensor cores cannot multiply float32 exactly."""
    exact = problem.dtype.itemsize == 4 and not problem.tf32
    return "takes float32 only where PyTorch allows TF32" if exact else None
