"""The file in which `voxkern tune` keeps what it has measured on one kind of GPU."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

import filelock
import torch

from voxkern.runtime import cache
from voxkern.runtime.files import write_atomically
from voxkern.runtime.specs import GpuSpec

# By kind of layer and then by kernel, the measured time over the modelled one.
Factors = Mapping[str, Mapping[str, float]]
WRONG = 1e9  # the factor of a kernel that failed its check


class Unusable(Exception):
    """Why a file must be ignored."""


def path_for(name: str, gpu: GpuSpec) -> Path:
    parts = name, gpu.architecture, gpu.runs_on and f"on {gpu.runs_on}"
    words = re.findall(r"\w+", " ".join(parts).lower(), re.ASCII)
    return cache.directory() / f"tuned-{'-'.join(words)}.json"


def read(path: Path) -> Factors:
    """Raises `Unusable` if the file is stale or damaged. A missing one is empty."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError):
        raise Unusable("is damaged") from None
    match document:
        case {"versions": dict(versions), "layers": dict(layers)} if _are_factors(layers):
            if changed := [name for name, now in _versions().items() if versions.get(name) != now]:
                raise Unusable(f"is stale (it was made with another {' and '.join(changed)})")
            return layers
    raise Unusable("is damaged")


def add(path: Path, layers: Factors) -> None:
    """Keep the file's other layers, which another process may have just added."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        try:
            earlier = read(path)
        except Unusable:
            earlier = {}
        document = {"versions": _versions(), "layers": {**earlier, **layers}}
        write_atomically(path, json.dumps(document, indent=1, sort_keys=True).encode())


def _are_factors(layers: Mapping[str, object]) -> bool:
    return all(
        isinstance(kernels, dict)
        and all(type(factor) in (int, float) and 0 < factor <= WRONG for factor in kernels.values())
        for kernels in layers.values()
    )


@functools.cache
def _versions() -> dict[str, str]:
    """Ours is a digest of the kernels and their cost models, as it must follow any edit to them."""
    import triton

    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for source in sorted([*package.glob("conv/**/*"), *package.glob("runtime/**/*")]):
        if source.suffix in (".py", ".cu", ".cuh"):
            digest.update(source.read_bytes())
    return {
        "voxkern": digest.hexdigest()[:16],
        "torch": str(torch.__version__),
        "Triton": triton.__version__,
        "cuDNN": str(torch.backends.cudnn.version()),
    }
