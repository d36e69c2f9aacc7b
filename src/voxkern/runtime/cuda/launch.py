"""Loading and launching NVRTC kernels on PyTorch's context and current stream."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import driver

from voxkern.runtime import torch_internals as internals
from voxkern.runtime.cuda.nvrtc import Source, checked, cubin_future
from voxkern.runtime.launch import KernelCall, check_grid, require

_MAX_THREADS = 1024


class _Context(threading.local):
    is_bound = False


_context = _Context()


def bind_context(device_index: int) -> None:
    """A thread that has made no CUDA call yet has no context, and the driver API needs one."""
    if not _context.is_bound:
        if not int(checked(driver.cuCtxGetCurrent())):
            checked(driver.cuCtxSetCurrent(_primary_context(device_index)))
        _context.is_bound = True


@functools.cache
def _primary_context(device_index: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))


@functools.cache
def _load(source: Source, shared_bytes: int, device_index: int) -> Any:
    module = checked(driver.cuModuleLoadData(cubin_future(source).result()))
    function = checked(driver.cuModuleGetFunction(module, source.path.stem.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """For a ctypes struct: several fields of one type."""
    return [(name, kind) for name in names.split()]


def argument_table(arguments: Sequence[Any]) -> Any:
    return (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))


@dataclass(frozen=True)
class CudaLaunch:
    source: Source
    blocks: int
    threads: int
    shared_bytes: int
    arguments: Callable[..., Sequence[Any]]  # from the buffers' addresses to ctypes values
    _functions: dict[int, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_grid(self.blocks)
        shared_bytes = self.source.gpu.shared_bytes
        fits = self.threads <= _MAX_THREADS and self.shared_bytes <= shared_bytes
        require(fits, "a block's threads or shared memory", self.name)

    @property
    def name(self) -> str:
        return self.source.path.stem

    def __call__(self, device_index: int, *addresses: int | None) -> None:
        function, arguments = self._function(device_index), self.arguments(*addresses)
        stream = internals.current_stream(device_index)
        shape = (self.blocks, 1, 1, self.threads, 1, 1, self.shared_bytes)
        table = argument_table(arguments)
        checked(driver.cuLaunchKernel(function, *shape, stream, ctypes.addressof(table), 0))

    def begin_compiling(self) -> Future[bytes]:
        return cubin_future(self.source)

    def for_driver(self, device_index: int, *addresses: int | None) -> KernelCall:
        function, arguments = self._function(device_index), self.arguments(*addresses)
        return KernelCall(function, self.blocks, self.threads, self.shared_bytes, arguments)

    def _function(self, device_index: int) -> Any:
        bind_context(device_index)
        function = self._functions.get(device_index)
        if function is None:
            function = _load(self.source, self.shared_bytes, device_index)
            self._functions[device_index] = function
        return function
