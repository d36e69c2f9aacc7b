"""An older GPU's Triton kernel, in a binary that the GPU at hand can load."""

import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from voxkern.runtime import cache
from voxkern.runtime.launch import require
from voxkern.runtime.specs import GpuSpec, capability


def built_posing(compile: Callable[[Any], Any], target: Any, gpu: GpuSpec) -> Any:
    """`compile` builds for a `GPUTarget`, and `target` is the real GPU's."""
    compiled = compile(replace(target, arch=capability(gpu.architecture)))
    require(compiled.metadata.shared <= gpu.shared_bytes, "a block's shared memory", compiled.name)
    key = f"{compiled.hash} on {gpu.runs_on}"
    compiled.kernel = cache.cached(key, lambda: _assemble(_ptx_of(compiled), gpu.runs_on))
    return compiled


def _ptx_of(compiled: Any) -> str:
    if "ptx" not in compiled.asm:
        folder = Path(next(iter(compiled.metadata_group.values()))).parent
        raise RuntimeError(
            f"VOXKERN_ARCH needs the PTX of {compiled.name}, which Triton has not kept. "
            f"Unset TRITON_STORE_BINARY_ONLY, and delete {folder}"
        )
    return str(compiled.asm["ptx"])


def _assemble(ptx: str, architecture: str) -> bytes:
    """With Triton's own assembler, as its PTX may be newer than PyTorch's nvJitLink."""
    from triton.backends.nvidia.compiler import get_ptxas

    ptxas = get_ptxas(capability(architecture)).path
    # A temporary folder would be deleted under a build that runs while Python exits.
    with tempfile.NamedTemporaryFile() as source, tempfile.NamedTemporaryFile() as binary:
        Path(source.name).write_text(ptx, "utf-8")
        command = ptxas, f"-arch={architecture}", source.name, "-o", binary.name
        subprocess.run(command, check=True)
        return Path(binary.name).read_bytes()
