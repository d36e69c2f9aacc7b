"""The PyTorch functions that the recorder knows. Importing a file registers its translations."""

from voxkern.capture.calls import arithmetic, convolutions, movement, norms, resampling
from voxkern.capture.calls.translation import KNOWN

__all__ = ["KNOWN", "arithmetic", "convolutions", "movement", "norms", "resampling"]
