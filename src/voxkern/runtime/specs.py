"""All that planners know about a GPU: one spec for each architecture.

A plan is a pure function of a problem and a spec, so any GPU can be planned for anywhere.
Times are in SM cycles. Only sm_90's are measured: other specs scale them by published rates.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

KIB = 1024
_POSES = "sm_80", "sm_86", "sm_89"  # later GPUs have instructions that their successors lack


class Fit(NamedTuple):
    """Turns a kernel's modelled time into a measured one. `benchmarks/costs.py` prints them."""

    launch: float = 10_000  # cycles that even a tiny problem takes
    compute: float = 1.5  # times the cycles of the kernel's own model
    memory: float = 1.2  # times the cycles that its operands take to cross DRAM


class MainLoop(NamedTuple):
    """Unit costs in a kernel's own model, which picks its tile. A row is one that TMA loads."""

    l2_bytes: float = 33  # that an SM receives in a cycle
    tma_row: float = 0
    tma_weight_row: float = 0
    copied_row: float = 0  # this and the next, of 32 bytes by `cp.async`
    copied_weight_row: float = 0
    stall_row: float = 0  # for which writing a row to shared memory holds up the tensor cores
    barrier: float = 0  # for each stage
    epilogue: float = 0  # for each tile
    store: float = 0  # for each unit of output, as the kernel's model counts them
    split_store: float = 0  # the same, for a split's fp32 accumulators
    split_launch: float = 0
    split_sums: float = 0  # the fp32 values that the whole GPU adds up in a cycle
    instructions: float = 0  # that an SM issues in a cycle


@dataclass(frozen=True, eq=False)
class GpuSpec:
    kind: str  # "cuda", "hip", "xpu", "cpu", ...
    architecture: str  # "sm_90", "gfx942", ...
    sms: int
    shared_bytes: int  # the most that one block may use
    gigahertz: float
    tensor_flops: float  # of an SM in a cycle, on 16-bit operands with fp32 accumulators
    mma_flops: float  # the same, by `mma.sync`
    fma_flops: float  # of an SM in a cycle, in fp32 without tensor cores
    dram_bytes: float  # for each SM in a cycle
    dispatch_cycles: float = 0  # charged for each op of PyTorch's that a fallback adds on the host
    margin: float = 1  # by which a kernel of ours must beat PyTorch's cost
    cuda_target: str = ""  # what NVRTC builds for
    runs_on: str = ""  # the architecture of a newer GPU that poses as this one
    has_tf32: bool = True  # in PyTorch's own convolutions, whose precision ours must match
    # Why a backend runs no kernel here, or why `auto` picks none though a forced backend may.
    no_triton: str | None = None
    no_ampere: str | None = None
    no_hopper: str | None = "it needs an H100 or H200"
    no_auto: str | None = None
    fits: Mapping[str, Fit] = field(default_factory=dict, repr=False)  # by kernel
    loops: Mapping[str, MainLoop] = field(default_factory=dict, repr=False)
    # What `voxkern tune` has measured on this very GPU, by kind of layer and then by candidate.
    tuned: Mapping[str, Mapping[str, float]] = field(default_factory=dict, repr=False)

    @property
    def cuda_backend(self) -> str:
        """The generation of our CUDA kernels that is planned for."""
        return "ampere" if self.no_hopper else "hopper"

    @functools.cached_property
    def without_hopper(self) -> "GpuSpec":
        """What the `ampere` backend plans with."""
        return self if self.no_hopper else replace(self, no_hopper="the ampere backend was chosen")

    def shared_bytes_each(self, resident_blocks: int) -> int:
        """CUDA reserves 1 KiB for each block on an SM."""
        return (self.shared_bytes + KIB) // resident_blocks - KIB

    def dram_cycles(self, size: float) -> float:
        return size / (self.dram_bytes * self.sms)


SM90 = GpuSpec(
    kind="cuda",
    architecture="sm_90",
    sms=132,
    shared_bytes=227 * KIB,
    gigahertz=1.755,
    tensor_flops=4096,
    mma_flops=2300,
    fma_flops=256,
    dram_bytes=1600 / 132,
    dispatch_cycles=10_000,
    cuda_target="sm_90a",
    no_hopper=None,
    fits={
        "copy_tiles": Fit(4300, 1.50, 0.83),
        "cublas": Fit(10400, 0.37, 1.02),
        "cublas thin": Fit(10100, 0.55, 1.09),
        "cublas unaligned": Fit(10500, 1.96, 2.15),
        "cublas wgrad": Fit(12400, 0.61, 1.25),
        "cublas wgrad thin": Fit(13300, 0.92, 1.08),
        "cublas wgrad unaligned": Fit(18900, 0.95, 2.24),
        "cudnn": Fit(7600, 0.75, 1.94),
        "cudnn 1x1": Fit(7200, 0.50, 1.00),
        "cudnn dgrad": Fit(22400, 1.08, 1.39),
        "cudnn dgrad 1x1": Fit(18900, 1.06, 0.97),
        "cudnn dgrad erratic": Fit(23000, 1.03, 1.59),
        "cudnn dgrad fp32": Fit(24700, 4.31, 1.19),
        "cudnn dgrad tf32": Fit(27900, 1.07, 1.15),
        "cudnn dgrad thin 1x1": Fit(16500, 0.88, 1.03),
        "cudnn erratic": Fit(13400, 0.70, 3.52),
        "cudnn fp32": Fit(18400, 1.24, 4.55),
        "cudnn grouped slow": Fit(5800, 46.43, 22.68),
        "cudnn grouped tuned": Fit(6500, 2.13, 2.06),
        "cudnn native": Fit(4100, 20.37, 1.28),
        "cudnn strided": Fit(19100, 0.79, 1.18),
        "cudnn tf32": Fit(11800, 0.68, 0.81),
        "cudnn thin 1x1": Fit(14700, 0.85, 0.94),
        "cudnn wgrad": Fit(11700, 0.70, 1.80),
        "cudnn wgrad 1x1": Fit(12200, 0.62, 1.25),
        "cudnn wgrad erratic": Fit(16900, 1.33, 1.70),
        "cudnn wgrad fp32": Fit(21100, 2.96, 11.40),
        "cudnn wgrad grouped slow": Fit(20800, 15.32, 34.51),
        "cudnn wgrad grouped tuned": Fit(10800, 1.08, 3.93),
        "cudnn wgrad native": Fit(3400, 157.93, 1.19),
        "cudnn wgrad strided": Fit(17000, 0.57, 2.05),
        "cudnn wgrad tf32": Fit(22900, 1.80, 0.81),
        "cudnn wgrad thin 1x1": Fit(28300, 0.54, 2.29),
        "cudnn_copy": Fit(6100, 1.50, 0.99),
        "depthwise": Fit(9500, 1.13, 0.88),
        "depthwise_wgrad": Fit(13200, 1.38, 0.88),
        "few_channels": Fit(9000, 1.44, 1.15),
        "few_channels_wgrad": Fit(12200, 1.69, 1.23),
        "halo_conv": Fit(9800, 0.85, 0.80),
        "halo_conv 1x1": Fit(9900, 0.61, 1.02),
        "halo_conv ragged": Fit(8700, 1.22, 1.20),
        "halo_transposed": Fit(9500, 0.80, 0.92),
        "halo_wgrad": Fit(13400, 0.83, 1.07),
        "halo_fp16": Fit(15700, 0.87, 0.98),
        "halo_fp16 fp32": Fit(3500, 0.92, 0.78),
        "head": Fit(7800, 0.82, 1.01),
        "im2col_conv": Fit(9700, 0.86, 0.91),
        "im2col_conv 1x1": Fit(10200, 0.65, 1.00),
        "im2col_conv strided": Fit(7500, 1.06, 1.24),
        "im2col_transposed": Fit(11500, 0.70, 0.98),
        "im2col_wgrad": Fit(15300, 0.86, 1.04),
        "im2col_wgrad patches": Fit(19700, 0.63, 1.09),
        "implicit_gemm": Fit(8400, 1.17, 1.26),
        "implicit_gemm fp32": Fit(7900, 5.08, 0.80),
        "implicit_gemm grouped": Fit(13200, 7.10, 1.89),
        "implicit_gemm tf32": Fit(10000, 1.05, 1.16),
        "implicit_gemm unaligned": Fit(7800, 2.04, 0.81),
        "mma_conv": Fit(10000, 1.00, 1.00),
        "mma_wgrad": Fit(13000, 1.00, 1.00),
        "phased_gemm": Fit(12900, 1.04, 1.28),
        "phased_gemm fp32": Fit(18400, 1.54, 2.74),
        "phased_gemm grouped": Fit(54300, 7.23, 1.15),
        "phased_gemm tf32": Fit(12800, 1.06, 1.09),
        "phased_gemm unaligned": Fit(7900, 1.10, 0.94),
        "scattered_gemm": Fit(14700, 0.42, 1.95),
        "scattered_gemm fp32": Fit(10600, 7.64, 1.20),
        "scattered_gemm tf32": Fit(11100, 1.95, 0.80),
        "scattered_gemm unaligned": Fit(6600, 0.70, 0.80),
        "skipped": Fit(5000, 1.50, 1.20),
        "stem": Fit(10300, 0.72, 1.06),
        "sum_splits": Fit(500, 1.50, 0.35),
        "thin_wgrad": Fit(12400, 1.34, 0.91),
        "torch_broadcast": Fit(7300, 1.50, 2.38),
        "torch_op": Fit(5500, 1.50, 0.81),
        "torch_pad": Fit(3000, 1.50, 15.33),
        "transform_input": Fit(4300, 1.50, 0.95),
        "transform_input fused": Fit(4300, 1.50, 1.15),
        "transform_output": Fit(4300, 1.50, 0.88),
        "transform_weight": Fit(4300, 1.50, 1.05),
        "weight_gemm": Fit(16400, 0.81, 1.15),
        "weight_gemm fp32": Fit(5700, 2.74, 0.96),
        "weight_gemm grouped": Fit(21100, 4.62, 2.46),
        "weight_gemm tf32": Fit(1100, 4.40, 0.84),
        "weight_gemm unaligned": Fit(16100, 2.51, 0.86),
        "winograd_gemm": Fit(300, 0.77, 0.53),
        "winograd_products": Fit(300, 0.77, 0.56),
    },
    loops={
        "halo_conv": MainLoop(40, 1.7, stall_row=0.17, barrier=350, epilogue=300, store=17),
        "halo_fp16": MainLoop(epilogue=1000, store=20),
        "im2col_conv": MainLoop(
            tma_row=2,
            tma_weight_row=1.4,
            stall_row=0.08,
            epilogue=300,
            store=19,
            split_store=30,
            split_launch=4000,
            split_sums=600,
        ),
        "halo_wgrad": MainLoop(28, 1.7, stall_row=0.17, epilogue=3000, store=1 / 8, split_sums=400),
        "im2col_wgrad": MainLoop(tma_row=2.8, store=1 / 5, split_sums=380),
        "mma_conv": MainLoop(copied_row=1.12, copied_weight_row=0.46, epilogue=750, store=8),
        "mma_wgrad": MainLoop(copied_row=0.7, epilogue=3000, store=1 / 8, split_sums=400),
        "winograd_products": MainLoop(48, store=0.072),
        "depthwise": MainLoop(28, instructions=3.4),
        "gemm": MainLoop(33, store=0.1, split_launch=4000, split_sums=400, instructions=16),
    },
)


def _unmeasured(name: str, sms: int, kib: int, clock: float, flops: float, dram: float) -> GpuSpec:
    """From published rates. The H100's constants also make up for what its models overrate, such as
    L2's traffic. Here they may promise no more than the peaks, and Triton's GEMMs a little less.
    """

    def cautious(key: str, fit: Fit) -> Fit:
        least = _TRITON_OVER_CUDNN if "_gemm" in key else 1
        compute = max(fit.compute, least) if flops < SM90.tensor_flops else fit.compute
        # Gathering single elements is never bound by the H100's memory, so that rate is unknown.
        memory = max(fit.memory, Fit().memory if key.endswith("unaligned") else _DRAM_SHARE)
        return Fit(fit.launch, compute, memory)

    spec = replace(SM90, architecture=name, cuda_target=name, sms=sms, shared_bytes=kib * KIB)
    spec = replace(spec, gigahertz=clock, tensor_flops=flops, dram_bytes=_DRAM_SHARE * dram)
    fits = {key: cautious(key, fit) for key, fit in SM90.fits.items()}
    spec = replace(spec, mma_flops=min(flops, _A100_FLOPS), fits=fits)
    return replace(spec, no_hopper=GpuSpec.no_hopper, margin=1.25)


_TRITON_OVER_CUDNN = 1.15  # in time, on the H100's wide layers
_DRAM_SHARE = 0.84  # the H100's `dram_bytes`, over its published rate
_A100_FLOPS = 2048  # no later GPU is known to run `mma.sync` much faster
SPECS = {
    "sm_80": replace(_unmeasured("sm_80", 108, 163, 1.41, _A100_FLOPS, 13), fma_flops=128),
    "sm_86": _unmeasured("sm_86", 82, 99, 1.70, 512, 6.7),  # RTX 3090
    "sm_89": _unmeasured("sm_89", 128, 99, 2.52, 512, 3.1),  # RTX 4090
    "sm_90": SM90,  # H100
    "sm_100": _unmeasured("sm_100", 148, 227, 1.85, 8192, 28),  # B200
    "sm_120": _unmeasured("sm_120", 170, 99, 2.41, 512, 4.4),  # RTX 5090
}


def spec_for(kind: str, architecture: str, sms: int) -> GpuSpec:
    """An NVIDIA GPU with no spec gets that of the latest before it. Any other gets an A100's rates,
    and the least shared memory that Triton drives.
    """
    if architecture in SPECS:
        return replace(SPECS[architecture], sms=sms)
    if kind == "cuda" and capability(architecture) >= 80:
        earlier = (name for name in SPECS if capability(name) < capability(architecture))
        spec = replace(SPECS[max(earlier, key=capability)], no_hopper=GpuSpec.no_hopper)
        return replace(spec, architecture=architecture, cuda_target=architecture, sms=sms)
    spec = replace(SPECS["sm_80"], kind=kind, architecture=architecture, sms=sms, has_tf32=False)
    no_ampere = "it needs an NVIDIA GPU of sm_80 or later"
    spec = replace(spec, shared_bytes=64 * KIB, cuda_target="", no_ampere=no_ampere)
    if kind == "cuda":
        return replace(spec, no_auto=f"Triton supports sm_80 and later, and this is {architecture}")
    return replace(spec, no_auto="the tensors are on the CPU" if kind == "cpu" else None)


def posing_as(architecture: str, real: GpuSpec) -> GpuSpec:
    """The spec of an older NVIDIA GPU, whose code `real` is to run, for VOXKERN_ARCH."""
    if architecture == real.architecture:
        return real
    if architecture not in _POSES:
        raise ValueError(f"VOXKERN_ARCH must be one of {_POSES}, but is {architecture!r}")
    if real.kind != "cuda" or capability(real.architecture) < capability(architecture):
        raise ValueError(
            f"VOXKERN_ARCH is {architecture}, whose code {real.architecture} cannot run"
        )
    spec = replace(SPECS[architecture], sms=real.sms, runs_on=real.architecture)
    return replace(spec, shared_bytes=min(spec.shared_bytes, real.shared_bytes))


def capability(architecture: str) -> int:
    return int(architecture.removeprefix("sm_"))
