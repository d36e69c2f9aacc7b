"""diffusers' autoencoders give their stock results, fused."""

import copy

import pytest
import torch
from diffusers.models.autoencoders import autoencoder_kl_cogvideox as cogvideox
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from support import BF16, CUDA, DEVICE, channels_last, preferring, randn
from vaes import VARIANTS, randomized, run, tiny

import voxkern
from voxkern.bench import accuracy

GPU = DEVICE == "cuda"
SLOW_TO_INTERPRET = [pytest.param(name, marks=pytest.mark.gpu) for name in ("hunyuan", "ltx")]


def accelerated(stock, call, backend="triton"):
    """The call's result on an accelerated copy, and its explanation."""
    fast, results = voxkern.accelerate(copy.deepcopy(stock)), []
    with voxkern.backend(backend):
        calls = voxkern.explain(lambda: results.append(call(fast)))
    return results[0], calls


def assert_as_stock(stock, call):
    result, calls = accelerated(stock, call)
    expected = call(stock)
    assert accuracy.measure(result, expected).is_within(accuracy.Error(1e-4, 1e-4))
    assert {call.backend for call in calls if call.op.startswith("conv")} == {"triton"}
    return result, expected, calls


@pytest.mark.parametrize("op", ["encode", "decode"])
@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_a_family(variant, op):
    stock, input = tiny(variant, op, images=2 if GPU else 1)
    result, expected, calls = assert_as_stock(stock, lambda model: run(model, op, input))
    assert (type(result), result.stride()) == (torch.Tensor, expected.stride())
    assert any("add" in call.fused for call in calls if call.op.startswith("conv"))
    left = {call.op for call in calls if call.backend == "torch"}
    assert not left & {"pad", "interpolate", "silu", "group_norm"}


@pytest.mark.parametrize("family", ["wan2.1", "cogvideox", "sd", *SLOW_TO_INTERPRET])
@torch.no_grad()
def test_a_channels_last_clip_gives_the_stock_layout(family):
    stock, input = tiny(family, "encode")
    input = channels_last(input if family == "sd" or GPU else input[:, :, :5])
    result, expected, _ = assert_as_stock(stock, lambda model: run(model, "encode", input))
    assert result.is_contiguous() == expected.is_contiguous()


@pytest.mark.cuda
@pytest.mark.parametrize("op", ["encode", "decode"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("autocast", [False, True])
@torch.inference_mode()
def test_in_bf16_a_family_is_as_accurate_as_stock(autocast, variant, op):
    stock, input = tiny(variant, op, images=2)
    input = torch.randn_like(input.repeat_interleave(5, -1).repeat_interleave(6, -2)).to(BF16)
    stock.to(BF16).float()
    for module in stock.modules():  # a seed gives other noise in each type
        for name in {"per_channel_scale1", "per_channel_scale2"} & set(module._parameters):
            getattr(module, name).zero_()
    truth = run(stock, op, input.float())
    stock, input = (stock, input.float()) if autocast else (stock.to(BF16), input)
    with torch.autocast(DEVICE, BF16, enabled=autocast):
        expected = run(stock, op, input)
        with preferring(
            "halo_conv", "mma_conv"
        ):  # such thin, small layers would otherwise go to Triton
            result, calls = accelerated(stock, lambda model: run(model, op, input), "auto")
    assert any(call.fused and call.backend == CUDA for call in calls)
    assert result.dtype == expected.dtype
    assert accuracy.measure(result, truth).rms < 1.5 * accuracy.measure(expected, truth).rms


def cut_in_two(model, family, op, input):
    """Turn tiling on, and return an input that it cuts into two overlapping tiles."""
    if family == "sd":
        model.enable_tiling()
        model.tile_sample_min_size, model.tile_latent_min_size = 8, 4
        return input[..., : input.shape[-2] * 3 // 4, :]
    ratio = {"wan2.1": 4, "hunyuan": 8, "cogvideox": 2, "ltx": 4}[family]
    if family == "cogvideox":
        model.enable_tiling(16, 4 * ratio, 0.5, 0.25)
    else:
        sizes = {"min_height": 64, "stride_height": 32, "min_width": 4 * ratio}
        sizes["stride_width"] = 3 * ratio
        model.enable_tiling(**{f"tile_sample_{name}": size for name, size in sizes.items()})
    unit = ratio if op == "encode" else 1
    return randn(*input.shape[:2], input.shape[2] if GPU else 1, unit, 5 * unit)


@pytest.mark.parametrize("op", [pytest.param("encode", marks=pytest.mark.gpu), "decode"])
@pytest.mark.parametrize("family", ["wan2.1", "cogvideox", "sd", *SLOW_TO_INTERPRET])
@torch.no_grad()
def test_tiles(family, op):
    stock, input = tiny(family, op)
    input, tiles = cut_in_two(stock, family, op, input), []
    getattr(stock, f"{op}r").register_forward_hook(lambda *_: tiles.append(None))
    assert_as_stock(stock, lambda model: run(model, op, input))
    assert len(tiles) >= 4  # two for each model


@pytest.mark.parametrize("family", ["wan2.1", "hunyuan", "cogvideox", "ltx", "sd"])
def test_a_frozen_decoder_passes_gradients_on(family):
    stock, input = tiny(family, "decode")
    input = (input if family == "sd" else input[:, :, :2]).requires_grad_()
    stock.requires_grad_(False)
    stock.decoder.conv_out.requires_grad_()

    def gradients(model):
        wanted = [input, *model.decoder.conv_out.parameters()]
        found = torch.autograd.grad(run(model, "decode", input).sin().sum(), wanted)
        return torch.cat([gradient.flatten() for gradient in found])

    result, calls = accelerated(stock, gradients, "triton" if family == "sd" else "auto")
    assert accuracy.measure(result, gradients(stock)).rms < 1e-4
    assert family != "sd" or "silu" in [call.fused for call in calls]


def wan_chunks(model, chunks, **options):
    cache, results = [None] * 8, []
    for chunk in chunks:
        results.append(model(chunk, cache, [0], **options))
    return torch.cat(results, 2)


@pytest.mark.parametrize("mode", ["upsample2d", "upsample3d", "downsample2d", "downsample3d"])
@torch.no_grad()
def test_wan_resamples_a_batch(mode):
    stock = randomized(wan.WanResample(8, mode).to(DEVICE))
    chunks = [randn(2, 8, frames, 4, 2) for frames in (1, 2, 2)]
    assert_as_stock(stock, lambda model: wan_chunks(model, chunks))
    assert_as_stock(stock, lambda model: model(chunks[1]))


@torch.no_grad()
def test_a_wan_cache_passes_between_stock_and_accelerated_blocks():
    stock = randomized(wan.WanResidualBlock(4, 8).to(DEVICE))
    chunks = [channels_last(randn(1, 4, frames, 2, 3)) for frames in (1, 1, 3, 1, 2)]

    def in_turns(model):
        cache = [None] * 2
        pairs = zip([model, stock, model, stock, model], chunks, strict=True)
        return torch.cat(
            [block(chunk, feat_cache=cache, feat_idx=[0]) for block, chunk in pairs], 2
        )

    result, calls = accelerated(stock, in_turns)
    assert accuracy.measure(result, in_turns(stock)).rms < 1e-5
    assert {call.backend for call in calls if call.op == "conv3d"} == {"triton", "torch"}


@pytest.mark.parametrize("pad_mode", ["first", "replicate"])
@torch.no_grad()
def test_cogvideox_chunks_of_one_frame(pad_mode):
    block = cogvideox.CogVideoXResnetBlock3D(4, 8, 0, 0, 2, spatial_norm_dim=3, pad_mode=pad_mode)
    chunks = [(randn(2, 4, 1, 4, 5), randn(2, 3, 1, 2, 3)) for _ in range(3)]

    def in_chunks(model):
        cache, results = None, []
        for hidden, latent in chunks:
            result, cache = model(hidden, None, latent, cache)
            results.append(result)
        return torch.cat(results, 2)

    assert_as_stock(randomized(block.to(DEVICE)), in_chunks)
