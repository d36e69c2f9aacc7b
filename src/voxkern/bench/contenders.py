"""Who is compared."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    backend: str | None  # one of ours, or None for PyTorch's own op
    cudnn_benchmark: bool = False
    compiled: bool = False

    @property
    def name(self) -> str:
        if self.backend:
            return f"voxkern {self.backend}"
        if self.compiled:
            return "torch.compile"
        return "pytorch benchmark" if self.cudnn_benchmark else "pytorch default"


PYTORCH = Contender(None)
PYTORCH_BENCHMARK = Contender(None, cudnn_benchmark=True)
COMPILED = Contender(None, compiled=True)
