"""All that planners know about a GPU: one spec for each architecture.

A plan is a pure function of a problem and a spec, so any GPU can be planned for anywhere.
Times are in SM cycles. Only sm_90's are measured: other specs scale them by published rates.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

KIB = 1024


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
    margin: float = 1  # by which a kernel of ours must beat PyTorch's cost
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
        "copy_tiles": Fit(3200, 1.50, 0.81),
        "cublas": Fit(11900, 0.45, 1.10),
        "cublas thin": Fit(13300, 0.49, 1.17),
        "cublas unaligned": Fit(11700, 1.94, 1.90),
        "cublas wgrad": Fit(14000, 0.67, 1.29),
        "cublas wgrad thin": Fit(13300, 0.82, 0.93),
        "cublas wgrad unaligned": Fit(20400, 0.88, 2.47),
        "cudnn": Fit(6600, 0.78, 1.99),
        "cudnn 1x1": Fit(7700, 0.54, 1.10),
        "cudnn dgrad": Fit(21600, 1.02, 1.42),
        "cudnn dgrad 1x1": Fit(19700, 1.11, 0.97),
        "cudnn dgrad erratic": Fit(20000, 1.13, 1.00),
        "cudnn dgrad fp32": Fit(23600, 4.32, 1.20),
        "cudnn dgrad tf32": Fit(27600, 1.06, 1.15),
        "cudnn erratic": Fit(19800, 1.16, 1.02),
        "cudnn fp32": Fit(18300, 1.27, 4.58),
        "cudnn grouped slow": Fit(6700, 43.54, 24.43),
        "cudnn grouped tuned": Fit(5800, 2.11, 2.14),
        "cudnn native": Fit(12700, 24.59, 8.10),
        "cudnn strided": Fit(13700, 0.71, 1.18),
        "cudnn tf32": Fit(12300, 0.73, 0.82),
        "cudnn wgrad": Fit(11800, 0.69, 1.62),
        "cudnn wgrad 1x1": Fit(12300, 0.68, 1.22),
        "cudnn wgrad erratic": Fit(17200, 1.29, 2.32),
        "cudnn wgrad fp32": Fit(20700, 2.96, 11.33),
        "cudnn wgrad grouped slow": Fit(18100, 14.96, 34.99),
        "cudnn wgrad grouped tuned": Fit(10600, 1.11, 3.91),
        "cudnn wgrad native": Fit(5100, 153.06, 1.19),
        "cudnn wgrad strided": Fit(19300, 0.63, 1.44),
        "cudnn wgrad tf32": Fit(22100, 1.89, 0.84),
        "cudnn_copy": Fit(6700, 1.50, 1.03),
        "depthwise": Fit(9700, 1.12, 0.89),
        "depthwise_wgrad": Fit(12700, 1.29, 0.87),
        "few_channels": Fit(11000, 1.42, 1.03),
        "few_channels_wgrad": Fit(12200, 1.68, 1.22),
        "halo_conv": Fit(8800, 0.98, 0.84),
        "halo_conv 1x1": Fit(12100, 0.73, 1.07),
        "halo_conv ragged": Fit(10400, 1.17, 1.20),
        "halo_transposed": Fit(10000, 0.78, 0.93),
        "halo_wgrad": Fit(14600, 0.81, 1.08),
        "head": Fit(8200, 0.83, 1.00),
        "im2col_conv": Fit(8800, 0.99, 0.92),
        "im2col_conv 1x1": Fit(12100, 0.79, 1.05),
        "im2col_transposed": Fit(12800, 0.73, 0.96),
        "im2col_wgrad": Fit(16100, 0.84, 1.16),
        "implicit_gemm": Fit(10600, 1.12, 1.15),
        "implicit_gemm fp32": Fit(8000, 5.15, 0.80),
        "implicit_gemm grouped": Fit(14000, 6.70, 1.47),
        "implicit_gemm tf32": Fit(10700, 1.07, 1.25),
        "implicit_gemm unaligned": Fit(10000, 2.10, 0.80),
        "phased_gemm": Fit(14100, 0.97, 1.46),
        "phased_gemm fp32": Fit(18700, 1.53, 2.75),
        "phased_gemm grouped": Fit(40300, 8.02, 1.20),
        "phased_gemm tf32": Fit(12200, 1.04, 1.09),
        "phased_gemm unaligned": Fit(8300, 1.08, 0.99),
        "scattered_gemm": Fit(16500, 0.39, 1.95),
        "scattered_gemm fp32": Fit(10700, 7.63, 1.20),
        "scattered_gemm tf32": Fit(11600, 1.96, 0.80),
        "scattered_gemm unaligned": Fit(7000, 0.71, 0.81),
        "stem": Fit(10100, 0.80, 1.08),
        "sum_splits": Fit(800, 1.50, 0.29),
        "thin_wgrad": Fit(13300, 1.36, 0.91),
        "torch_broadcast": Fit(6200, 1.50, 2.24),
        "torch_op": Fit(5100, 1.50, 0.81),
        "torch_pad": Fit(3400, 1.50, 15.65),
        "weight_gemm": Fit(15600, 0.87, 1.22),
        "weight_gemm fp32": Fit(5500, 2.74, 0.97),
        "weight_gemm grouped": Fit(22100, 4.28, 1.83),
        "weight_gemm tf32": Fit(1200, 4.28, 0.95),
        "weight_gemm unaligned": Fit(15000, 2.88, 0.86),
    },
    loops={
        "halo_conv": MainLoop(40, 1.7, stall_row=0.17, barrier=350, epilogue=300, store=17),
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
        "depthwise": MainLoop(28, instructions=3.4),
        "gemm": MainLoop(33, store=0.1, split_launch=4000, split_sums=400, instructions=16),
    },
)


def _unmeasured(name: str, sms: int, kib: int, clock: float, flops: float, dram: float) -> GpuSpec:
    spec = replace(SM90, architecture=name, cuda_target=name, sms=sms, shared_bytes=kib * KIB)
    spec = replace(spec, gigahertz=clock, tensor_flops=flops, dram_bytes=dram)
    return replace(spec, no_hopper=GpuSpec.no_hopper, margin=1.25)


SPECS = {
    "sm_80": replace(_unmeasured("sm_80", 108, 163, 1.41, 2048, 13), fma_flops=128),  # A100
    "sm_86": _unmeasured("sm_86", 82, 99, 1.70, 512, 6.7),  # RTX 3090
    "sm_89": _unmeasured("sm_89", 128, 99, 2.52, 512, 3.1),  # RTX 4090
    "sm_90": SM90,  # H100
    "sm_100": _unmeasured("sm_100", 148, 227, 1.85, 8192, 28),  # B200
    "sm_120": _unmeasured("sm_120", 170, 99, 2.41, 512, 4.4),  # RTX 5090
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
