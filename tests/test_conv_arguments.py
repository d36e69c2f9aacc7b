"""Bad calls raise what PyTorch raises, and forced backends never fall back."""

import threading

import pytest
import torch
from support import F16, randn

import voxkern
from voxkern.runtime.backend import current_backend

BAD_CALLS = [
    ({"stride": 0}, "stride.*0"),
    ({"stride": (1, 1)}, r"stride.*\(1, 1\)"),
    ({"stride": 1.5}, "stride.*1.5"),
    ({"stride": None}, "stride.*None"),
    ({"padding": -1}, "padding.*-1"),
    ({"padding": "full"}, "padding.*full"),
    ({"padding": "same", "stride": 2}, "stride=2"),
    ({"dilation": 0}, "dilation.*0"),
    ({"dilation": 4}, "larger than input"),
    ({"groups": 0}, "groups.*0"),
    ({"groups": 4}, "groups=4"),
    ({"input": randn(2, 5, 6, 6, 6)}, "4 channels"),
    ({"input": randn(6, 6, 6)}, r"input.*\(6, 6, 6\)"),
    ({"input": randn(2, 4, 0, 6, 6), "padding": 2}, "empty only in batch"),
    ({"input": [1.0]}, "input.*list"),
    ({"weight": randn(6, 4, 3, 3)}, "weight must have 5 axes"),
    ({"weight": randn(0, 4, 3, 3, 3)}, "weight.*positive"),
    ({"input": randn(2, 4, 6, 6, 6, dtype=F16)}, "weight is torch.float32.*cast_weight"),
    ({"bias": randn(5)}, r"bias.*\(5,\)"),
    ({"bias": randn(6, 1)}, r"bias.*\(6, 1\)"),
    ({"bias": randn(6, dtype=F16)}, "bias is torch.float16"),
]


def call_with(**changes):
    return {"input": randn(2, 4, 6, 6, 6), "weight": randn(6, 4, 3, 3, 3)} | changes


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(("changes", "message"), BAD_CALLS, ids=[text for _, text in BAD_CALLS])
def test_bad_call(changes, message, backend):
    with pytest.raises((RuntimeError, TypeError)) as stock:
        torch.conv3d(**call_with(**changes))
    with voxkern.backend(backend), pytest.raises(stock.type, match=message):
        voxkern.conv3d(**call_with(**changes))


def test_bad_additions():
    with pytest.raises(ValueError, match=r"padding_mode.*circular"):
        voxkern.conv3d(**call_with(padding_mode="circular"))
    with pytest.raises(RuntimeError, match="int or a pair"):
        voxkern.conv3d(**call_with(padding=[(1, 1, 1), 0, 0]))
    with pytest.raises(RuntimeError, match="weight is on meta"):
        voxkern.conv3d(**call_with(weight=torch.empty(6, 4, 3, 3, 3, device="meta")))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_types_go_to_pytorch_unless_a_backend_is_forced(dtype):
    operands = [tensor.to(dtype) for tensor in call_with().values()]
    torch.testing.assert_close(voxkern.conv3d(*operands), torch.conv3d(*operands))
    with voxkern.backend("triton"), pytest.raises(RuntimeError, match=f"triton.*{dtype}"):
        voxkern.conv3d(*operands)


def test_hopper_says_why_it_cannot():
    with voxkern.backend("hopper"), pytest.raises(RuntimeError, match=r"H100|allows TF32"):
        voxkern.conv3d(**call_with())


def test_the_backend_is_scoped_to_its_block_and_thread():
    seen = []
    with voxkern.backend("triton"):
        with pytest.raises(KeyError), voxkern.backend("torch"):
            raise KeyError
        thread = threading.Thread(target=lambda: seen.append(current_backend()))
        thread.start()
        thread.join()
        seen.append(current_backend())
    assert [*seen, current_backend()] == ["auto", "triton", "auto"]
    with pytest.raises(ValueError, match="cudnn"), voxkern.backend("cudnn"):
        pass
