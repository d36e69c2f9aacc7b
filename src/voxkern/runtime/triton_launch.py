"""A Triton launch as data: the same record runs, is interpreted, or compiles for another GPU.

Triton's own launcher specialises on every integer that happens to be 1 or a multiple of 16, so a
new image size can mean a new compile. Here the plan alone says what the compiler may assume.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.runtime import driver

from voxkern.runtime.background import in_background
from voxkern.runtime.device import describe
from voxkern.runtime.launch import KernelCall, check_grid
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta
from voxkern.runtime.triton_cache import checked_cache
from voxkern.runtime.triton_miscompile import SeparatelyCachedSource, avoiding_miscompiles
from voxkern.runtime.triton_posing import built_posing
from voxkern.runtime.triton_release import triton_distribution
from voxkern.runtime.triton_spills import unspilled
from voxkern.runtime.triton_threads import make_safe_for_threads

_Runner = Callable[[tuple[int | None, ...]], None]
_POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
# The builds whose private calling convention has run on a GPU. Forks, such as triton-windows and
# those for ROCm and XPU, have other names, and nightly builds have longer versions.
_TESTED_RELEASES = ("triton-3.6.0", "triton-3.7.1")
_loading_lock = threading.Lock()  # Triton would show another thread a half-loaded kernel
_interpreter_lock = threading.Lock()  # the interpreter patches triton.language while it runs

make_safe_for_threads()  # on import, so before any compile thread starts


@dataclass(frozen=True)
class Multiple:
    """A run-time integer that the compiler may take to be a multiple of `of`."""

    value: int
    of: int


def strides_of(volume: TensorMeta, vectors: bool) -> tuple[object, ...]:
    """A volume's strides. With `vectors`, the compiler learns that its channels are aligned."""
    if not vectors:
        return volume.strides
    image, _, *spatial = (Multiple(step, volume.vector) for step in volume.as_volume().strides)
    return image, tl.constexpr(1), *spatial


@dataclass(frozen=True)
class TritonLaunch:
    """The kernel's parameters are its tensors, outputs first, and then `arguments`.

    An argument is a number, a `Multiple`, a `tl.constexpr`, or a tuple of these.
    """

    kernel: Any
    programs: int
    tensors: tuple[TensorMeta | None, ...]
    arguments: Mapping[str, Any]
    warps: int
    stages: int = 1
    outputs: int = 1
    registers: int | None = None  # the most for one thread; only NVIDIA's compiler reads it
    bundled: int = 0  # so many of the last tensors are one parameter, a tuple
    _runners: dict[int, _Runner] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_grid(self.programs)

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def __call__(self, device_index: int, *addresses: int | None) -> None:
        """Launch on the current device and stream, with an address for each of `tensors`."""
        runner = self._runners.get(device_index)
        if runner is None:
            compiles = isinstance(self.kernel, triton.JITFunction)
            runner = self._load(device_index) if compiles else self._interpret
            self._runners[device_index] = runner
        runner(addresses)

    def begin_compiling(self) -> Future[Any] | None:
        if not isinstance(self.kernel, triton.JITFunction):
            return None
        return _compiling(self.variant, torch.accelerator.current_device_index())

    def for_driver(self, device_index: int, *addresses: int | None) -> KernelCall | None:
        if not (isinstance(self.kernel, triton.JITFunction) and is_tested_build()):
            return None
        compiled = _loaded(self.variant, device_index)
        needs = compiled.metadata
        if needs.global_scratch_size or needs.profile_scratch_size:
            return None
        shape = self.programs, 32 * needs.num_warps, needs.shared
        return KernelCall(compiled.function, *shape, self.driver_arguments(addresses))

    def driver_arguments(self, addresses: Sequence[int | None]) -> list[Any]:
        """Triton flattens tuples, drops constants, and adds two scratch addresses of its own."""
        given = zip(self.tensors, addresses, strict=True)
        return [ctypes.c_void_p(address) for tensor, address in given if tensor] + self._c_arguments

    @functools.cached_property
    def _c_arguments(self) -> list[Any]:
        types = self.variant.types[len(self._nested(self.tensors)) :]
        return [*_c_values(types, self._values), ctypes.c_void_p(), ctypes.c_void_p()]

    def _load(self, device_index: int) -> _Runner:
        compiled = _loaded(self.variant, device_index)
        programs, values = self.programs, self._values
        nested = self._nested if self.bundled else tuple
        if not is_tested_build():
            public_launch = compiled[programs, 1, 1]
            return lambda addresses: public_launch(*nested(addresses), *values)

        # As Inductor does it: the public launcher doubles the host time.
        launch, current_stream = compiled.run, driver.active.get_current_stream
        kernel = (compiled.function, compiled.packed_metadata, None, None, None)  # no hooks

        def run(addresses: tuple[int | None, ...]) -> None:
            stream = current_stream(device_index)
            launch(programs, 1, 1, stream, *kernel, *nested(addresses), *values)

        return run

    @functools.cached_property
    def variant(self) -> "Variant":
        constants: dict[tuple[int, ...], Any] = {}
        divisors: dict[tuple[int, ...], int] = {}

        def type_of(value: Any, path: tuple[int, ...]) -> Any:
            if isinstance(value, TensorMeta):
                if value.aligned:
                    divisors[path] = VECTOR_BYTES
                return _POINTER_TYPES[value.dtype]
            if isinstance(value, tuple):
                return tuple(type_of(item, (*path, i)) for i, item in enumerate(value))
            if value is None or isinstance(value, tl.constexpr):
                constants[path] = _plain(value)
                return "constexpr"
            if isinstance(value, float):
                return "fp32"
            if isinstance(value, Multiple):
                divisors[path] = value.of
            return "i32" if abs(_plain(value)) < 2**31 else "i64"

        types = type_of((*self._nested(self.tensors), *self._arguments_in_order), ())
        frozen = tuple(constants.items()), tuple(divisors.items())
        return Variant(self.kernel, types, *frozen, self.warps, self.stages, self.registers)

    def _nested(self, tensors: Sequence[Any]) -> Sequence[Any]:
        if not self.bundled:
            return tensors
        return *tensors[: -self.bundled], tuple(tensors[-self.bundled :])

    @property
    def _arguments_in_order(self) -> tuple[Any, ...]:
        names = self.kernel.arg_names[len(self._nested(self.tensors)) :]
        return tuple(self.arguments[name] for name in names)

    @functools.cached_property
    def _values(self) -> tuple[Any, ...]:
        return tuple(map(_plain, self._arguments_in_order))

    def _interpret(self, addresses: tuple[int | None, ...]) -> None:
        given = list(zip(self.tensors, addresses, strict=True))
        # The interpreter takes two buffers that begin at one address for the same.
        sizes: dict[int | None, int] = {}
        for layout, address in given:
            if layout:
                sizes[address] = max(sizes.get(address, 0), layout.span_bytes)
        memory = [
            _host_memory(address, sizes[address], layout.dtype) if layout and address else None
            for layout, address in given
        ]
        # The interpreter's bf16 arithmetic and rounding are wrong, so it is given fp32 instead.
        widened: list[Any] = [
            tensor.float() if tensor is not None and tensor.dtype == torch.bfloat16 else tensor
            for tensor in memory
        ]
        with _interpreter_lock, numpy.errstate(all="ignore"):
            self.kernel[(self.programs,)](*self._nested(widened), *self._values)
        for output, result in zip(memory[: self.outputs], widened, strict=False):
            if output is not None and output is not result:
                output.copy_(result)


@dataclass(frozen=True)
class Variant:
    """All that the compiler sees of a launch. Launches with equal variants share one binary."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    divisors: tuple[tuple[tuple[int, ...], int], ...]
    warps: int
    stages: int
    registers: int | None

    def compile(self, target: Any) -> Any:
        """Build for a `GPUTarget`, through Triton's disk cache."""
        build = functools.partial(self.compile_with, target)
        return unspilled(build(self.warps, self.registers), build)

    def compile_with(self, target: Any, warps: int, registers: int | None) -> Any:
        source = SeparatelyCachedSource(
            self.kernel,
            dict(zip(self.kernel.arg_names, self.types, strict=True)),
            dict(self.constants),
            {path: [["tt.divisibility", divisor]] for path, divisor in self.divisors},
        )
        options = {
            "num_warps": warps,
            "num_stages": self.stages,
            "enable_fp_fusion": True,
            "maxnreg": registers,
        }
        with checked_cache(), avoiding_miscompiles():
            return triton.compile(source, target=target, options=options)


@functools.cache
def _compiling(variant: Variant, device_index: int) -> Future[Any]:
    """Compile for the current device, in a thread that makes no call to it."""
    return in_background(_builder(variant, device_index))


def _builder(variant: Variant, device_index: int) -> Callable[[], Any]:
    target = driver.active.get_current_target()
    gpu = describe(torch.device("xpu" if target.backend == "xpu" else "cuda", device_index))

    def build() -> Any:
        with checked_cache():
            compiled = (
                built_posing(variant.compile, target, gpu)
                if gpu.runs_on
                else variant.compile(target)
            )
            driver.active.launcher_cls(compiled.src, compiled.metadata)  # it may run a C compiler
        return compiled

    return build


@functools.cache
def _loaded(variant: Variant, device_index: int) -> Any:
    future = _compiling(variant, device_index)
    # A build that failed, as for want of memory, gets another try, and raises in this thread.
    compiled = _builder(variant, device_index)() if future.exception() else future.result()
    with _loading_lock, checked_cache():
        _ = compiled[1, 1, 1]  # loads it on the current device
    return compiled


@functools.cache
def is_tested_build() -> bool:
    """Whether we may pass a kernel's arguments ourselves, past Triton's public launcher."""
    return triton_distribution() in _TESTED_RELEASES and bool(torch.version.cuda)


def constants(**values: Any) -> dict[str, tl.constexpr]:
    return {name: tl.constexpr(value) for name, value in values.items()}


def index_type(*extents: int) -> tl.dtype:
    """32-bit offsets where they fit: they take half the registers and instructions."""
    return tl.int32 if max(extents) < 2**31 else tl.int64


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.value if isinstance(value, Multiple | tl.constexpr) else value


def _c_values(types: tuple[Any, ...], values: tuple[Any, ...]) -> Iterator[Any]:
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _c_values(kind, value)
        elif kind != "constexpr":
            yield _C_TYPES.get(kind, ctypes.c_void_p)(value)


def _host_memory(address: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=dtype)
