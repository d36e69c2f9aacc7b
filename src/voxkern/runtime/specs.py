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
        "copy_tiles": Fit(3000, 1.50, 0.85),
        "cublas": Fit(10100, 0.44, 1.09),
        "cublas thin": Fit(11500, 0.43, 1.16),
        "cublas unaligned": Fit(10600, 2.28, 1.94),
        "cublas wgrad": Fit(13600, 0.64, 1.18),
        "cublas wgrad thin": Fit(12300, 1.01, 0.90),
        "cublas wgrad unaligned": Fit(11500, 2.42, 3.00),
        "cudnn": Fit(7800, 0.76, 1.94),
        "cudnn 1x1": Fit(8600, 0.50, 1.01),
        "cudnn dgrad": Fit(21000, 0.97, 1.63),
        "cudnn dgrad 1x1": Fit(17400, 1.04, 0.98),
        "cudnn dgrad erratic": Fit(18700, 1.19, 1.28),
        "cudnn dgrad fp32": Fit(35300, 4.10, 1.20),
        "cudnn dgrad grouped slow": Fit(16800, 80, 9.73),
        "cudnn dgrad tf32": Fit(27500, 1.03, 1.16),
        "cudnn erratic": Fit(11400, 0.96, 1.07),
        "cudnn fp32": Fit(16100, 1.22, 4.85),
        "cudnn grouped slow": Fit(5200, 85.54, 11.61),
        "cudnn grouped tuned": Fit(6700, 2.13, 1.24),
        "cudnn strided": Fit(14400, 0.69, 1.00),
        "cudnn tf32": Fit(10200, 0.74, 0.81),
        "cudnn wgrad": Fit(11500, 0.71, 2.06),
        "cudnn wgrad 1x1": Fit(13600, 0.63, 1.17),
        "cudnn wgrad erratic": Fit(14200, 1.32, 2.50),
        "cudnn wgrad fp32": Fit(46600, 2.85, 10.25),
        "cudnn wgrad grouped slow": Fit(72300, 14.48, 14.44),
        "cudnn wgrad grouped tuned": Fit(13400, 4, 3),
        "cudnn wgrad strided": Fit(16600, 0.51, 2.08),
        "cudnn wgrad tf32": Fit(20100, 1.85, 1.02),
        "cudnn_copy": Fit(7700, 1.50, 1.00),
        "depthwise": Fit(9400, 1.11, 0.85),
        "depthwise_wgrad": Fit(12600, 1.20, 0.86),
        "few_channels": Fit(11700, 1.42, 0.98),
        "few_channels_wgrad": Fit(12600, 1.68, 1.22),
        "halo_conv": Fit(7800, 0.97, 0.80),
        "halo_conv 1x1": Fit(12500, 0.69, 1.06),
        "halo_conv ragged": Fit(10300, 1.25, 1.20),
        "halo_transposed": Fit(9900, 0.86, 0.91),
        "halo_wgrad": Fit(14500, 0.75, 1.09),
        "head": Fit(9400, 1.70, 0.92),
        "im2col_conv": Fit(9400, 0.98, 0.92),
        "im2col_conv 1x1": Fit(12500, 0.78, 1.04),
        "im2col_transposed": Fit(11900, 0.74, 0.99),
        "im2col_wgrad": Fit(17100, 0.77, 1.06),
        "implicit_gemm": Fit(11100, 1.03, 1.15),
        "implicit_gemm fp32": Fit(8300, 4.92, 0.80),
        "implicit_gemm grouped": Fit(12700, 3.80, 1.59),
        "implicit_gemm tf32": Fit(11900, 0.90, 1.09),
        "implicit_gemm unaligned": Fit(10500, 2.20, 0.80),
        "phased_gemm": Fit(14300, 0.96, 1.25),
        "phased_gemm fp32": Fit(18900, 1.53, 2.75),
        "phased_gemm grouped": Fit(18700, 1.97, 1.11),
        "phased_gemm tf32": Fit(10100, 1.03, 1.08),
        "phased_gemm unaligned": Fit(8700, 1.08, 0.97),
        "scattered_gemm": Fit(9700, 0.47, 1.92),
        "scattered_gemm fp32": Fit(10900, 7.63, 1.20),
        "scattered_gemm tf32": Fit(8200, 1.96, 0.81),
        "scattered_gemm unaligned": Fit(7400, 0.71, 0.81),
        "stem": Fit(11200, 0.78, 1.13),
        "sum_splits": Fit(500, 1.50, 0.43),
        "thin_wgrad": Fit(13700, 1.31, 0.93),
        "torch_broadcast": Fit(6100, 1.50, 2.67),
        "torch_op": Fit(3900, 1.50, 1.23),
        "torch_pad": Fit(10800, 1.50, 11.05),
        "weight_gemm": Fit(16500, 0.80, 1.13),
        "weight_gemm fp32": Fit(5700, 2.74, 0.99),
        "weight_gemm grouped": Fit(18000, 3.26, 2.44),
        "weight_gemm tf32": Fit(1400, 4.55, 0.81),
        "weight_gemm unaligned": Fit(17200, 1.99, 0.97),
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
