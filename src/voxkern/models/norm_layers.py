"""Stand-ins for norm layers. They keep a channels-last activation so, where PyTorch would not."""

import functools
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxkern.models.activation import Activation, mark
from voxkern.models.stand_in import LayerStandIn, suits
from voxkern.norm.ops import normalize
from voxkern.norm.problem import Norm
from voxkern.norm.reference import Running
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch, beside_hopper
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity


class NormForward(LayerStandIn):
    op: ClassVar[str]

    def __call__(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and not torch.compiler.is_compiling():  # which fuses norms
            with torch._C.DisableTorchFunctionSubclass():
                reason = self._obstacle(input)
                if reason is None:
                    output = self.normalize(input)
                    plain = type(input) is not Activation
                    return output if plain and self.stock_keeps_format(input) else mark(output)
                trace.note(self.op, LeftToTorch(reason), input)
        return self.stock(input)  # type: ignore[no-any-return]

    def _obstacle(self, input: Tensor) -> str | None:
        if not suits(type(self), type(self.module)):
            return "the layer's class has other code than PyTorch's"
        if Activation.met_compiler:
            return "a separately compiled part needs stock layouts"
        tensors = input, self.module.weight, self.module.bias
        return routing.obstacle(*tensors) or routing.layer_obstacle(input.device)

    def normalize(
        self, input: Tensor, activation: Nonlinearity = IDENTITY, residual: Tensor | None = None
    ) -> Tensor:
        module = self.module
        groups = module.num_groups if self.op == "group_norm" else 1
        norm, running = Norm(self.op, float(module.eps), activation, groups), self.running(input)
        operands = input, module.weight, module.bias
        with beside_hopper():
            return normalize(norm, *operands, running, residual)

    def running(self, input: Tensor) -> Running:
        """Asked once for each call, which it may count."""
        return Running()

    def subtracts_channel_means(self) -> bool:
        """Then a bias before the norm has no effect on its result."""
        return False

    def stock_keeps_format(self, input: Tensor) -> bool:
        raise NotImplementedError


class GroupNormForward(NormForward):
    op, layers = "group_norm", (nn.GroupNorm,)

    def stock_keeps_format(self, input: Tensor) -> bool:
        return _group_norm_keeps_format(input.device)


@functools.cache
def _group_norm_keeps_format(device: torch.device) -> bool:
    """That depends on the device and on PyTorch's version, so it is tried."""
    sample = torch.empty(1, 2, 2, 2, device=device, memory_format=torch.channels_last)
    return not F.group_norm(sample, 1).is_contiguous()


class InstanceNormForward(NormForward):
    op, method = "instance_norm", "_apply_instance_norm"
    layers = nn.InstanceNorm2d, nn.InstanceNorm3d

    def running(self, input: Tensor) -> Running:
        module = self.module
        momentum = float(module.momentum or 0) if self.subtracts_channel_means() else None
        return Running(module.running_mean, module.running_var, momentum)

    def subtracts_channel_means(self) -> bool:
        return bool(self.module.training or not self.module.track_running_stats)

    def stock_keeps_format(self, input: Tensor) -> bool:
        return False


class BatchNormForward(NormForward):
    op, layers = "batch_norm", (nn.BatchNorm2d, nn.BatchNorm3d)

    def running(self, input: Tensor) -> Running:
        module = self.module
        module._check_input_dim(input)
        if module.training and not module.track_running_stats:
            return Running()
        momentum = module.momentum
        if module.training and module.num_batches_tracked is not None:
            batches = module.num_batches_tracked.add_(1)
            momentum = 1 / float(batches) if momentum is None else momentum
        momentum = float(momentum or 0) if self.subtracts_channel_means() else None
        return Running(module.running_mean, module.running_var, momentum)

    def subtracts_channel_means(self) -> bool:
        return bool(self.module.training or self.module.running_mean is None)

    def stock_keeps_format(self, input: Tensor) -> bool:
        return True


NORM_STAND_INS = InstanceNormForward, BatchNormForward, GroupNormForward
