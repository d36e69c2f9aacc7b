import torch
from support import DEVICE, randn
from torch import nn

import voxkern


def test_an_op():
    input, weight = randn(1, 2, 5, 6), randn(3, 2, 3, 3)
    with voxkern.backend("triton"):
        (plain,) = voxkern.explain(voxkern.conv2d, input, weight, padding=1)
        (training,) = voxkern.explain(voxkern.conv2d, input, weight.requires_grad_())
    assert (plain.op, plain.operands) == ("conv2d", "1x2x5x6 * 3x2x3x3 float32")
    assert plain.kernel.startswith("few_channels")
    assert (plain.backward, training.backward) == ("", "triton")


def test_a_model_lists_every_convolution_and_says_why():
    inner = voxkern.accelerate(
        nn.Sequential(
            nn.Conv3d(2, 2, 3), nn.Flatten(2), nn.Conv1d(2, 2, 2), nn.Unflatten(2, (1, 1, 7))
        )
    )
    model = nn.Sequential(inner, nn.Conv3d(2, 2, 1)).to(DEVICE, torch.float64)
    with torch.no_grad():
        table = str(voxkern.explain(model, randn(1, 2, 4, 4, 4).double()))
    assert table.splitlines() == [
        "layer  op      operands                       backend  kernel, or why not",
        "0.0    conv3d  1x2x4x4x4 * 2x2x3x3x3 float64  torch    "
        "voxkern takes float32, float16 and bfloat16, not torch.float64",
        "0.2    conv1d  1x2x8 * 2x2x2 float64          torch    voxkern has no conv1d",
        "1      conv3d  1x2x1x1x7 * 2x2x1x1x1 float64  torch    the layer is not accelerated",
    ]


def test_a_call_with_no_ops():
    assert (
        str(voxkern.explain(nn.ReLU(), randn(3))) == "No op of voxkern's, and no convolution, ran."
    )
