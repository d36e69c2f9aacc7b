"""Attention for one rank's queries. PyTorch's kernels run it.

Only its memory-efficient kernel takes a head as wide as an autoencoder's. That gives each block 32
queries and all the keys, so a band's few queries would leave most of the GPU idle. The keys are
then dealt into parts, which run side by side as heads, and are weighted by their softmax's sums.
"""

import math

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from voxkern.fusion.fallback import in_layout
from voxkern.fusion.graph import Attention, Node
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.builtin import aten
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div

_WIDEST_FLASH_HEAD = 256
_BLOCK_QUERIES, _RESIDENT_BLOCKS = 32, 3  # the latter on one SM
_MIN_KEYS = 256  # in a part. Fewer gain little, as each part's result must be weighted.


def key_parts(node: Node, gpu: GpuSpec) -> int:
    """The most equal parts whose blocks all run at once."""
    (*heads, queries, features), keys = node.inputs[0].shape, node.inputs[1].shape[-2]
    has_kernel = node.settings.has_efficient_kernel and gpu.kind == "cuda"  # AMD's is another
    if not has_kernel or features <= _WIDEST_FLASH_HEAD:
        return 1
    blocks = math.prod(heads) * ceil_div(queries, _BLOCK_QUERIES)
    most = min(gpu.sms * _RESIDENT_BLOCKS // blocks, keys // _MIN_KEYS)
    return max((parts for parts in range(1, most + 1) if keys % parts == 0), default=1)


def attend(settings: Attention, parts: int, result: TensorMeta, *operands: Tensor) -> list[Tensor]:
    """The operands are contiguous."""
    scale, kernels, _ = settings
    with sdpa_kernel(list(kernels)), torch.autocast(operands[0].device.type, enabled=False):
        if parts > 1:
            return [in_layout(result, _in_parts(parts, scale, *operands))]
        return [in_layout(result, aten.scaled_dot_product_attention(*operands, scale=scale))]


def _in_parts(parts: int, scale: float | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The result in fp32. Key i goes to part i % parts: the kernel's layout is (token, head)."""
    queries, keys, values = (each.flatten(0, 1) for each in (query, key, value))
    repeated = queries[:, None].expand(-1, parts, -1, -1)
    dealt = (each.unflatten(1, (-1, parts)).transpose(1, 2) for each in (keys, values))
    results, padded, *_ = internals.efficient_attention(
        repeated, *dealt, attn_bias=None, compute_log_sumexp=True, scale=scale
    )
    log_sums = padded[..., : query.shape[2]]
    # Where all of a part's scores are -inf, the kernel reports a sum of one, and not of zero.
    # A true sum can be one too, so the score of the part's first key tells them apart.
    first_scores = keys[:, :parts] @ queries.mT
    log_sums.masked_fill_(first_scores.isinf() & (log_sums == 0), torch.finfo(torch.float32).min)
    summed: Tensor = (results * log_sums.softmax(1)[..., None]).sum(1)
    return summed.reshape(*query.shape[:-1], -1)
