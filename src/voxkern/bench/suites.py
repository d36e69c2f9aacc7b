"""The named suites. Their shapes come from real networks."""

from dataclasses import replace

from voxkern.bench.cases import Case


def _layer(
    name: str,
    input: tuple[int, ...],
    out_channels: int,
    filter_size: tuple[int, ...] | None = None,
    stride: tuple[int, ...] | None = None,
    causal: bool = False,  # earlier frames are part of the input, so time is not padded
) -> Case:
    rank = len(input) - 2
    filter_size = filter_size or (3,) * rank
    padding = tuple(0 if causal and axis == 0 else n // 2 for axis, n in enumerate(filter_size))
    weight = (out_channels, input[1], *filter_size)
    name = f"{name} {input[1]}>{out_channels}"
    return Case(name, input, weight, stride or (1,) * rank, padding, (1,) * rank)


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

_ENDS = (
    _layer("nnunet stem", (2, 1, 128, 128, 128), 32),
    _layer("wan stem", (1, 3, 6, 480, 832), 96, causal=True),
    _layer("r3d stem", (8, 3, 16, 112, 112), 64, (3, 7, 7), stride=(1, 2, 2)),
    _layer("resnet stem", (64, 3, 224, 224), 64, (7, 7), stride=(2, 2)),
    _layer("wan head", (1, 96, 6, 480, 832), 3, causal=True),
    _layer("sdvae head", (1, 128, 1024, 1024), 3),
    _layer("nnunet head", (2, 32, 128, 128, 128), 3, (1, 1, 1)),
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

SUITES = {
    "conv-dense": _DENSE,
    "conv-contiguous": tuple(replace(case, layout="contiguous", bias=True) for case in _DENSE),
    "conv-ends": _ENDS,
    "conv-small": _SMALL,
}
