"""All that planners know about a GPU: one spec for each architecture.

A plan is a pure function of a problem and a spec, so any GPU can be planned for anywhere.
Times are in SM cycles. Only sm_90's are measured: other specs scale them by published rates.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

KIB = 1024


class Fit(NamedTuple):
    """Turns a kernel's modelled time into a measured one. `benchmarks/fit_costs.py` prints them."""

    launch: float = 10_000  # cycles that even a tiny problem takes
    compute: float = 1.5  # times the cycles of the kernel's own model
    memory: float = 1.2  # times the cycles that its operands take to cross DRAM


class MainLoop(NamedTuple):
    """Unit costs in a kernel's own model, which picks its tile. A row is one that TMA loads."""

    l2_bytes: float = 33  # that an SM receives in a cycle
    tma_row: float = 0
    tma_weight_row: float = 0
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
    fma_flops: float  # of an SM in a cycle, in fp32 without tensor cores
    dram_bytes: float  # for each SM in a cycle
    dispatch_cycles: float = 0  # charged for each op of PyTorch's that a fallback adds on the host
    cuda_target: str = ""  # what NVRTC builds for
    has_tf32: bool = True  # in PyTorch's own convolutions, whose precision ours must match
    # Why a backend runs no kernel here, or why `auto` picks none though a forced backend may.
    no_triton: str | None = None
    no_hopper: str | None = "it needs an H100 or H200"
    no_auto: str | None = None
    fits: Mapping[str, Fit] = field(default_factory=dict, repr=False)  # by kernel
    loops: Mapping[str, MainLoop] = field(default_factory=dict, repr=False)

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
    fma_flops=256,
    dram_bytes=1600 / 132,
    dispatch_cycles=10_000,
    cuda_target="sm_90a",
    no_hopper=None,
    fits={
        "copy_tiles": Fit(3300, 1.50, 0.81),
        "cublas": Fit(11400, 0.44, 1.10),
        "cublas thin": Fit(12800, 0.47, 1.16),
        "cublas unaligned": Fit(12200, 1.83, 2.01),
        "cublas wgrad": Fit(12000, 0.66, 1.22),
        "cublas wgrad thin": Fit(15700, 0.64, 0.94),
        "cublas wgrad unaligned": Fit(20200, 0.97, 2.54),
        "cudnn": Fit(7100, 0.79, 1.93),
        "cudnn 1x1": Fit(7800, 0.57, 0.99),
        "cudnn dgrad": Fit(21100, 1.01, 1.53),
        "cudnn dgrad 1x1": Fit(19000, 1.09, 0.95),
        "cudnn dgrad erratic": Fit(20300, 1.18, 1.17),
        "cudnn dgrad fp32": Fit(22600, 4.32, 1.20),
        "cudnn dgrad grouped slow": Fit(4300, 1.49, 27.23),
        "cudnn dgrad tf32": Fit(27300, 1.03, 1.16),
        "cudnn erratic": Fit(12700, 0.98, 1.08),
        "cudnn fp32": Fit(17500, 1.24, 4.65),
        "cudnn grouped slow": Fit(7000, 95.28, 12.90),
        "cudnn grouped tuned": Fit(4900, 2.03, 2.43),
        "cudnn strided": Fit(14000, 0.70, 1.05),
        "cudnn tf32": Fit(12200, 0.76, 0.80),
        "cudnn wgrad": Fit(11600, 0.73, 1.95),
        "cudnn wgrad 1x1": Fit(11900, 0.67, 1.12),
        "cudnn wgrad erratic": Fit(15900, 1.34, 2.34),
        "cudnn wgrad fp32": Fit(20200, 2.95, 11.32),
        "cudnn wgrad grouped slow": Fit(53000, 16.23, 45.33),
        "cudnn wgrad grouped tuned": Fit(10500, 1.15, 3.89),
        "cudnn wgrad strided": Fit(18100, 0.55, 2.07),
        "cudnn wgrad tf32": Fit(20300, 1.87, 1.01),
        "cudnn_copy": Fit(8000, 1.50, 1.04),
        "depthwise": Fit(9700, 1.11, 0.89),
        "depthwise_wgrad": Fit(12900, 1.26, 0.86),
        "few_channels": Fit(10500, 1.43, 1.04),
        "few_channels_wgrad": Fit(12600, 1.68, 1.22),
        "halo_conv": Fit(7400, 0.99, 0.80),
        "halo_conv 1x1": Fit(11900, 0.69, 1.07),
        "halo_conv ragged": Fit(10300, 1.23, 1.14),
        "halo_transposed": Fit(10600, 0.82, 0.91),
        "halo_wgrad": Fit(15100, 0.75, 1.08),
        "head": Fit(7800, 0.82, 1.00),
        "im2col_conv": Fit(8700, 1.00, 0.93),
        "im2col_conv 1x1": Fit(11800, 0.78, 1.05),
        "im2col_transposed": Fit(12300, 0.73, 0.96),
        "im2col_wgrad": Fit(16600, 0.80, 1.04),
        "implicit_gemm": Fit(10600, 1.01, 1.16),
        "implicit_gemm fp32": Fit(7800, 4.99, 0.80),
        "implicit_gemm grouped": Fit(12800, 3.95, 1.60),
        "implicit_gemm tf32": Fit(11600, 0.87, 1.10),
        "implicit_gemm unaligned": Fit(9500, 2.16, 0.80),
        "phased_gemm": Fit(14500, 0.95, 1.26),
        "phased_gemm fp32": Fit(18700, 1.53, 2.75),
        "phased_gemm grouped": Fit(54300, 1.61, 1.14),
        "phased_gemm tf32": Fit(9700, 1.03, 1.08),
        "phased_gemm unaligned": Fit(8400, 1.05, 1.04),
        "scattered_gemm": Fit(15700, 0.34, 1.94),
        "scattered_gemm fp32": Fit(10800, 7.63, 1.20),
        "scattered_gemm tf32": Fit(7800, 1.96, 0.80),
        "scattered_gemm unaligned": Fit(7100, 0.71, 0.81),
        "stem": Fit(10500, 0.77, 1.12),
        "sum_splits": Fit(500, 1.50, 0.41),
        "thin_wgrad": Fit(13000, 1.31, 0.94),
        "torch_broadcast": Fit(6100, 1.50, 2.17),
        "torch_op": Fit(5000, 1.50, 0.81),
        "torch_pad": Fit(3300, 1.50, 15.70),
        "weight_gemm": Fit(16100, 0.83, 1.12),
        "weight_gemm fp32": Fit(5800, 2.73, 1.00),
        "weight_gemm grouped": Fit(18000, 3.46, 2.39),
        "weight_gemm tf32": Fit(1300, 4.47, 0.81),
        "weight_gemm unaligned": Fit(17900, 2.07, 0.89),
    },
    loops={
        "halo_conv": MainLoop(40, 1.7, stall_row=0.17, barrier=350, epilogue=300, store=17),
        "im2col_conv": MainLoop(
            *(33, 2, 1.4, 0.08),
            epilogue=300,
            store=19,
            split_store=30,
            split_launch=4000,
            split_sums=600,
        ),
        "halo_wgrad": MainLoop(28, 1.7, stall_row=0.17, epilogue=3000, store=1 / 8, split_sums=400),
        "im2col_wgrad": MainLoop(tma_row=2.8, store=1 / 5, split_sums=380),
        "depthwise": MainLoop(28, instructions=3.4),
        "gemm": MainLoop(33, store=0.1, split_launch=4000, split_sums=400, instructions=16),
    },
)


def _unmeasured(
    architecture: str, sms: int, shared_kib: int, gigahertz: float, flops: float, dram: float
) -> GpuSpec:
    spec = replace(SM90, architecture=architecture, cuda_target=architecture, sms=sms)
    spec = replace(spec, gigahertz=gigahertz, tensor_flops=flops, dram_bytes=dram)
    return replace(spec, shared_bytes=shared_kib * KIB, no_hopper=GpuSpec.no_hopper)


SPECS = {
    spec.architecture: spec
    for spec in (
        replace(_unmeasured("sm_80", 108, 163, 1.41, 2048, 13), fma_flops=128),  # A100
        _unmeasured("sm_86", 82, 99, 1.70, 512, 6.7),  # RTX 3090
        _unmeasured("sm_89", 128, 99, 2.52, 512, 3.1),  # RTX 4090
        SM90,  # H100
        _unmeasured("sm_100", 148, 227, 1.85, 8192, 28),  # B200
        _unmeasured("sm_120", 170, 99, 2.41, 512, 4.4),  # RTX 5090
    )
}


def spec_for(kind: str, architecture: str, sms: int) -> GpuSpec:
    """A GPU with no spec gets an A100's rates, and the least shared memory that Triton drives."""
    if architecture in SPECS:
        return replace(SPECS[architecture], sms=sms)
    spec = replace(SPECS["sm_80"], kind=kind, architecture=architecture, sms=sms)
    spec = replace(spec, shared_bytes=64 * KIB, cuda_target="", has_tf32=kind == "cuda")
    if kind == "cuda" and int(architecture.removeprefix("sm_")) < 80:
        reason = f"Triton supports sm_80 and later, and this is {architecture}"
        return replace(spec, has_tf32=False, no_auto=reason)
    return replace(spec, no_auto="the tensors are on the CPU" if kind == "cpu" else None)
