"""Watching the guard of the layers that compute in fp16."""

from contextlib import contextmanager
from unittest import mock

import torch
from support import preferring

from voxkern.capture import stretch
from voxkern.fusion import convolution
from voxkern.runtime import launch_plan
from voxkern.runtime.launch_plan import LaunchPlan


@contextmanager
def reruns():
    """A list that says of each guarded layer whether the direct kernel ran it again."""
    found, scratch = [], []
    allocate, placed = launch_plan.allocate, LaunchPlan._placed

    def keep(layout, device):
        scratch[:] = [allocate(layout, device)]  # a plan allocates it last
        return scratch[0]

    def watched(plan, addresses):
        for (launch, buffers), step in zip(plan.steps, placed(plan, addresses), strict=True):
            flag = buffers[-1]
            is_flag = flag and flag.layout.dtype == torch.int32
            if is_flag and launch.name in ("implicit_gemm", "halo_conv"):
                found.append(bool(scratch[0][flag.offset : flag.offset + 4].view(torch.int32)))
            yield step

    with (
        mock.patch.object(launch_plan, "allocate", keep),
        mock.patch.object(LaunchPlan, "_placed", watched),
        mock.patch.object(LaunchPlan, "_launch_graph", return_value=False),
    ):
        yield found


@contextmanager
def always(*kernels):
    """A model gets these kernels and all their fusions, though it is too small to gain by them."""
    stretch.plan.cache_clear()
    with preferring(*kernels), mock.patch.object(convolution, "pass_cycles", return_value=1e9):
        yield
    stretch.plan.cache_clear()


def loss(result, truth):
    """The error, over that of one rounding to bf16, which is the direct kernel's."""
    scale = truth.abs().max()  # squares of the extremes would leave any range
    errors = ((each.double() - truth) / scale for each in (result, truth.to(torch.bfloat16)))
    return (next(errors).norm() / next(errors).norm()).item()
