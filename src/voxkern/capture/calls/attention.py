"""Attention, which is recorded only where ranks share a call: each then takes its own queries."""

import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from voxkern.capture.calls.translation import (
    Computed,
    Known,
    OpCall,
    TensorArg,
    like_sample,
    require,
)
from voxkern.fusion.graph import Attention, Node, cast
from voxkern.runtime.tensor_meta import TensorMeta

FUNCTION = F.scaled_dot_product_attention
_KERNELS = {
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}


def allowed_kernels() -> tuple[SDPBackend, ...]:
    return tuple(kernel for kernel, is_enabled in _KERNELS.items() if is_enabled())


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
    require(attn_mask is None and not (dropout_p or is_causal or enable_gqa), "it is not plain")
    operands = query, key, value
    alike = len({each.shape[:-2] for each in operands}) == 1 and key.shape[:-1] == value.shape[:-1]
    require(alike and len(query.shape) == 4, "its shapes differ")
    require(all(each.meta.strides[-1] == 1 for each in operands), "its features are strided")

    def small(operand: TensorArg) -> Tensor:
        shape = (*operand.shape[:2], min(operand.shape[2], 8), operand.shape[3])
        layout = TensorMeta.ordered(shape, operand.meta.dtype, operand.meta.layout.inner_first())
        return layout.empty(call.device)

    sample = call.run(small)
    inputs = [cast(each.node, sample.dtype) for each in operands]
    shape = (*query.shape[:-1], value.shape[-1])
    queries, keys, values = (small(each).to(sample.dtype).contiguous() for each in operands)
    plain = cuda.SDPAParams(queries, keys, values, None, 0.0, False, False)
    is_efficient = sample.is_cuda and cuda.can_use_efficient_attention(plain)
    settings = Attention(scale, allowed_kernels(), is_efficient)
    return like_sample(Node("attention", inputs, shape, sample.dtype, settings), sample)


KNOWN_IN_A_GROUP = {FUNCTION: Known(_attention, "attention", False, None)}
