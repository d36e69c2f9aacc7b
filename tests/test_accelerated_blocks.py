"""An accelerated model is still the user's model: it saves, loads, copies, and takes hooks."""

import copy
import functools
import inspect
import io

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from diffusers.models.autoencoders import autoencoder_kl_cogvideox as cogvideox
from diffusers.models.autoencoders import autoencoder_kl_hunyuan_video as hunyuan
from diffusers.models.autoencoders import autoencoder_kl_ltx as ltx
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from diffusers.models.resnet import ResnetBlock2D
from support import DEVICE, F16, F32, randn
from torch import nn
from vaes import FAMILIES, randomized, tiny

import voxkern

BLOCKS = {
    "wan": lambda: wan.WanResidualBlock(4, 4),
    "hunyuan": lambda: hunyuan.HunyuanVideoResnetBlockCausal3D(4, groups=2),
    "cogvideox": lambda: cogvideox.CogVideoXResnetBlock3D(4, temb_channels=0, groups=2),
    "ltx": lambda: ltx.LTXVideoResnetBlock3d(4, elementwise_affine=True),
    "sd": lambda: ResnetBlock2D(in_channels=4, temb_channels=None, groups=2),
}


@pytest.fixture(autouse=True)
def our_kernels():
    with voxkern.backend("triton"), torch.no_grad():
        yield


@pytest.fixture(params=BLOCKS)
def pair(request):
    stock = randomized(BLOCKS[request.param]().to(DEVICE).eval())
    return stock, voxkern.accelerate(copy.deepcopy(stock))


def output_of(block, input):
    torch.manual_seed(1)
    result = block(input[:, :, 0], None) if isinstance(block, ResnetBlock2D) else block(input)
    return result[0] if isinstance(result, tuple) else result


def check(stock, fast, backend="triton"):
    """The same result, with every convolution on this backend."""
    input, results = randn(1, 4, 2, 3, 3), []
    calls = voxkern.explain(lambda: results.append(output_of(fast, input)))
    torch.testing.assert_close(results[0], output_of(stock, input), rtol=1e-4, atol=1e-4)
    assert {call.backend for call in calls if call.op.startswith("conv")} == {backend}


def inner_conv(block):
    return getattr(block.conv1, "conv", block.conv1)


def reload(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_saves_and_restores(family, tmp_path):
    stock, _ = tiny(family, "decode")
    fast = voxkern.accelerate(voxkern.accelerate(copy.deepcopy(stock)))
    assert list(fast.state_dict()) == list(stock.state_dict())
    safetensors.torch.save_file(fast.state_dict(), tmp_path / "vae.safetensors")
    saved = safetensors.torch.load_file(tmp_path / "vae.safetensors", DEVICE)
    torch.testing.assert_close(saved, dict(stock.state_dict()), rtol=0, atol=0)
    for model in (voxkern.restore(reload(fast)), voxkern.restore(fast)):
        for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
            assert (type(ours), set(vars(ours))) == (type(theirs), set(vars(theirs)))


def test_new_weights_take_effect(pair):
    stock, fast = pair
    check(stock, voxkern.accelerate(fast))
    fast.load_state_dict(randomized(stock).state_dict())
    check(stock, fast)
    for parameter in (*stock.parameters(), *fast.parameters()):
        parameter.data += 0.25
    check(stock, fast)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reload])
def test_a_copy_uses_its_own_weights(pair, duplicate):
    stock, fast = pair
    twin = duplicate(fast)
    for parameter in fast.parameters():
        parameter.data.zero_()
    check(stock, twin)
    check(stock, voxkern.restore(twin), "torch")


def test_a_data_parallel_replica_uses_its_own_weights(pair):
    def replicate(module):
        replica = module._replicate_for_data_parallel()
        replica._modules.update({name: replicate(child) for name, child in module.named_children()})
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else 2 * parameter)
        return replica

    check(*map(replicate, pair))


CHANGES = {
    "forward hook": lambda block: block.norm2.register_forward_hook(lambda _, __, out: 2 * out),
    "inner pre-hook": lambda block: inner_conv(block).register_forward_pre_hook(
        lambda _, inputs: (-inputs[0], *inputs[1:])
    ),
    "offload hook": lambda block: add_hook_to_module(block.conv2, ModelHook()),
    "other activation": lambda block: setattr(block, "nonlinearity", nn.Tanh()),
    "parametrised": lambda block: nn.utils.parametrizations.weight_norm(inner_conv(block)),
    "active dropout": lambda block: setattr(block.train().dropout, "p", 0.5),
    "layerwise casting": lambda block: apply_layerwise_casting(block, F16, F32),
    "offloading by layer": lambda block: cpu_offload(block, randn(1).device),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_child_counts(pair, name):
    for block in pair:
        CHANGES[name](block)
    check(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("record_stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"offload_type": "block_level", "num_blocks_per_group": 1},
        {"offload_type": "leaf_level"},
        {"offload_type": "leaf_level", "use_stream": True},
    ],
    ids=str,
)
def test_offloading_in_groups(options, record_stream):
    stock, input = tiny("sd", "decode")
    fast, expected = voxkern.accelerate(copy.deepcopy(stock)), stock.decode(input).sample
    streams = {"record_stream": record_stream and "use_stream" in options}
    apply_group_offloading(fast, input.device, **options, **streams)
    for _ in range(3):  # the first call finds the order to prefetch in
        torch.testing.assert_close(fast.decode(input).sample, expected, rtol=1e-4, atol=1e-4)


def test_a_lora_adapter_counts():
    stock = randomized(BLOCKS["ltx"]().to(DEVICE).eval())
    fast = voxkern.accelerate(copy.deepcopy(stock))
    config = peft.LoraConfig(r=2, target_modules=["conv1.conv"], init_lora_weights=False)
    for block in (stock, fast):
        torch.manual_seed(2)
        peft.inject_adapter_in_model(config, block)
    check(stock, fast)


def test_a_hook_on_the_block_itself_outlasts_restore(pair):
    stock, fast = pair
    add_hook_to_module(fast, ModelHook())
    check(stock, fast)
    calls = voxkern.explain(output_of, voxkern.restore(fast), randn(1, 4, 2, 3, 3))
    assert {call.reason for call in calls} == {"the layer is not accelerated"}
    remove_hook_from_module(fast)
    assert fast.forward.__func__ is type(fast).forward


@pytest.mark.parametrize("method", ["forward", "_conv_forward"])
def test_a_patch_of_pytorchs_convolutions_counts(pair, method, monkeypatch):
    check(*pair)
    kind = nn.Conv2d if isinstance(pair[0], ResnetBlock2D) else nn.Conv3d
    original = getattr(kind, method)
    monkeypatch.setattr(kind, method, functools.wraps(original)(lambda *a: -original(*a)))
    check(*pair)


def test_a_helper_replaced_on_an_instance_counts():
    stock = randomized(BLOCKS["cogvideox"]().to(DEVICE))
    fast = voxkern.accelerate(copy.deepcopy(stock))
    for block in (stock, fast):
        block.conv1.fake_context_parallel_forward = lambda x, _: F.pad(x, (0, 0, 0, 0, 2, 0))
    check(stock, fast)


def test_autocast_keeps_a_wide_residual(pair):
    input = randn(1, 4, 2, 3, 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected, got = (output_of(block, input) for block in pair)
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.1)
    assert got.dtype == torch.float32


def test_a_block_exports_and_keeps_its_signature(pair):
    stock, fast = pair
    assert inspect.signature(fast.forward) == inspect.signature(stock.forward)
    input = randn(1, 4, 2, 3, 3)
    arguments = (input[:, :, 0], None) if isinstance(fast, ResnetBlock2D) else (input,)
    with voxkern.backend("auto"):
        exported = torch.export.export(fast, arguments).module()
    torch.testing.assert_close(exported(*arguments), stock(*arguments))


@pytest.mark.parametrize("needy", ["input", "weight", "nothing"])
def test_gradients_are_never_dropped(pair, needy):
    gradients, input = [], randn(1, 4, 2, 3, 3).requires_grad_(needy == "input")
    with torch.enable_grad():
        for block in pair:
            block.requires_grad_(False)
            wanted = input if needy == "input" else inner_conv(block).weight
            if needy != "nothing":
                wanted.requires_grad_()
                gradients.append(torch.autograd.grad(output_of(block, input).sin().sum(), wanted))
        check(*pair)
    torch.testing.assert_close(gradients[1:], gradients[:1], rtol=1e-3, atol=1e-3)


def test_the_compiler_sees_the_layers(pair):
    stock, fast = pair
    torch.compiler.reset()
    fast.compile(backend="aot_eager", fullgraph=True)
    input = randn(1, 4, 2, 3, 3)
    torch.testing.assert_close(
        output_of(fast, input), output_of(stock, input), rtol=1e-4, atol=1e-4
    )
