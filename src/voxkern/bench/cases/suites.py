"""The named suites. The layers come from real networks."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from voxkern.bench.cases.case import Case, Sizes
from voxkern.bench.cases.convolutions import Convolution, ConvolutionGradients, PatchEmbedding
from voxkern.bench.cases.memory_ops import Normalization, Permutation, Pooling, Reduction
from voxkern.bench.cases.rows import OPS, AnyCase, written_cases
from voxkern.bench.cases.training import TRAINING_SUITES
from voxkern.bench.cases.vaes import VAE_SUITES


def _layer(
    name: str,
    input: Sizes,
    out_channels: int,
    filter_size: Sizes | None = None,
    stride: Sizes | None = None,
    causal: bool = False,  # earlier frames are part of the input, so time is not padded
    groups: int = 1,
    dilation: int = 1,
) -> Convolution:
    rank = len(input) - 2
    filter_size = filter_size or (3,) * rank
    padding = tuple(
        0 if causal and axis == 0 else n // 2 * dilation for axis, n in enumerate(filter_size)
    )
    weight = (out_channels, input[1] // groups, *filter_size)
    name = f"{name} {input[1]}>{out_channels}"
    geometry = stride or (1,) * rank, padding, (dilation,) * rank, groups
    return Convolution(name, f"conv{rank}d", input, weight, *geometry, layout="channels_last")


_DENSE = (
    _layer("wan", (1, 96, 6, 480, 832), 96, causal=True),
    _layer("wan", (1, 192, 6, 240, 416), 192, causal=True),
    _layer("wan", (1, 384, 4, 120, 208), 384, causal=True),
    _layer("hunyuan", (1, 128, 19, 256, 256), 128, causal=True),
    _layer("hunyuan", (1, 256, 19, 128, 128), 256, causal=True),
    _layer("hunyuan", (1, 512, 11, 64, 64), 512, causal=True),
    _layer("nnunet", (2, 32, 128, 128, 128), 32),
    _layer("nnunet", (2, 64, 128, 128, 128), 32),
    _layer("nnunet", (2, 64, 64, 64, 64), 64),
    _layer("nnunet", (2, 128, 32, 32, 32), 128),
    _layer("r3d", (8, 64, 16, 56, 56), 64),
    _layer("sdvae 2d", (1, 128, 1024, 1024), 128),
    _layer("sdvae 2d", (1, 512, 256, 256), 512),
)

_WINOGRAD = (
    _layer("hunyuan", (1, 256, 19, 128, 128), 256, causal=True),
    _layer("wan", (1, 384, 6, 120, 208), 384, causal=True),
    _layer("hunyuan", (1, 512, 11, 64, 64), 512, causal=True),
    _layer("wan 2.2", (1, 1024, 6, 60, 104), 1024, causal=True),
    _layer("wan", (1, 96, 10, 480, 832), 96, causal=True),
    _layer("hunyuan", (1, 128, 19, 256, 256), 128, causal=True),
    _layer("wan", (1, 192, 10, 240, 416), 192, causal=True),
    _layer("sdvae 2d", (1, 256, 512, 512), 256),
    _layer("sdvae 2d", (1, 512, 256, 256), 512),
)

_ENDS = (
    _layer("nnunet stem", (2, 1, 128, 128, 128), 32),
    _layer("wan stem", (1, 3, 6, 480, 832), 96, causal=True),
    _layer("r3d stem", (8, 3, 16, 112, 112), 64, (3, 7, 7), stride=(1, 2, 2)),
    _layer("resnet stem", (64, 3, 224, 224), 64, (7, 7), stride=(2, 2)),
    _layer("wan head", (1, 96, 6, 480, 832), 3, causal=True),
    _layer("sdvae head", (1, 128, 1024, 1024), 3),
    _layer("nnunet head", (2, 32, 128, 128, 128), 3, (1, 1, 1)),
)

_CLIFFS = (
    *(case for case in _ENDS if case.name.startswith(("nnunet stem", "r3d", "resnet", "wan head"))),
    _layer("depthwise 3x3x3", (2, 64, 96, 96, 96), 64, groups=64),
    _layer("depthwise 5x5x5", (2, 64, 64, 64, 64), 64, (5, 5, 5), groups=64),
    _layer("convnext 7x7", (64, 96, 56, 56), 96, (7, 7), groups=96),
)

_VARIED = (
    _layer("depthwise 7x7x7", (2, 32, 64, 64, 64), 32, (7, 7, 7), groups=32),
    _layer("depthwise 5x5x5 stride 2", (2, 32, 96, 96, 96), 32, (5, 5, 5), (2, 2, 2), groups=32),
    _layer("x3d depthwise", (8, 54, 16, 56, 56), 54, groups=54),
    _layer("mobilenet depthwise", (64, 144, 56, 56), 144, groups=144),
    _layer("efficientnet 5x5 stride 2", (64, 144, 56, 56), 144, (5, 5), (2, 2), groups=144),
    _layer("resnext groups of 4", (64, 128, 56, 56), 128, groups=32),
    _layer("resnext groups of 8", (64, 256, 28, 28), 256, groups=32),
    _layer("resnext groups of 16", (64, 512, 14, 14), 512, groups=32),
    _layer("resnext 3d groups of 4", (8, 128, 8, 28, 28), 128, groups=32),
    _layer("3d groups of 32", (2, 128, 32, 32, 32), 128, groups=4),
    _layer("deeplab dilation 2", (16, 256, 64, 64), 256, dilation=2),
    _layer("deeplab dilation 12", (16, 2048, 33, 33), 256, dilation=12),
    _layer("3d dilation 2", (2, 32, 64, 64, 64), 32, dilation=2),
    _layer("5x5", (32, 64, 56, 56), 64, (5, 5)),
    _layer("vnet 5x5x5", (2, 16, 64, 64, 64), 16, (5, 5, 5)),
    _layer("7x7", (16, 32, 128, 128), 32, (7, 7)),
    _layer("7x7 head", (8, 64, 256, 256), 3, (7, 7)),
    _layer("cifar", (1024, 64, 8, 8), 64),
    _layer("cifar", (1024, 256, 4, 4), 256),
    _layer("s3d temporal", (8, 192, 16, 56, 56), 192, (3, 1, 1)),
    _layer("r(2+1)d temporal", (8, 144, 16, 56, 56), 64, (3, 1, 1)),
)

_PATCH = 3, 2, 14, 14
_QWEN = replace(_layer("", (8192, *_PATCH), 1280, _PATCH[1:], _PATCH[1:]), padding=(0, 0, 0))
_PATCHES = tuple(
    PatchEmbedding(**asdict(replace(_QWEN, name=f"qwen2-vl {layout}", layout=layout)))
    for layout in ("channels_last", "contiguous")
)

_SMALL = (
    _layer("segresnet", (1, 16, 96, 96, 96), 16),
    _layer("nnunet", (2, 256, 16, 16, 16), 256),
    _layer("nnunet", (2, 320, 8, 8, 8), 320),
    _layer("nnunet", (2, 320, 4, 4, 4), 320),
    _layer("anisotropic", (2, 32, 20, 320, 256), 32, (1, 3, 3)),
    _layer("wan latent", (1, 384, 3, 60, 104), 384, causal=True),
    _layer("wan 2.2 latent", (1, 1024, 3, 30, 52), 1024, causal=True),
    _layer("resnet", (64, 64, 56, 56), 64),
    _layer("resnet", (64, 128, 28, 28), 128),
    _layer("resnet", (64, 256, 14, 14), 256),
    _layer("resnet", (64, 512, 7, 7), 512),
)

_UNET_REST = (
    _layer("nnunet stem", (2, 1, 128, 128, 128), 32),
    _layer("nnunet head", (2, 32, 128, 128, 128), 3, (1, 1, 1)),
    _layer("nnunet stride 2", (2, 32, 128, 128, 128), 64, stride=(2, 2, 2)),
    _layer("nnunet stride 2", (2, 128, 32, 32, 32), 256, stride=(2, 2, 2)),
    _layer("nnunet", (2, 256, 16, 16, 16), 256),
    _layer("segresnet", (1, 16, 96, 96, 96), 16),
    _layer("anisotropic", (2, 32, 20, 320, 256), 32, (1, 3, 3)),
    _layer("hunyuan", (1, 256, 19, 128, 128), 256, causal=True),
)


def _pools(input: Sizes, size: int, stride: int, padding: int) -> tuple[Pooling, Pooling]:
    name, window = f"k{size} s{stride}", ((size,) * 3, (stride,) * 3, (padding,) * 3)
    contiguous = Pooling(f"{name} NCDHW", "max_pool3d", input, *window)
    return contiguous, replace(contiguous, name=f"{name} NDHWC", layout="channels_last")


_POOLS = (
    *_pools((2, 32, 128, 128, 128), 2, 2, 0),
    *_pools((8, 64, 32, 112, 112), 3, 2, 1),
    *_pools((8, 256, 32, 28, 28), 3, 1, 1),
)

_NORMS = tuple(
    replace(case, name=f"{case.name} {case.op}", layout="channels_last")
    for case in (
        Normalization("hunyuan", "group_norm", (1, 128, 13, 256, 256), "silu", 32),
        Normalization("sdvae", "group_norm", (1, 512, 128, 128), "silu", 32),
        Normalization("wan", "rms_norm", (1, 96, 4, 480, 832), "silu"),
        Normalization("nnunet", "instance_norm", (2, 32, 128, 128, 128), "leaky_relu"),
        Normalization("r3d", "batch_norm", (8, 64, 16, 56, 56), "relu"),
    )
)

_AXIS_PATTERNS = {
    "rows": ((16384, 8192), (1,)),
    "short rows": ((8388608, 16), (1,)),
    "columns": ((16384, 8192), (0,)),
    "tall columns": ((4194304, 32), (0,)),
    "both ends": ((2, 32, 2097152), (0, 2)),
    "middle": ((2, 2097152, 32), (1,)),
    "short middle": ((32, 3, 1048576), (1,)),
}

_ORDERS = {
    "10": ((8192, 8192), (1, 0)),
    "021": ((64, 1024, 1024), (0, 2, 1)),
    "102": ((1024, 1024, 64), (1, 0, 2)),
    "120": ((512, 512, 256), (1, 2, 0)),
    "210": ((512, 256, 512), (2, 1, 0)),
    "0213": ((32, 2048, 16, 64), (0, 2, 1, 3)),
    "0231 rgb": ((64, 3, 720, 1280), (0, 2, 3, 1)),
    "0312 rgb": ((64, 720, 1280, 3), (0, 3, 1, 2)),
    "3210 odd": ((97, 83, 101, 89), (3, 2, 1, 0)),
}


def _backward(*layers: Convolution) -> tuple[Case, ...]:
    return tuple(ConvolutionGradients(**asdict(layer)) for layer in layers)


def _both_passes(*layers: Convolution) -> tuple[Case, ...]:
    return *layers, *(replace(case, name=f"{case.name} backward") for case in _backward(*layers))


def _reductions(*ops: str) -> tuple[Case, ...]:
    patterns = _AXIS_PATTERNS.items()
    return tuple(Reduction(f"{op} {name}", op, *shape) for op in ops for name, shape in patterns)


_GROWN = 2, 64, 64, 64, 64
_SCALING = (
    *_both_passes(
        _layer("dense", _GROWN, 64),
        _layer("stride 2", _GROWN, 128, stride=(2, 2, 2)),
        _layer("depthwise", _GROWN, 64, groups=64),
        _layer("stem", (2, 1, 64, 64, 64), 64),
    ),
    Normalization(
        "instance_norm backward", "instance_norm", _GROWN, backward=True, layout="channels_last"
    ),
    replace(_POOLS[3], name="max_pool3d backward", input=_GROWN, backward=True),
    Reduction("var_mean", "var_mean", _GROWN, (0, 2, 3, 4)),
    Permutation("permute", "permute", _GROWN, (0, 2, 3, 4, 1)),
)


def _workloads() -> dict[str, list[Case]]:
    """Real networks' layers with their counts, ggml's cases, and reductions like Caffe2's."""
    suites: dict[str, list[Case]] = {}
    for line in Path(__file__).with_name("workloads.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        workload, trains = row.pop("workload"), row.pop("trains")
        flat = row["op"] == "permute" or (OPS[row["op"]] is Reduction and len(row["input"]) <= 3)
        row["layout"] = "contiguous" if flat else "channels_last"
        suites.setdefault(f"layers-{workload}", []).extend(written_cases(row, trains))
    return suites


WORKLOADS = _workloads()

# As ggml runs them: contiguous fp32 data, and fp16 weights.
_GGML_3D = tuple(
    replace(case, dtype="float32", layout="contiguous", weight_dtype="float16")
    for case in WORKLOADS["layers-ggml"]
    if isinstance(case, Convolution) and case.op == "conv3d"
)

SUITES: dict[str, Sequence[AnyCase]] = {
    "conv-dense": _DENSE,
    "conv-contiguous": tuple(replace(case, layout="contiguous", bias=True) for case in _DENSE),
    "conv-winograd": _WINOGRAD,
    "conv-ends": _ENDS,
    "conv-small": _SMALL,
    "conv-backward": _backward(*(case for case in _DENSE if case.name.startswith(("nn", "r3d")))),
    "conv-backward-others": _backward(*_UNET_REST),
    "conv-cliffs": _both_passes(*_CLIFFS),
    "conv-varied": _both_passes(*_VARIED),
    "conv-patches": _PATCHES,
    "conv-ggml": _GGML_3D,
    "norm": _NORMS,
    "pool": _POOLS,
    "pool-backward": tuple(replace(case, backward=True) for case in _POOLS),
    "reduce": _reductions("sum", "var_mean"),
    "reduce-others": _reductions("mean", "amax", "amin", "argmax", "argmin"),
    "permute": tuple(
        Permutation(f"{name} {dtype}", "permute", *shape, dtype=dtype)
        for name, shape in _ORDERS.items()
        for dtype in ("bfloat16", "float32")
    ),
    "scaling": tuple(
        replace(case, input=(times * case.input[0], *case.input[1:]))
        for case in _SCALING
        for times in (1, 10)
    ),
    **WORKLOADS,
    **VAE_SUITES,
    **TRAINING_SUITES,
}
