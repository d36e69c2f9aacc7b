"""Fused training steps for known blocks. Importing a family's file registers its recipes."""

from voxkern.models.recipes import mednext, monai, nnunet
from voxkern.models.recipes.forward import RecipeForward, has_recipe

__all__ = ["RecipeForward", "has_recipe", "mednext", "monai", "nnunet"]
