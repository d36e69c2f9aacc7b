"""Attention as a step of a program, for all the queries or one rank's. PyTorch's kernels run it.

Only its memory-efficient kernel takes a head as wide as an autoencoder's. That gives each block 32
queries and all the keys, so a band's few queries would leave most of the GPU idle. The keys are
then dealt into parts, which run side by side as heads, and are weighted by their softmax's sums.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from voxkern.fusion import attention_sum
from voxkern.fusion.fallback import in_layout
from voxkern.fusion.graph import Attention, Node
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div

_WIDEST_FLASH_HEAD = 256
_BLOCK_QUERIES, _RESIDENT_BLOCKS = 32, 3  # the latter on one SM
_MIN_KEYS = 256  # in a part. Fewer gain little, as each part's result must be weighted.


def key_parts(node: Node, gpu: GpuSpec) -> int:
    """The most equal parts whose blocks all run at once."""
    (*heads, queries, features), keys = node.inputs[0].shape, node.inputs[1].shape[-2]
    is_efficient = node.settings.kernel == SDPBackend.EFFICIENT_ATTENTION
    has_kernel = is_efficient and gpu.kind == "cuda"  # AMD's is another
    if not (node.settings.is_a_band and has_kernel) or features <= _WIDEST_FLASH_HEAD:
        return 1
    blocks = math.prod(heads) * ceil_div(queries, _BLOCK_QUERIES)
    most = min(gpu.sms * _RESIDENT_BLOCKS // blocks, keys // _MIN_KEYS)
    return max((parts for parts in range(1, most + 1) if keys % parts == 0), default=1)


def attend(settings: Attention, parts: int, result: TensorMeta, *operands: Tensor) -> list[Tensor]:
    """The operands and the result are contiguous."""
    with torch.autocast(operands[0].device.type, enabled=False):
        if parts > 1:
            return _in_parts(parts, settings.scale, result, *operands)
        output, *_ = _kernel(settings, operands[0])(*operands, scale=settings.scale)
        return [in_layout(result, output)]


def _kernel(settings: Attention, query: Tensor) -> Any:
    """PyTorch's op for the chosen kernel. The flags that chose it may have changed since."""
    if settings.kernel == SDPBackend.FLASH_ATTENTION:
        return internals.cpu_flash_attention if query.is_cpu else internals.flash_attention
    is_cudnn = settings.kernel == SDPBackend.CUDNN_ATTENTION
    op = internals.cudnn_attention if is_cudnn else internals.efficient_attention
    return functools.partial(op, attn_bias=None, compute_log_sumexp=False)


def _in_parts(
    parts: int, scale: float | None, result: TensorMeta, query: Tensor, key: Tensor, value: Tensor
) -> list[Tensor]:
    """Key i goes to part i % parts: the kernel's layout is (token, head)."""
    queries, keys, values = (each.flatten(0, 1) for each in (query, key, value))
    repeated = queries[:, None].expand(-1, parts, -1, -1)
    dealt = (each.unflatten(1, (-1, parts)).transpose(1, 2) for each in (keys, values))
    results, log_sums, *_ = internals.efficient_attention(
        repeated, *dealt, attn_bias=None, compute_log_sumexp=True, scale=scale
    )
    operands = [each.contiguous() for each in (results.transpose(1, 2), log_sums, queries, keys)]
    return attention_sum.plan(result, scale, *map(TensorMeta.of, operands))(*operands)
