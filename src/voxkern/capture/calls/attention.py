"""Attention in inference. PyTorch's kernels run it, but recording it has two uses.

Ranks that share a call each take their own queries. And an op that is not recorded makes a first
call wait for all earlier kernels to compile, before later ones can begin to.
"""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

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
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.tensor_meta import TensorMeta

FUNCTION = F.scaled_dot_product_attention
# Not the math kernel. It reads precision flags as it runs, and it may run out of memory, which
# models catch at the line of the call.
_FUSED = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
_FEATURE_STEP = 8  # PyTorch pads other heads, and returns a slice
_SAMPLE_TOKENS = 8  # its choice of kernel tells one token from several, and no other lengths apart


def known_for(args: Sequence[Any], kwargs: Mapping[str, Any], is_shared: bool) -> Known | None:
    """The translation, if the call is worth recording.

    A recorded call gets contiguous operands. That may take copies which stock does not make, unless
    there is only one head, and its queries have yet to be written.
    """
    query = args[0] if args else kwargs["query"]
    is_one_pending_head = type(query) is Placeholder and query.shape[1:2] == (1,)
    return _KNOWN if is_shared or is_one_pending_head else None


def settings_now(device: torch.device) -> tuple[Any, ...]:
    """All that PyTorch's choice of a kernel depends on, besides the operands."""
    return *_allowed_kernels(device), _is_strictly_deterministic()


def describe_settings(device: torch.device) -> str:
    """What decides whether a call is recorded, for ranks to compare.

    cuDNN's priority depends on the process's first attention, so it counts only where it matters:
    the efficient kernel takes every recorded call that cuDNN's does.
    """
    kernels = _allowed_kernels(device)
    before_math = itertools.takewhile(lambda kernel: kernel != SDPBackend.MATH, kernels)
    if device.type != "cuda" or SDPBackend.EFFICIENT_ATTENTION in before_math:
        kernels.sort(key=lambda kernel: kernel == SDPBackend.CUDNN_ATTENTION)
    names = [kernel.name for kernel in kernels]
    return ", ".join(names + ["deterministic"] * _is_strictly_deterministic())


def _allowed_kernels(device: torch.device) -> list[SDPBackend]:
    """In the order in which PyTorch will try them."""
    with contextlib.suppress(RuntimeError):  # raised if every allowed kernel refuses the sample
        _settle_priorities(device)
    return list(internals.enabled_sdpa_backends(with_priority=True))


def _is_strictly_deterministic() -> bool:
    """PyTorch then refuses cuDNN's attention."""
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not only_warns


@functools.cache
def _settle_priorities(device: torch.device) -> None:
    """On some GPUs, a process's first choice of a kernel moves cuDNN to the front."""
    if device.type == "cuda":
        operand = torch.empty(1, 1, _SAMPLE_TOKENS, _FEATURE_STEP, dtype=torch.half, device=device)
        internals.sdpa_choice(operand, operand, operand)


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
    require(is_plain, "it is causal, or has a mask, dropout or grouped heads")
    require(call.device.type in ("cpu", "cuda"), "PyTorch prepares operands for this GPU's kernels")
    operands = query, key, value
    alike = len({each.shape[:-2] for each in operands}) == 1 and key.shape[:-1] == value.shape[:-1]
    require(alike and len(query.shape) == 4, "its shapes differ")
    for each in operands:
        require(each.meta.strides[-1] == 1, "its features are strided")
        require(0 not in each.meta.strides, "an operand is expanded")
        require(each.shape[-1] % _FEATURE_STEP == 0, "its features are no multiple of 8")

    def small(operand: TensorArg) -> Tensor:
        shape = (*operand.shape[:2], min(operand.shape[2], _SAMPLE_TOKENS), operand.shape[3])
        layout = TensorMeta.ordered(shape, operand.meta.dtype, operand.meta.layout.inner_first())
        return layout.empty(call.device)

    sample = call.run(small)
    as_launched = (sample.new_empty(small(each).shape) for each in operands)
    kernel = SDPBackend(internals.sdpa_choice(*as_launched))
    require(kernel in _FUSED, "PyTorch has no fused kernel for it")
    inputs = [cast(each.node, sample.dtype) for each in operands]
    shape = (*query.shape[:-1], value.shape[-1])
    node = Node("attention", inputs, shape, sample.dtype, Attention(scale, kernel))
    return like_sample(node, sample)


_KNOWN = Known(_attention, "attention", False, None)
