"""Which kernel of this folder is made for a layer. A reason says why it does not take this one."""

from voxkern.conv.hopper.direct import depthwise, narrow, thin_wgrad, widen
from voxkern.conv.hopper.direct.halo import THIN
from voxkern.conv.problem import Problem, WeightProblem
from voxkern.runtime.backend import LeftToTorch
from voxkern.runtime.device import Device
from voxkern.runtime.pipeline import Pipeline


def plan(problem: Problem, device: Device, backend: str) -> Pipeline | LeftToTorch | None:
    """None for a layer with enough channels for wgmma. A transposed one needs no flipping."""
    out_channels, in_channels = problem.ordinary().weight.shape[:2]
    if problem.window.groups > 1:
        if min(in_channels, out_channels // problem.window.groups) >= 16:
            return None
        reason = _depthwise_obstacle(problem, backend)
        return LeftToTorch(reason) if reason else depthwise.plan(problem, device)
    if in_channels <= THIN:
        reason = widen.obstacle(problem)
        return LeftToTorch(reason) if reason else widen.plan(problem, device)
    if out_channels <= THIN:
        reason = narrow.obstacle(problem)
        return LeftToTorch(reason) if reason else narrow.plan(problem, device)
    return None


def plan_weight(problem: WeightProblem, device: Device, backend: str) -> Pipeline | None:
    if problem.window.groups > 1:
        if not _depthwise_obstacle(problem, backend):
            return depthwise.plan_weight(problem, device)
    elif min(problem.result.shape[:2]) <= THIN and not thin_wgrad.obstacle(problem):
        return thin_wgrad.plan(problem, device)
    return None


def _depthwise_obstacle(problem: Problem | WeightProblem, backend: str) -> str | None:
    return depthwise.obstacle(problem) or (
        depthwise.handicap(problem) if backend == "auto" else None
    )
