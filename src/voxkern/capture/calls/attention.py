"""Attention in inference. PyTorch's kernels run it, but recording it has two uses.

Ranks that share a call each take their own queries. And a first call need not stop at it until all
earlier kernels are compiled, so later ones compile beside them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from voxkern.capture.calls.translation import (
    Computed,
    Known,
    OpCall,
    TensorArg,
    like_sample,
    require,
)
from voxkern.capture.placeholder import Placeholder
from voxkern.fusion.graph import Attention, Node, cast
from voxkern.runtime import attention_kernels
from voxkern.runtime.tensor_meta import TensorMeta

FUNCTION = F.scaled_dot_product_attention


def known_for(args: Sequence[Any], kwargs: Mapping[str, Any], is_shared: bool) -> Known | None:
    """A program takes contiguous operands. With several heads that costs transposes which stock
    does not make, so a lone GPU records only one head, of queries that are still to be computed.
    """
    query = args[0] if args else kwargs["query"]
    is_cheap = type(query) is Placeholder and query.shape[1:2] == (1,)
    return _KNOWN if is_shared or is_cheap else None


def _attention(
    call: OpCall,
    query: TensorArg,
    key: TensorArg,
    value: TensorArg,
    attn_mask: TensorArg | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Computed:
    is_plain = attn_mask is None and not (dropout_p or is_causal or enable_gqa)
    require(is_plain, "it has a mask, dropout or grouped heads")
    operands = query, key, value
    alike = len({each.shape[:-2] for each in operands}) == 1 and key.shape[:-1] == value.shape[:-1]
    require(alike and len(query.shape) == 4, "its shapes differ")
    require(all(each.meta.strides[-1] == 1 for each in operands), "its features are strided")

    def small(operand: TensorArg) -> Tensor:
        shape = (*operand.shape[:2], min(operand.shape[2], 8), operand.shape[3])
        layout = TensorMeta.ordered(shape, operand.meta.dtype, operand.meta.layout.inner_first())
        return layout.empty(call.device)

    sample = call.run(small)
    require(sample.numel() == TensorMeta.of_fake(sample).span, "PyTorch pads its result")
    inputs = [cast(each.node, sample.dtype) for each in operands]
    shape = (*query.shape[:-1], value.shape[-1])
    queries, keys, values = (small(each).to(sample.dtype).contiguous() for each in operands)
    plain = cuda.SDPAParams(queries, keys, values, None, 0.0, False, False)
    is_efficient = sample.is_cuda and cuda.can_use_efficient_attention(plain)
    settings = Attention(scale, attention_kernels.allowed(), is_efficient)
    return like_sample(Node("attention", inputs, shape, sample.dtype, settings), sample)


_KNOWN = Known(_attention, "attention", False, None)
