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
        "cublas": Fit(11100, 0.44, 1.09),
        "cublas thin": Fit(12700, 0.41, 1.16),
        "cublas unaligned": Fit(11100, 2.34, 2.04),
        "cublas wgrad": Fit(10300, 0.65, 1.19),
        "cublas wgrad thin": Fit(13600, 1.08, 0.87),
        "cublas wgrad unaligned": Fit(13400, 2.40, 3.00),
        "cudnn": Fit(7300, 0.76, 1.99),
        "cudnn 1x1": Fit(8100, 0.56, 1.03),
        "cudnn dgrad": Fit(21700, 0.97, 1.79),
        "cudnn dgrad 1x1": Fit(19300, 1.05, 0.95),
        "cudnn dgrad erratic": Fit(20600, 1.25, 1.30),
        "cudnn dgrad fp32": Fit(35800, 4.09, 1.20),
        "cudnn dgrad grouped slow": Fit(17800, 80, 9.83),
        "cudnn dgrad tf32": Fit(27600, 1.02, 1.15),
        "cudnn erratic": Fit(12600, 1.01, 1.06),
        "cudnn fp32": Fit(18300, 1.25, 4.64),
        "cudnn grouped slow": Fit(6800, 92.69, 11.23),
        "cudnn grouped tuned": Fit(6600, 2.17, 1.24),
        "cudnn strided": Fit(14700, 0.71, 0.99),
        "cudnn tf32": Fit(12800, 0.74, 0.80),
        "cudnn wgrad": Fit(11700, 0.73, 2.03),
        "cudnn wgrad 1x1": Fit(10100, 0.65, 1.13),
        "cudnn wgrad erratic": Fit(16000, 1.38, 2.34),
        "cudnn wgrad fp32": Fit(47300, 2.85, 10.23),
        "cudnn wgrad grouped slow": Fit(75800, 13.82, 14.24),
        "cudnn wgrad grouped tuned": Fit(13400, 4, 3),
        "cudnn wgrad strided": Fit(18800, 0.57, 1.97),
        "cudnn wgrad tf32": Fit(20800, 1.85, 0.96),
        "cudnn_copy": Fit(7800, 1.50, 1.02),
        "depthwise": Fit(9300, 1.11, 0.85),
        "depthwise_wgrad": Fit(13000, 1.17, 0.84),
        "few_channels": Fit(10300, 1.43, 1.02),
        "few_channels_wgrad": Fit(12600, 1.68, 1.22),
        "halo_conv": Fit(7400, 0.97, 0.80),
        "halo_conv 1x1": Fit(11700, 0.70, 1.06),
        "halo_conv ragged": Fit(10100, 1.22, 1.15),
        "halo_transposed": Fit(10100, 0.84, 0.91),
        "halo_wgrad": Fit(13600, 0.80, 1.10),
        "head": Fit(8300, 0.81, 1.00),
        "im2col_conv": Fit(8700, 0.98, 0.92),
        "im2col_conv 1x1": Fit(11700, 0.78, 1.04),
        "im2col_transposed": Fit(12400, 0.72, 0.95),
        "im2col_wgrad": Fit(16900, 0.82, 0.92),
        "implicit_gemm": Fit(10500, 1.04, 1.14),
        "implicit_gemm fp32": Fit(7900, 5.02, 0.80),
        "implicit_gemm grouped": Fit(12400, 3.75, 1.42),
        "implicit_gemm tf32": Fit(11200, 0.91, 1.08),
        "implicit_gemm unaligned": Fit(9200, 2.24, 0.80),
        "phased_gemm": Fit(14500, 0.95, 1.27),
        "phased_gemm fp32": Fit(18900, 1.53, 2.74),
        "phased_gemm grouped": Fit(17700, 1.96, 1.12),
        "phased_gemm tf32": Fit(10200, 0.95, 1.07),
        "phased_gemm unaligned": Fit(8700, 1.03, 1.07),
        "scattered_gemm": Fit(16200, 0.08, 1.92),
        "scattered_gemm fp32": Fit(11000, 7.62, 1.20),
        "scattered_gemm tf32": Fit(8300, 1.95, 0.80),
        "scattered_gemm unaligned": Fit(7300, 0.71, 0.80),
        "stem": Fit(10100, 0.87, 1.11),
        "sum_splits": Fit(500, 1.50, 0.44),
        "thin_wgrad": Fit(13200, 1.36, 0.94),
        "torch_broadcast": Fit(7400, 1.50, 2.54),
        "torch_op": Fit(4600, 1.50, 1.24),
        "torch_pad": Fit(11000, 1.50, 10.95),
        "weight_gemm": Fit(16100, 0.85, 1.05),
        "weight_gemm fp32": Fit(5700, 2.74, 0.99),
        "weight_gemm grouped": Fit(19100, 3.16, 2.28),
        "weight_gemm tf32": Fit(1100, 4.44, 0.82),
        "weight_gemm unaligned": Fit(16700, 2.09, 0.92),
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
