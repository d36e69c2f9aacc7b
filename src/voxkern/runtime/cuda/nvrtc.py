"""CUDA C++ to a cubin, with no toolkit and no GPU."""

import functools
import itertools
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from cuda.bindings import nvjitlink, nvrtc

from voxkern.runtime import cache
from voxkern.runtime.activation import Activation
from voxkern.runtime.background import in_background
from voxkern.runtime.specs import GpuSpec

_FLAGS = ("-std=c++17", "--ptxas-options=-v")
_CUBIN, _PTX = (
    (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
    (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
)

Setting = bool | int | float | torch.dtype | Activation | tuple[float, ...]


@dataclass(frozen=True)
class Source:
    """One variant of a .cu file, which defines a kernel of the same name.

    It may include the headers of this package, and of the `cuda` package that it lies in. Of the
    generations' folders it sees only that of its GPU's backend, so each has its own ring.cuh.
    """

    path: Path
    gpu: GpuSpec
    generated: tuple[tuple[str, str], ...]  # (name, text) of the headers that make this variant

    @classmethod
    def of(cls, path: Path, gpu: GpuSpec, wgmma: str = "", /, **settings: Setting) -> Self:
        """`settings` become config.cuh, and `wgmma` is the text of wgmma.cuh."""
        lines = ["#pragma once", *itertools.starmap(_definition, settings.items()), ""]
        return cls(path, gpu, (("config.cuh", "\n".join(lines)), ("wgmma.cuh", wgmma)))

    @property
    def flags(self) -> tuple[str, ...]:
        target = self.gpu.cuda_target
        return f"-arch={target.replace('sm', 'compute') if self.gpu.runs_on else target}", *_FLAGS

    def files(self) -> dict[str, str]:
        kernels, runtime, own = self.path.parents[1], Path(__file__).parent, self.gpu.cuda_backend
        folders = kernels / "common", kernels / own, runtime, runtime / own
        paths = [self.path, *(path for each in folders for path in sorted(each.glob("*.cuh")))]
        return {path.name: path.read_text("utf-8") for path in paths} | dict(self.generated)


def _definition(name: str, value: Setting) -> str:
    match value:
        case torch.dtype():  # numbers.cuh names its types as PyTorch does
            return f"using {name} = {str(value).removeprefix('torch.')};"
        case Activation():
            return f"constexpr auto {name} = Activation::{value.name};"
        case tuple():  # the arguments of a template or a constructor
            return f"#define {name} {', '.join(map(str, value))}"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


def checked(result: tuple[Any, ...]) -> Any:
    """Unpack the (status, value...) that every cuda-bindings call returns."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def version() -> tuple[int, int]:
    major, minor = checked(nvrtc.nvrtcVersion())
    return major, minor


def architectures() -> list[str]:
    """Those that this NVRTC builds for."""
    return [f"sm_{number}" for number in checked(nvrtc.nvrtcGetSupportedArchs())]


def build(source: Source) -> tuple[bytes, str]:
    """Return the cubin, and the assembler's report of registers, spills and lost overlap.

    For a GPU that another poses as, it returns the PTX.
    """
    headers = {name.encode(): text.encode() for name, text in source.files().items()}
    name = source.path.name.encode()
    text = headers.pop(name)
    program = checked(
        nvrtc.nvrtcCreateProgram(text, name, len(headers), list(headers.values()), list(headers))
    )
    try:
        flags = [flag.encode() for flag in source.flags]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"NVRTC could not compile {source.path.name}:\n{log.decode()}")
        size_of, read = _PTX if source.gpu.runs_on else _CUBIN
        checked(read(program, binary := bytearray(checked(size_of(program)))))
        return bytes(binary), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin(source: Source) -> bytes:
    key = repr((version(), source.flags, source.files()))
    if real := source.gpu.runs_on:
        return cache.cached(f"{key} on {real}", lambda: _assemble(build(source)[0], real))
    return cache.cached(key, lambda: build(source)[0])


def _assemble(ptx: bytes, architecture: str) -> bytes:
    """A GPU cannot load an older one's cubin, but it runs that one's PTX."""
    linker = nvjitlink.create(1, [f"-arch={architecture}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        binary = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, binary)
        return bytes(binary)
    finally:
        nvjitlink.destroy(linker)


@functools.cache
def cubin_future(source: Source) -> Future[bytes]:
    return in_background(lambda: cubin(source))
