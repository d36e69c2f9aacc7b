"""The host's side of each generation's boxes.cuh, which fills a ring by TMA or by `cp.async`."""

from collections.abc import Callable, Sequence
from ctypes import Structure, c_int, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any

from voxkern.conv.cuda.common.geometry import volume_argument
from voxkern.runtime.cuda.hopper.tensor_map import volume_map
from voxkern.runtime.cuda.nvrtc import Setting
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta

BARRIER_BYTES = 24  # for each stage of a ring

BoxSource = Callable[[int], Any]  # from a tensor's address to the kernel's argument


def box_source(volume: TensorMeta, box: tuple[int, ...], gpu: GpuSpec, swizzled: bool) -> BoxSource:
    if gpu.cuda_backend == "hopper":
        return volume_map(volume, box, swizzled=swizzled, rounds_to_tf32=False).at
    return partial(volume_argument, volume)


def box_settings(volumes: Sequence[TensorMeta], gpu: GpuSpec) -> dict[str, Setting]:
    """`cp.async` takes more instructions if a pixel ends within a vector. TMA needs no telling."""
    is_ragged = any(volume.shape[1] % volume.vector for volume in volumes)
    return {"RAGGED_INPUT": is_ragged and gpu.cuda_backend == "ampere"}


def loader_warps(consumer_warps: int, gpu: GpuSpec) -> int:
    """One warp cannot issue `cp.async` fast enough. More would leave each fewer registers."""
    return 1 if gpu.cuda_backend == "hopper" else consumer_warps // 2


@dataclass(frozen=True)
class WgradArguments:
    """The arguments of a wgrad kernel that loads boxes of two tensors, and writes split-K sums."""

    input: BoxSource
    gradient: BoxSource
    work: tuple[Structure | c_int, ...]

    def __call__(self, splits: int, input: int, gradient: int) -> tuple[Any, ...]:
        return self.input(input), self.gradient(gradient), c_void_p(splits), *self.work
