"""A ComfyUI node that runs a VAE on voxkern's kernels. Put this file in `custom_nodes`.

ComfyUI caches the loader's VAE and hands it to every branch, so the node must not change it. Nor
may it copy the model: ComfyUI loads, offloads and patches only the one that its patcher holds. So
the node's VAE shares both, and the model is accelerated only while that VAE encodes or decodes.
"""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import nn

import voxkern

_ENTRIES = "encode", "decode", "encode_tiled", "decode_tiled"


class AccelerateVAE:
    CATEGORY = "latent"
    DESCRIPTION = "Encodes and decodes on voxkern's kernels. The first run at each size compiles."
    FUNCTION = "accelerate"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def accelerate(self, vae: Any) -> tuple[Any]:
        model = getattr(vae, "first_stage_model", None)
        layers = model.modules() if isinstance(model, nn.Module) else ()
        if not any(isinstance(layer, (nn.Conv2d, nn.Conv3d)) for layer in layers):
            logging.warning("voxkern found no 2D or 3D convolution in this VAE, so it stays stock.")
            return (vae,)
        accelerated = copy.copy(vae)
        accelerated.__class__ = _accelerating_subclass(vae.__class__)
        return (accelerated,)


@functools.cache
def _accelerating_subclass(kind: type) -> type:
    """Methods set on the instance would ignore a later node's changes to its own copy of it."""
    methods = {name: _accelerating(getattr(kind, name)) for name in _ENTRIES if hasattr(kind, name)}
    return type(kind.__name__, (kind,), methods)


def _accelerating(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(vae: Any, *args: Any, **kwargs: Any) -> Any:
        model = voxkern.accelerate(vae.first_stage_model)
        try:
            return method(vae, *args, **kwargs)
        finally:
            voxkern.restore(model)

    return call


NODE_CLASS_MAPPINGS = {"VoxkernAccelerateVAE": AccelerateVAE}
NODE_DISPLAY_NAME_MAPPINGS = {"VoxkernAccelerateVAE": "Accelerate VAE (voxkern)"}
