"""Which grouped layers depthwise.cu and depthwise_wgrad.cu take, and their launches."""

import math
from ctypes import c_int, c_void_p
from dataclasses import dataclass
from typing import Any

from voxkern.conv.hopper.direct import geometry
from voxkern.conv.hopper.direct.depthwise_tile import Layer, Tile, best_tile, tiles
from voxkern.conv.hopper.direct.geometry import WARP, ForwardArguments, tiles_argument
from voxkern.conv.hopper.launch import volume_map
from voxkern.conv.operands import (
    MOST_GAP_BYTES_BESIDE_PIECES,
    Operands,
    gap_bytes,
    in_channel_vectors,
)
from voxkern.conv.pieces import add_piece_sums, most_pieces
from voxkern.conv.problem import Problem, WeightProblem
from voxkern.runtime.device import Device
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.hopper.nvrtc import Source
from voxkern.runtime.hopper.tensor_map import TensorMap
from voxkern.runtime.layout import VECTOR_BYTES, Layout
from voxkern.runtime.pipeline import Pipeline

_GROUP_SIZES = 1, 2, 4, 8


def obstacle(problem: Problem | WeightProblem) -> str | None:
    layer = Layer.of(problem)
    if isinstance(problem, Problem) and (reason := geometry.obstacle(problem)):
        return reason
    if layer.group_in > max(_GROUP_SIZES) or layer.group_out not in _GROUP_SIZES:
        return f"Hopper takes no groups of {layer.group_in} inputs and {layer.group_out} outputs"
    read = problem[:2] if isinstance(problem, WeightProblem) else [problem.input]
    gaps = sum(gap_bytes(operand.shape, layer.dtype) for operand in read)
    if (
        gaps > MOST_GAP_BYTES_BESIDE_PIECES
        or layer.tile_in_channels * layer.dtype.itemsize % VECTOR_BYTES
    ):
        return "Hopper takes this grouped layer only with channels in whole vectors"
    if not any(tiles(layer)):
        return "this grouped layer's filter, stride or dilation is too large for Hopper's tiles"
    return None


def handicap(problem: Problem | WeightProblem) -> str | None:
    """Why PyTorch is faster."""
    layer = Layer.of(problem)
    channels = layer.window.groups * layer.group_out
    if channels < WARP // 2 and math.prod(layer.filter_size) < 27:
        return f"{channels} channels would leave most of a warp idle"
    if layer.group_in >= 8:
        return f"cuDNN's tensor cores are faster on groups of {layer.group_in}"
    return None


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> Pipeline:
    """Plan with the tile that the cycle model rates fastest, or with the one given."""
    tile = tile or best_tile(Layer.of(problem), device.processors)
    vector = VECTOR_BYTES // problem.dtype.itemsize
    operands = Operands("hopper", problem, vector, repacks_weight=False)
    operands.copy_inputs_unless(Layout.has_channel_vectors)
    volume, pieces = operands.problem, tile.pieces(device.processors)
    arguments = ForwardArguments.of(
        volume,
        operands.channels_last_output,
        _box_map(volume.input, tile.input_box),
        tiles_argument(tile.counts, pieces, volume.window),
    )
    code = _source("depthwise", tile, problem, HAS_RESIDUAL=bool(problem.residual))
    launch = CudaLaunch(code, tile.layer.parts * pieces, tile.threads, tile.shared_bytes, arguments)
    return operands.finish(f"depthwise {tile}", launch)


@dataclass(frozen=True)
class _WeightArguments:
    input_map: TensorMap
    gradient_map: TensorMap
    rest: tuple[Any, ...]

    def __call__(self, pieces: int, input: int, gradient: int) -> tuple[Any, ...]:
        maps = self.input_map.at(input), self.gradient_map.at(gradient)
        return c_void_p(pieces), *maps, *self.rest


def plan_weight(problem: WeightProblem, device: Device, tile: Tile | None = None) -> Pipeline:
    volume, tile = problem.as_volume(), tile or best_tile(Layer.of(problem), device.processors)
    pieces = min(tile.pieces(device.processors), most_pieces(problem.result))
    pipeline = Pipeline("hopper", volume.input, volume.gradient)
    pipeline.kernel = f"depthwise_wgrad {tile} in {pieces} pieces"
    input, gradient = (in_channel_vectors(pipeline, operand) for operand in pipeline.inputs)
    arguments = _WeightArguments(
        _box_map(input.layout, tile.input_box),
        _box_map(gradient.layout, tile.gradient_box),
        (tiles_argument(tile.counts, pieces, volume.window), c_int(volume.result.shape[0])),
    )
    code = _source("depthwise_wgrad", tile, None, FILTER_DEPTH=tile.layer.filter_size[0])
    launch = CudaLaunch(code, tile.layer.parts * pieces, tile.threads, tile.shared_bytes, arguments)
    add_piece_sums(pipeline, pipeline.output(problem.result), pieces, launch, input, gradient)
    return pipeline


def _box_map(volume: Layout, box: tuple[int, ...]) -> TensorMap:
    return volume_map(volume, box, swizzled=False, rounds_to_tf32=False)


def _source(kernel: str, tile: Tile, problem: Problem | None, **settings: int) -> Source:
    layer = tile.layer
    settings |= dict(zip(("IMAGES", "DOWN", "ACROSS"), tile.warps, strict=True))
    settings |= {"GROUP_IN": layer.group_in, "GROUP_OUT": layer.group_out}
    settings |= {"STAGES": tile.stages, "STAGE_BYTES": tile.stage_bytes}
    settings |= {"RESIDENT_BLOCKS": tile.resident}
    return geometry.source(kernel, tile.axes, layer.dtype, problem, **settings)
