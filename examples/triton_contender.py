"""A plain implicit-GEMM conv3d in Triton, as a contender. From the repository's root:

voxkern bench conv-small --op conv3d --contender examples.triton_contender:conv3d
"""

import triton
import triton.language as tl
from torch import Tensor

Sizes = tuple[int, ...]


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """PyTorch's arguments, by position. A case that it does not take is reported as refused."""
    if groups > 1 or max(stride + dilation) > 1 or input.requires_grad or input.numel() >= 2**31:
        raise NotImplementedError("only the forward pass of small dense layers, at stride 1")
    axes = zip(input.shape[2:], padding, weight.shape[2:], strict=True)
    size = tuple(extent + 2 * pad - taps + 1 for extent, pad, taps in axes)
    output = input.new_empty(input.shape[0], *size, weight.shape[0])
    pixels = output[..., 0].numel()
    _convolve[triton.cdiv(pixels, 128), triton.cdiv(weight.shape[0], 32)](
        *(output, input, weight, pixels, size, padding),
        *(tuple(input.shape), input.stride(), tuple(weight.shape), weight.stride()),
    )
    return (output if bias is None else output.add_(bias)).movedim(-1, 1)


@triton.jit
def _convolve(  # type: ignore[no-untyped-def]
    output, input, weight, pixels, size, padding, shape, steps, filters, filter_steps
):
    pixel = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    out = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    row, plane = pixel // size[2], pixel // (size[2] * size[1])
    sums = tl.zeros((128, 32), tl.float32)
    for tap in range(filters[2] * filters[3] * filters[4]):
        k, j, i = tap // (filters[4] * filters[3]), tap // filters[4] % filters[3], tap % filters[4]
        z = plane % size[0] + k - padding[0]
        y = row % size[1] + j - padding[1]
        x = pixel % size[2] + i - padding[2]
        inside = (pixel < pixels) & (z >= 0) & (y >= 0) & (x >= 0)
        inside &= (z < shape[2]) & (y < shape[3]) & (x < shape[4])
        source = input + plane // size[0] * steps[0] + z * steps[2] + y * steps[3] + x * steps[4]
        taps = weight + out * filter_steps[0]
        taps += k * filter_steps[2] + j * filter_steps[3] + i * filter_steps[4]
        for first in range(0, shape[1], 32):
            across, down = first + tl.arange(0, 32)[None, :], first + tl.arange(0, 32)[:, None]
            left = tl.load(source + across * steps[1], inside & (across < shape[1]), 0.0)
            right = tl.load(
                taps + down * filter_steps[1], (out < filters[0]) & (down < shape[1]), 0.0
            )
            # Triton's interpreter, which checks this with no GPU, cannot multiply bf16.
            sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums)
    place = output + pixel.to(tl.int64) * filters[0] + out
    tl.store(place, sums, (pixel < pixels) & (out < filters[0]))
