"""Builds Triton kernels for one GPU and prints what they use. The interpreter must be off."""

import ctypes
import gc
import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
from support import BF16, F32, H100, OTHER_GPUS, preferring, problem_of
from triton import knobs
from triton.backends.compiler import GPUTarget

from voxkern.conv.backward_plan import Backward, plan_backward
from voxkern.conv.cuda.hopper import halo_fp16
from voxkern.conv.select import select
from voxkern.fusion import attention_sum
from voxkern.norm import backward_plan as norm_backward
from voxkern.norm import plan as norm
from voxkern.norm.problem import Backward as NormBackward
from voxkern.norm.problem import Grouping, Norm, statistics_meta
from voxkern.norm.problem import Problem as Normalization
from voxkern.permute import plan as permute
from voxkern.pointwise import plan as pointwise
from voxkern.pointwise.problem import Instruction, Operand, Prologue
from voxkern.pointwise.problem import Problem as Pass
from voxkern.pointwise.source import FORMULAS
from voxkern.pool import plan as pool
from voxkern.pool.problem import Problem as Pooling
from voxkern.pool.problem import parse_window
from voxkern.reduce import plan as reduce
from voxkern.reduce.problem import Problem as Reduction
from voxkern.resample import plan as resample
from voxkern.resample.problem import Average, Linear
from voxkern.runtime.activation import IDENTITY, SILU, Activation
from voxkern.runtime.strided import Strided
from voxkern.runtime.tensor_meta import TensorMeta

ARCHITECTURES = ("sm_80", "sm_90", "sm_120", "gfx942")
CAUSAL = problem_of((1, 128, 4, 64, 64), (128, 128, 3, 3, 3), padding=[(0, 0), 1, 1])
EARLIER = TensorMeta.dense((1, 128, 2, 64, 64), BF16, channels_last=True)
JOINED = problem_of((1, 64, 8, 64, 64), (64, 128, 3, 3, 3), padding=1, padding_mode="reflect")
JOINED = JOINED._replace(earlier=JOINED.input, joins_channels=True)
PROBLEMS = {
    "wide": problem_of((1, 256, 8, 64, 64), (256, 256, 3, 3, 3), last=False, padding=1),
    "medium": problem_of(
        (1, 96, 8, 128, 128), (96, 96, 3, 3, 3), padding=1, padding_mode="replicate"
    ),
    "thin": problem_of((2, 32, 512, 512), (32, 32, 3, 3), torch.float16, stride=2),
    "stem": problem_of((8, 3, 224, 224), (64, 3, 7, 7), BF16, stride=2, padding=3),
    "tf32": problem_of((1, 64, 512, 512), (64, 64, 3, 3), F32, tf32=True, padding=1),
    "fp32": problem_of((1, 64, 512, 512), (64, 64, 3, 3), F32, padding=1),
    "64-bit": problem_of((1, 128, 33, 720, 1280), (128, 128, 3, 3, 3), padding=1),
    "folded": problem_of(
        (1, 128, 4, 64, 64), (128, 128, 3, 3, 3), last=False, padding=1, upsample=2
    ),
    "few": problem_of((8, 4, 96, 96, 96), (4, 4, 5, 5, 5), padding=2),
    "causal": CAUSAL._replace(earlier=EARLIER, residual=CAUSAL.input, activation=SILU),
}
PROBLEMS["winograd"] = PROBLEMS["causal"]._replace(algorithm="winograd")
PER_CHANNEL = TensorMeta.dense((1, 128, 1, 1, 1), F32, channels_last=True)
PER_PIXEL = TensorMeta.dense((1, 1, 4, 64, 64), F32, channels_last=True)
NORM_AND_SILU = (
    *(Instruction("operand", (position,)) for position in range(3)),
    Instruction("scalar", (0,)),
    *map(Instruction, ("mul", "mul", "add", "silu"), ((0, 1), (4, 2), (5, 3), (6,))),
)
PROBLEMS["winograd fused"] = PROBLEMS["winograd"]._replace(
    prologue=Prologue((PER_CHANNEL, PER_PIXEL), ("0x1p0",), NORM_AND_SILU),
    activation=IDENTITY,
    grouping=Grouping(32),
)
PROBLEMS["winograd squares"] = PROBLEMS["winograd"]._replace(sums_squares=True)


BACKWARD = {
    "wide": problem_of((2, 128, 32, 32, 32), (256, 128, 3, 3, 3), stride=2, padding=1),
    "stem": problem_of((2, 1, 64, 64, 64), (32, 1, 3, 3, 3), last=False, padding=1),
    "head": problem_of((2, 32, 64, 64, 64), (3, 32, 1, 1, 1)),
    "pointwise": problem_of((2, 32, 64, 64, 64), (64, 32, 1, 1, 1)),
    "few": problem_of((8, 4, 96, 96, 96), (4, 4, 5, 5, 5), padding=2),
    "fp32": problem_of((1, 64, 256, 256), (64, 64, 2, 2), F32, stride=2),
}


def plans(device):
    for name, problem in BACKWARD.items():
        operands = problem.output(), problem.input, problem.weight, problem.params
        backward = Backward(*operands, (problem.dtype, F32, F32))
        yield f"{name} backward", plan_backward(backward, device, "triton").plan
    for op in ("group_norm", "rms_norm"):
        input = TensorMeta.dense((2, 32, 64, 64, 64), BF16, channels_last=True)
        affine = [TensorMeta((32,), (1,), F32)] * 2
        statistics = statistics_meta(op, input.shape) if op == "group_norm" else None
        wanted = True, True, True, False
        backward = NormBackward(Norm(op, 1e-6, SILU, 8), wanted, input, input, *affine)
        backward = backward._replace(statistics=statistics)
        yield f"{op} backward", norm_backward.plan_backward(backward, device)
    leaky = Norm("instance_norm", 1e-6, Activation("leaky_relu", 0.1))
    backward = NormBackward(leaky, (True,) * 4, input, input, *affine, affine[0])
    statistics = statistics_meta(leaky.op, input.shape)
    backward = backward._replace(statistics=statistics, kept=input, added=input)
    yield "prelu backward", norm_backward.plan_backward(backward, device)
    for name, problem in PROBLEMS.items():
        yield name, select(problem, device, "triton")
    for shape, strides in (
        ((4096, 4096), (1, 4096)),
        ((2**20, 3), (1, 2**20)),
        ((99, 64, 64), (64, 6336, 1)),
    ):
        yield "permute", permute.plan(TensorMeta(shape, strides, BF16))
    matrix = TensorMeta.dense((2**16, 4096), BF16, channels_last=False)
    for dims in ((0,), (1,)):
        for op, dtype in (("amax", BF16), ("argmin", torch.int64), ("var_mean", BF16)):
            yield op, reduce.plan(Reduction(op, matrix, dims, False, dtype), device)
        gradient = Reduction("gradient", matrix, dims, False, BF16)
        yield "gradient", reduce.plan_gradient(gradient, (F32, None, BF16, BF16))
    for last, stride in itertools.product((False, True), (1, 2)):
        pooling = Pooling(
            TensorMeta.dense((2, 64, 32, 56, 56), BF16, channels_last=last),
            parse_window(3, stride, 1, 1, False),
        )
        yield "pool", pool.plan(pooling, device, taps=True, indices=False)
        yield "pool", pool.plan(pooling, device, taps=False, indices=False)
        yield "pool", pool.plan_gradient(pooling)
        yield "pool", pool.plan_gradient(pooling, adds=True)
    for op, last in itertools.product(("group_norm", "rms_norm"), (False, True)):
        input = TensorMeta.dense((1, 96, 4, 240, 416), BF16, channels_last=last)
        weight = TensorMeta((96,), (1,), BF16)
        problem = Normalization(Norm(op, 1e-6, SILU, 32), input, False, input, weight, weight)
        residual = input if last and op == "group_norm" else None
        yield op, norm.plan(problem._replace(residual=residual), device)
    tracked = input, None, weight, weight
    yield "tracking", norm.plan_running_update(tracked, Norm("instance_norm", 1e-5), 0.1, device)
    for last in (False, True):
        yield "pass", pointwise.plan(every_formula(last))
    yield "shuffle", select(CAUSAL._replace(shuffle=(2, 2, 2), gain=CAUSAL.bias), device, "triton")
    with_statistics = select(CAUSAL._replace(grouping=Grouping(32)), H100, "hopper")
    del with_statistics.steps[0]  # the convolution is no Triton kernel
    yield "partials", with_statistics
    along_depth = halo_fp16.launches(CAUSAL, H100)
    del along_depth.steps[2:]
    yield "taps", along_depth
    yield "cat", select(JOINED, device, "triton")
    small, large = (TensorMeta.dense((2, 32, n, n, n), BF16, channels_last=True) for n in (32, 64))
    linear, average = Linear((0.5,) * 3, (-0.25,) * 3), Average((3,) * 3, (2,) * 3, (1,) * 3, False)
    yield "linear", resample.plan(small, large, linear)
    yield "linear back", resample.plan_linear_gradient(large, small, linear)
    yield "average", resample.plan(large, small, average)
    yield "average back", resample.plan_average_gradient(small, large, average, adds=True)
    shapes = (1, 2240, 384), (1, 2240, 5, 384), (1, 14400, 384)
    query, results, key = (TensorMeta.dense(shape, BF16, channels_last=False) for shape in shapes)
    log_sums = TensorMeta.dense((1, 5, 2240), F32, channels_last=False)
    yield "attention", attention_sum.plan(query, None, results, log_sums, query, key)


def every_formula(channels_last):
    """Of a whole operand, one for each channel and one for each pixel."""
    shapes = (2, 96, 64, 64), (2, 96, 1, 1), (2, 1, 64, 64)
    layouts = [TensorMeta.dense(shape, BF16, channels_last=channels_last) for shape in shapes]
    operands = tuple(Operand(Strided.of(*layout[:2]), BF16, True) for layout in layouts)
    code = [*(Instruction("operand", (at,)) for at in (2, 1, 0)), Instruction("scalar", (0,))]
    for turn, op in enumerate(FORMULAS):
        code.append(Instruction(op, (len(code) - 1, 2 - turn % 3)))
    return Pass(shapes[0], layouts[0], operands, (0.5,), tuple(code), 1)


def spilled(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"vgpr_spill_count: +(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def takes_our_arguments(kernel, launch):
    """A graph's node passes them itself, without Triton's launcher."""
    header = kernel.asm["ptx"].split(".entry")[1].split(")")[0]
    ours = launch.driver_arguments([512] * len(launch.tensors))
    declared = re.findall(r"\.param \.[a-z](\d+)", header)
    return list(map(int, declared)) == [8 * ctypes.sizeof(value) for value in ours]


def build_all(architecture):
    (device,) = (gpu for gpu in (H100, *OTHER_GPUS) if gpu.architecture == architecture)
    target = (
        GPUTarget("hip", architecture, 64)
        if device.kind == "hip"
        else GPUTarget("cuda", int(architecture[3:]), 32)
    )
    with preferring("few_channels", "few_channels_wgrad"):
        all_plans = list(plans(device))
    turns, built = itertools.cycle([*ARCHITECTURES, None, None]), set()
    for name, plan in all_plans:
        for launch, _ in plan.steps:
            # CI has time for each kernel on every GPU, and for most further variants on one.
            wanted = next(turns) == architecture or name == "wide" or torch.cuda.is_available()
            if launch.kernel in built and not wanted:
                continue
            built.add(launch.kernel)
            kernel = launch.variant.compile(target)
            assert device.kind == "hip" or takes_our_arguments(kernel, launch), kernel.name
            yield {
                "name": f"{name} {kernel.name}",
                "kernel": kernel.name,
                "spilled": spilled(kernel),
                "fits": kernel.metadata.shared <= device.shared_bytes,
                "tensor_cores": bool(
                    re.search(r"mma\.|v_mfma", kernel.asm.get("ptx") or kernel.asm["amdgcn"])
                ),
            }


if __name__ == "__main__":
    gc.freeze()  # or each collection would walk all of PyTorch's objects
    print(json.dumps(list(build_all(sys.argv[1]))))
