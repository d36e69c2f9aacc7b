"""CUDA C++ to a cubin, with no toolkit and no GPU."""

import functools
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from voxkern.runtime import cache
from voxkern.runtime.background import in_background

_INCLUDE = Path(__file__).with_name("include")
_FLAGS = ("-arch=sm_90a", "-std=c++17", "--ptxas-options=-v")


@dataclass(frozen=True)
class Source:
    """A .cu file that defines a kernel of the same name. It may include the headers beside it."""

    path: Path
    generated: tuple[tuple[str, str], ...]  # (name, text) of the headers that make this variant

    def files(self) -> dict[str, str]:
        paths = [self.path, *sorted(self.path.parent.glob("*.cuh")), *sorted(_INCLUDE.iterdir())]
        return {path.name: path.read_text("utf-8") for path in paths} | dict(self.generated)


def checked(result: tuple[Any, ...]) -> Any:
    """Unpack the (status, value...) that every cuda-bindings call returns."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def version() -> tuple[int, int]:
    major, minor = checked(nvrtc.nvrtcVersion())
    return major, minor


def build(source: Source) -> tuple[bytes, str]:
    """Return the cubin, and the assembler's report of registers, spills and lost overlap."""
    headers = {name.encode(): text.encode() for name, text in source.files().items()}
    name = source.path.name.encode()
    text = headers.pop(name)
    program = checked(
        nvrtc.nvrtcCreateProgram(text, name, len(headers), list(headers.values()), list(headers))
    )
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(_FLAGS), [f.encode() for f in _FLAGS])
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"NVRTC could not compile {source.path.name}:\n{log.decode()}")
        binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin(source: Source) -> bytes:
    key = repr((version(), _FLAGS, source.files()))
    return cache.cached(key, lambda: build(source)[0])


@functools.cache
def coming_cubin(source: Source) -> Future[bytes]:
    return in_background(lambda: cubin(source))
