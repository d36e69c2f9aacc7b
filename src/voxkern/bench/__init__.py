"""A referee for kernels. Its public parts are the `voxkern` command and `record_layers`."""

from voxkern.bench.cases.recording import record_layers

__all__ = ["record_layers"]
