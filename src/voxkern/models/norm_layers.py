"""Stand-ins for norm layers. They keep a channels-last activation so, where PyTorch would not."""

import functools
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxkern.models.activation import Activation, mark
from voxkern.models.stand_in import LayerStandIn, suits
from voxkern.norm.ops import batch_norm, group_norm, instance_norm
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch, current_backend


class _NormForward(LayerStandIn):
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
        tensors, backend = (input, self.module.weight, self.module.bias), current_backend()
        if backend == "hopper":
            return "only convolutions have a Hopper kernel"
        if Activation.met_compiler:
            return "a separately compiled part needs stock layouts"
        if routing.needs_gradient(*tensors):  # on any backend, for a checkpoint's sake
            return "PyTorch's backward pass is faster after its own forward pass"
        return routing.obstacle(*tensors) or routing.obstacle_on(input.device, backend)

    def normalize(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def stock_keeps_format(self, input: Tensor) -> bool:
        raise NotImplementedError


class GroupNormForward(_NormForward):
    op, layers = "group_norm", (nn.GroupNorm,)

    def normalize(self, input: Tensor) -> Tensor:
        module = self.module
        return group_norm(input, module.num_groups, module.weight, module.bias, module.eps)

    def stock_keeps_format(self, input: Tensor) -> bool:
        return _group_norm_keeps_format(input.device)


@functools.cache
def _group_norm_keeps_format(device: torch.device) -> bool:
    """That depends on the device and on PyTorch's version, so it is tried."""
    sample = torch.empty(1, 2, 2, 2, device=device, memory_format=torch.channels_last)
    return not F.group_norm(sample, 1).is_contiguous()


class InstanceNormForward(_NormForward):
    op, method = "instance_norm", "_apply_instance_norm"
    layers = nn.InstanceNorm2d, nn.InstanceNorm3d

    def normalize(self, input: Tensor) -> Tensor:
        module = self.module
        tensors = module.running_mean, module.running_var, module.weight, module.bias
        measures = module.training or not module.track_running_stats
        return instance_norm(input, *tensors, measures, module.momentum or 0.0, module.eps)

    def stock_keeps_format(self, input: Tensor) -> bool:
        return False


class BatchNormForward(_NormForward):
    op, layers = "batch_norm", (nn.BatchNorm2d, nn.BatchNorm3d)

    def normalize(self, input: Tensor) -> Tensor:
        module = self.module
        module._check_input_dim(input)
        running, momentum = (module.running_mean, module.running_var), module.momentum
        if module.training and not module.track_running_stats:
            running = None, None
        elif module.training and module.num_batches_tracked is not None:
            batches = module.num_batches_tracked.add_(1)
            momentum = 1 / float(batches) if momentum is None else momentum
        measures = module.training or running[0] is None
        options = measures, momentum or 0.0, module.eps
        return batch_norm(input, *running, module.weight, module.bias, *options)

    def stock_keeps_format(self, input: Tensor) -> bool:
        return True
