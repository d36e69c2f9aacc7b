"""PTX for an older GPU as a cubin for the one at hand, which cannot load the older one's own."""

from collections.abc import Callable

from cuda.bindings import nvjitlink

from voxkern.runtime import cache


def assembled(key: str, ptx: Callable[[], bytes], architecture: str) -> bytes:
    """`key` stands for the PTX in the disk cache."""
    whole_key = repr((key, architecture, nvjitlink.version()))
    return cache.cached(whole_key, lambda: _assemble(ptx(), architecture))


def _assemble(ptx: bytes, architecture: str) -> bytes:
    linker = nvjitlink.create(1, [f"-arch={architecture}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        binary = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, binary)
        return bytes(binary)
    finally:
        nvjitlink.destroy(linker)
