"""The ComfyUI node, on a stand-in for ComfyUI's VAE and its layers."""

import copy
import gc
import runpy
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, F16, F32, randn
from torch import nn

import voxkern

FILE = runpy.run_path(str(Path(__file__).parents[1] / "comfyui/voxkern_vae.py"))
NODE = FILE["NODE_CLASS_MAPPINGS"]["VoxkernAccelerateVAE"]
ENTRIES = "encode", "decode", "encode_tiled", "decode_tiled"


class CastingConv(nn.Conv3d):
    """Offloaded layers take turns in one buffer, and patches apply to the weight on each call."""

    buffer = None
    patches = ()

    def forward(self, x):
        weight = self.weight.to(x.dtype)
        if self.buffer is not None:
            weight = self.buffer[: weight.numel()].view(weight.shape).copy_(weight)
        for patch in self.patches:
            weight = patch(weight)
        return self._conv_forward(x, weight, self.bias.to(x.dtype))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = CastingConv(4, 4, 3, padding=1), CastingConv(4, 4, 3, padding=1)

    def encode(self, x):
        return self.second(F.silu(self.first(x)))

    def decode(self, x, output_buffer):
        output_buffer.copy_(self.encode(x))

    def decode_tiled(self, x):
        return self.second(self.first(x))


class VAE:
    def __init__(self, model):
        self.first_stage_model, self.patcher, self.scale = model, SimpleNamespace(model=model), 1

    def encode(self, x):
        return self.first_stage_model.encode(x) * self.scale

    def decode(self, x):
        self.first_stage_model.decode(x, output_buffer=(output := torch.empty_like(x)))
        return output

    def encode_tiled(self, x):
        return torch.cat([self.first_stage_model.encode(tile) for tile in x.chunk(2, -1)], -1)

    def decode_tiled(self, x):
        return self.first_stage_model.decode_tiled(x)


@pytest.fixture(autouse=True)
def as_in_a_prompt():
    with torch.inference_mode(), voxkern.backend("triton"):
        yield


def loaded(dtype=F32):
    return VAE(Autoencoder().to(DEVICE, dtype))


def through_node(vae):
    (result,) = getattr(NODE(), NODE.FUNCTION)(vae=vae)
    return result


def run(vae, entry="encode"):
    """The result, and the backends of the convolutions."""
    torch.manual_seed(1)
    x, results = randn(1, 4, 2, 4, 4), []
    calls = voxkern.explain(lambda: results.append(getattr(vae, entry)(x)))
    return results[0], {call.backend for call in calls if call.op.startswith("conv")}


def assert_only_one_is_ours(fast, stock, entry="encode"):
    (result, ours), (expected, theirs) = run(fast, entry), run(stock, entry)
    assert (ours, theirs) == ({"triton"}, {"torch"})
    torch.testing.assert_close(result, expected)


def test_the_node_takes_and_returns_a_vae():
    assert (NODE.INPUT_TYPES(), NODE.RETURN_TYPES) == ({"required": {"vae": ("VAE",)}}, ("VAE",))
    assert FILE["NODE_DISPLAY_NAME_MAPPINGS"].keys() == FILE["NODE_CLASS_MAPPINGS"].keys()
    assert isinstance(through_node(loaded()), VAE)


@pytest.mark.parametrize("entry", ENTRIES)
def test_the_nodes_vae_runs_our_kernels_and_the_loaders_stays_stock(entry):
    vae = loaded()
    assert_only_one_is_ours(through_node(vae), vae, entry)


def test_weights_that_are_cast_offloaded_and_patched_after_the_node_ran():
    vae = loaded(F16)
    fast, buffer = through_node(vae), torch.empty(4 * 4 * 27, device=DEVICE)
    before, _ = run(fast)
    for layer in vae.patcher.model.children():
        layer.buffer, layer.patches = buffer, [lambda weight: weight.mul_(2)]
    assert_only_one_is_ours(fast, vae)
    assert not torch.allclose(run(fast)[0], before)


def test_a_later_node_may_change_its_own_copy():
    vae = loaded()
    fast = copy.copy(through_node(vae))
    fast.scale = vae.scale = 2
    fast.first_stage_model = vae.first_stage_model = Autoencoder().to(DEVICE)
    assert_only_one_is_ours(fast, vae)


def test_two_nodes_in_a_row():
    vae = loaded()
    first = through_node(vae)
    assert_only_one_is_ours(through_node(first), vae)
    assert_only_one_is_ours(first, vae)


def test_an_interrupted_call_leaves_the_loaders_vae_stock():
    def interrupt(_):
        raise InterruptedError

    vae = loaded()
    fast = through_node(vae)
    vae.first_stage_model.second.patches = [interrupt]
    with pytest.raises(InterruptedError):
        fast.encode(randn(1, 4, 2, 4, 4))
    vae.first_stage_model.second.patches = ()
    assert run(vae)[1] == {"torch"}
    assert_only_one_is_ours(fast, vae)


def test_the_weights_are_shared_and_freed_without_a_collection():
    vae = loaded()
    fast = through_node(vae)
    assert fast.first_stage_model is fast.patcher.model is vae.first_stage_model
    fast.encode(randn(1, 4, 2, 4, 4))
    weight = weakref.ref(vae.first_stage_model.first.weight)
    gc.disable()
    try:
        del vae, fast
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("vae", [VAE(None), VAE(nn.Conv1d(1, 1, 1)), VAE(nn.Identity()), None])
def test_a_vae_that_we_cannot_help_passes_through(vae, caplog):
    assert through_node(vae) is vae
    assert "stays stock" in caplog.text
