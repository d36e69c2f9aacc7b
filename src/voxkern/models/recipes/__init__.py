"""Fused forward passes for known blocks. Importing a family's file registers its recipes."""

from voxkern.models.recipes import (
    autoencoder_kl,
    cogvideox,
    hunyuan,
    ltx,
    mednext,
    monai,
    nnunet,
    wan,
)
from voxkern.models.recipes.forward import take_over

__all__ = [
    "autoencoder_kl",
    "cogvideox",
    "hunyuan",
    "ltx",
    "mednext",
    "monai",
    "nnunet",
    "take_over",
    "wan",
]
