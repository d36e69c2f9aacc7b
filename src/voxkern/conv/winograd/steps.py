"""Adding Winograd's Triton kernels to a plan, whose inputs are a 3D problem's seven operands, and
then its prologue's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxkern.conv.portable.implicit_gemm_plan import has_vectors
from voxkern.conv.problem import Problem
from voxkern.conv.winograd.probes import PROBES, probe
from voxkern.pointwise import source
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, strides_of


class TritonStep(NamedTuple):
    kernel: object
    programs: int
    results: Sequence[Buffer | None]
    operands: Sequence[Buffer | None]
    arguments: dict[str, object]
    warps: int
    registers: int | None = None

    def add_to(self, plan: LaunchPlan, bundled: int = 0) -> None:
        buffers = *self.results, *self.operands
        tensors = tuple(buffer and buffer.layout for buffer in buffers)
        launch = TritonLaunch(
            self.kernel,
            self.programs,
            tensors,
            self.arguments,
            self.warps,
            outputs=len(self.results),
            registers=self.registers,
            bundled=bundled,
        )
        plan.add(launch, *buffers)

    def add_with_prologue(self, plan: LaunchPlan, volume: Problem) -> None:
        """For a kernel that also takes the prologue's function, operands, strides and scalars."""
        prologue, bundle = volume.prologue, plan.inputs[7:]
        arguments = self.arguments | {
            "operand_strides": tuple(_strides(buffer.layout) for buffer in bundle) or None,
            "scalars": (prologue and tuple(map(float.fromhex, prologue.scalars))) or None,
        }
        arguments |= constants(PROLOGUE=prologue and source.prologue(prologue.instructions))
        operands = [*self.operands, *(bundle or [None])]
        self._replace(operands=operands, arguments=arguments).add_to(plan, len(bundle))


def new_plan(volume: Problem) -> LaunchPlan:
    return LaunchPlan("", *volume.operands, *[None] * (7 - len(volume.operands)))


def input_arguments(volume: Problem) -> dict[str, object]:
    """For a kernel that reads the input and any earlier part in place."""
    vectors, earlier = has_vectors(volume), volume.earlier
    joined_multiple = volume.input.vector if volume.joins_channels else 1
    return {
        "in_size": volume.joined_shape[2:],
        "input_strides": strides_of(volume.input, vectors),
        "earlier_strides": earlier and strides_of(earlier, vectors),
        "earlier_size": earlier and Multiple(volume.earlier_size, joined_multiple),
    } | constants(REPLICATE=volume.params.replicate, JOINS_CHANNELS=volume.joins_channels)


def weight_arguments(weight: TensorMeta) -> dict[str, object]:
    """For a kernel that reads a channels-last weight, whose taps may have gaps between them."""
    channels, pitch = weight.shape[1], weight.strides[4]
    return {
        "channels": Multiple(channels, math.gcd(channels, 8)),
        "pitch": Multiple(pitch, math.gcd(pitch, weight.vector)),
    } | constants(DEPTH=weight.shape[2])


def add_probes(plan: LaunchPlan, volume: Problem) -> Buffer:
    probes = plan.scratch(TensorMeta.flat(3 * PROBES.value, torch.float64))
    arguments = input_arguments(volume) | weight_arguments(volume.weight) | constants(TILE=256)
    arguments |= {"out_shape": volume.output().shape, "before": volume.params.before}
    input, weight, _, earlier = plan.inputs[:4]
    operands = input, earlier, weight
    # Given no count of registers, ptxas spills to stay at 64.
    step = TritonStep(probe, PROBES.value, [probes], operands, arguments, warps=16, registers=128)
    step.add_with_prologue(plan, volume)
    return probes


def _strides(operand: TensorMeta) -> tuple[object, ...]:
    """A prologue's operand's strides, as `load_at` takes them."""
    given = strides_of(operand, operand.shape[1] > 1 and operand.has_channel_vectors())
    axes = zip(operand.shape, given, strict=True)
    return tuple(step if size > 1 else None for size, step in axes)
