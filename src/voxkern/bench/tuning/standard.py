"""The standard set: the layers that most models are made of, at sizes that fit in 8 GB.

Each stands for those with up to twice or half its channels, so the widths are mostly powers of two.
"""

from collections.abc import Iterator

from voxkern.bench.cases.case import Case, Sizes
from voxkern.bench.cases.rows import Row, convolution_row, written_cases


def standard_sets() -> list[list[Case]]:
    autocast = {"dtype": "float16", "weight_dtype": "float32"}
    trained = (*_unet(), *_image_network())
    return [
        [case for row in _vaes() for case in written_cases(row)],
        [case for row in trained for case in written_cases(row | autocast, trains=True)],
    ]


def _vaes() -> Iterator[Row]:
    videos: dict[int, Sizes] = {
        96: (4, 240, 416),
        128: (4, 256, 384),
        192: (4, 192, 256),
        256: (4, 160, 192),
    }
    videos |= {384: (2, 120, 208), 512: (4, 64, 96), 1024: (2, 48, 64)}
    for channels, size in videos.items():
        yield convolution_row((1, channels, *size), channels)
    images: dict[int, Sizes] = {128: (768, 512), 256: (512, 384), 512: (256, 192)}
    for channels, plane in images.items():
        yield convolution_row((1, channels, *plane), channels)
        yield convolution_row((1, channels, 1, *plane), channels, (1, 3, 3))
    yield convolution_row((1, 256, 4, 160, 192), 128, (1, 1, 1))
    for size in (videos[128], images[128]):
        yield convolution_row((1, 3, *size), 128)
        yield convolution_row((1, 128, *size), 3)


def _unet() -> Iterator[Row]:
    yield convolution_row((2, 1, 96, 96, 96), 32)
    yield convolution_row((2, 32, 96, 96, 96), 3, (1, 1, 1))
    for channels, side in (16, 96), (32, 96), (64, 48), (128, 24), (256, 12):
        yield convolution_row((2, channels, side, side, side), channels)
    for channels, side in (32, 96), (64, 48), (128, 24):
        yield convolution_row((2, channels, side, side, side), 2 * channels, stride=2)
        up = convolution_row((2, 2 * channels, *[side // 2] * 3), channels, (2, 2, 2), stride=2)
        yield up | {
            "op": "conv_transpose3d",
            "weight": [2 * channels, channels, 2, 2, 2],
            "padding": 0,
        }
    yield convolution_row((2, 64, 48, 48, 48), 64, groups=64)


def _image_network() -> Iterator[Row]:
    for channels, side in (64, 56), (128, 28), (256, 14):
        yield convolution_row((64, channels, side, side), channels)
    yield convolution_row((64, 96, 56, 56), 96, (7, 7), groups=96)
