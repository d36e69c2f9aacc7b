"""Who is compared."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    backend: str | None  # one of ours, or None for PyTorch's own op
    cudnn_benchmark: bool = False
    compiled: bool = False
    contiguous: bool = False  # it gets its operands so, whatever the case's layout
    matmul: bool = False  # in place of a convolution

    @property
    def name(self) -> str:
        if self.backend:
            return f"voxkern {self.backend}"
        if self.compiled:
            return "torch.compile"
        if self.contiguous:
            return "torch.matmul" if self.matmul else "pytorch contiguous"
        return "pytorch benchmark" if self.cudnn_benchmark else "pytorch default"


PYTORCH = Contender(None)
PYTORCH_BENCHMARK = Contender(None, cudnn_benchmark=True)
PYTORCH_CONTIGUOUS = Contender(None, cudnn_benchmark=True, contiguous=True)
MATMUL = Contender(None, contiguous=True, matmul=True)
COMPILED = Contender(None, compiled=True)
