"""The contenders: everything that can be timed on a case."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Contender:
    """One of our backends, a user's kernel, or a peer: one of PyTorch's ways to run a case."""

    name: str
    backend: str | None = None
    is_user_kernel: bool = False  # then the name is module:function
    cudnn_benchmark: bool = False
    compiled: bool = False
    graphs: bool = False  # compiled with `mode="reduce-overhead"`
    contiguous: bool = False  # its operands are made contiguous, whatever the case's layout
    algorithm: str = "direct"  # of our convolutions

    @classmethod
    def ours(cls, backend: str, algorithm: str = "direct") -> "Contender":
        name = f"voxkern {backend} {algorithm}".removesuffix(" direct")
        return cls(name, backend, algorithm=algorithm)


PYTORCH = Contender("pytorch default")
PYTORCH_BENCHMARK = Contender("pytorch benchmark", cudnn_benchmark=True)
PYTORCH_CONTIGUOUS = Contender("pytorch contiguous", cudnn_benchmark=True, contiguous=True)
MATMUL = Contender("torch.matmul", contiguous=True)
COMPILED = Contender("torch.compile", compiled=True)
COMPILED_BENCHMARK = Contender(COMPILED.name, cudnn_benchmark=True, compiled=True)
_OP_PEERS = PYTORCH, PYTORCH_BENCHMARK, PYTORCH_CONTIGUOUS, MATMUL, COMPILED

# For whole models. Their weights are made channels-last, unless `contiguous`.
SHIPPED = Contender("shipped", contiguous=True)
MODEL_PEERS = (
    SHIPPED,
    Contender("tuned", cudnn_benchmark=True),
    Contender("compiled", cudnn_benchmark=True, compiled=True),
    Contender("compiled-plain", cudnn_benchmark=True, compiled=True, contiguous=True),
)
_IN_GRAPHS = tuple(replace(p, name=f"{p.name}-graphs", graphs=True) for p in MODEL_PEERS[2:])
_OUR_BACKEND = (
    Contender("voxkern-compiled", "auto", compiled=True),
    Contender("voxkern-compiled-graphs", "auto", compiled=True, graphs=True),
)
MODES = {mode.name: mode for mode in MODEL_PEERS + _IN_GRAPHS + _OUR_BACKEND}

PEER_NAMES = frozenset(peer.name for peer in _OP_PEERS + MODEL_PEERS + _IN_GRAPHS)
