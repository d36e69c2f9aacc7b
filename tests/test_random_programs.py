import pytest
import torch
from programs import aliasing, results_of
from trained_programs import trained

import voxkern
from voxkern.capture import recorder
from voxkern.runtime import trace


@pytest.fixture
def guard_bands():
    """None here: they would give the model's tensors a storage offset."""


def moving_strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.seeds(100, cpu=300)
def test_a_random_program_gives_stocks_values_strides_and_aliases(seed, monkeypatch):
    if seed % 2:  # as large tensors of the model's are treated
        monkeypatch.setattr(recorder, "_SMALL", 0)
    with voxkern.backend("torch"):
        expected = results_of(seed, lambda model: model)
    with voxkern.backend("triton"), trace.record() as calls:
        found = results_of(seed, voxkern.accelerate)
    assert {type(tensor) for tensor in found} == {torch.Tensor}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert list(map(moving_strides, found)) == list(map(moving_strides, expected))
    assert [t.is_inference() for t in found] == [t.is_inference() for t in expected]
    assert aliasing(found) == aliasing(expected)
    assert all(call.backend == "triton" for call in calls if call.op.startswith("conv"))


@pytest.mark.seeds(30, cpu=60)
def test_a_random_program_gives_stocks_gradients(seed):
    run, how, source = trained(seed)
    expected, expected_gradients = run(lambda model: model)
    with voxkern.backend("triton"), trace.record() as calls:
        found, gradients = run(voxkern.accelerate)
    print(how, source)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-3)
    assert list(map(moving_strides, found)) == list(map(moving_strides, expected))
    assert aliasing(found) == aliasing(expected)
    assert [call.op for call in calls if call.backend == "torch"] == ["Outer"] * (how != "plain")
