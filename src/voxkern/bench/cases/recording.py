"""A model's layers as cases, found by running it."""

import collections
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from voxkern.bench.cases.rows import Row
from voxkern.runtime.arguments import integers
from voxkern.runtime.backend import backend
from voxkern.runtime.routing import DTYPES
from voxkern.runtime.tensor_meta import TensorMeta


def record_layers(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Run the call, and list its distinct convolutions, 3D max pools and norms, with their counts.

    Saved as JSON, the list is a file for `voxkern bench --cases`. Where gradients would flow, it
    has the backward pass too. A model on the meta device is recorded without running a kernel.
    """
    with backend("torch"), _CaseCollector() as recorder:
        model(*args, **kwargs)
    return [json.loads(row) | {"count": count} for row, count in recorder.counts.items()]


class _CaseCollector(TorchFunctionMode):
    def __init__(self) -> None:
        self.counts = collections.Counter[str]()

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in _LAYERS:
            op, describe = _LAYERS[function]
            output = result if isinstance(result, Tensor) else result[0]
            if output.dtype in DTYPES and output.numel() and (row := describe(*args, **kwargs)):
                self._count({"op": op} | row, output)
        return result

    def _count(self, row: Row, output: Tensor) -> None:
        row["dtype"] = str(output.dtype).removeprefix("torch.")  # which autocast has chosen
        passes = [output.requires_grad]
        if output.requires_grad and "weight" in row:  # a convolution's passes are timed apart
            passes = [False, True]
        self.counts.update(json.dumps(row | {"backward": backward}) for backward in passes)


def _operands(input: Tensor, *others: Tensor) -> Row:
    last = any(TensorMeta.of(tensor).looks_channels_last() for tensor in (input, *others))
    return {"input": list(input.shape), "layout": "channels_last" if last else "contiguous"}


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Row:
    row, rank = _operands(input, weight), weight.dim() - 2
    dilation = integers("dilation", dilation, rank, 1)
    if padding == "same":
        reaches = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
        padding = [(reach // 2, reach // 2 + 1) if reach % 2 else reach // 2 for reach in reaches]
    else:
        padding = integers("padding", 0 if padding == "valid" else padding, rank, 0)
    return row | {
        "weight": list(weight.shape),
        "stride": integers("stride", stride, rank, 1),
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "bias": bias is not None,
    }


def _transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Row:
    added = integers("output_padding", output_padding, weight.dim() - 2, 0)
    row = _convolution(input, weight, bias, stride, padding, dilation, groups)
    return row | {"output_padding": added}


def _pooling(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Row:
    window = {"kernel": kernel_size, "stride": stride or kernel_size}
    window |= {"padding": padding, "dilation": dilation}
    sizes = {name: integers(name, value, 3, 0) for name, value in window.items()}
    return _operands(input) | sizes | {"ceil_mode": ceil_mode}


def _group_norm(input: Tensor, num_groups: int, **_: Any) -> Row:
    return _operands(input) | {"groups": num_groups}


def _channel_norm(input: Tensor, *_: Any, **options: Any) -> Row | None:
    """None for a norm that uses running statistics, which is only a scale and a shift."""
    own_statistics = options.get("training") or options.get("use_input_stats")
    return _operands(input) if own_statistics else None


def _rms_norm(input: Tensor, normalized_shape: Sequence[int], *_: Any, **__: Any) -> Row:
    width = torch.Size(normalized_shape).numel()
    return {"input": [input.numel() // width, width], "layout": "contiguous"}


_LAYERS: dict[Any, tuple[str, Callable[..., Row | None]]] = {
    F.conv2d: ("conv2d", _convolution),
    F.conv3d: ("conv3d", _convolution),
    F.conv_transpose2d: ("conv_transpose2d", _transposed),
    F.conv_transpose3d: ("conv_transpose3d", _transposed),
    torch.max_pool3d: ("max_pool3d", _pooling),
    F.max_pool3d: ("max_pool3d", _pooling),
    F.max_pool3d_with_indices: ("max_pool3d", _pooling),
    F.group_norm: ("group_norm", _group_norm),
    F.instance_norm: ("instance_norm", _channel_norm),
    F.batch_norm: ("batch_norm", _channel_norm),
    F.rms_norm: ("rms_norm", _rms_norm),
}
