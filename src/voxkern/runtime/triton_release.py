"""Which Triton this is. `__version__` cannot say: nightly builds and forks keep a release's."""

from pathlib import Path

import triton


def triton_distribution() -> str:
    """What installed the imported Triton, such as "triton-3.6.0". Empty if none or several did.

    pip lets one distribution overwrite another's files, and keeps the metadata of both.
    """
    records = Path(triton.__file__).parents[1].glob("*triton*.dist-info/RECORD")
    owners = [path for path in records if b"\ntriton/__init__.py," in b"\n" + path.read_bytes()]
    return owners[0].parent.stem if len(owners) == 1 else ""
