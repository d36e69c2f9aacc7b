"""Which Triton this is. `__version__` cannot say: nightly builds and forks keep a release's."""

import base64
import hashlib
from pathlib import Path

import triton

_ENTRY = b"\ntriton/__init__.py,"


def triton_distribution() -> str:
    """What installed the imported Triton, such as "triton-3.6.0". Empty if that is in doubt.

    pip lets one distribution overwrite another's files, and keeps the metadata of both. So only
    one may list Triton's first file, and with the checksum that the file has now.
    """
    first_file = Path(triton.__file__)
    try:
        digest = hashlib.sha256(first_file.read_bytes()).digest()
        paths = first_file.parents[1].glob("*triton*.dist-info/RECORD")
        records = {path.parent.stem: b"\n" + path.read_bytes() for path in paths}
    except OSError:
        return ""
    owners = [name for name, record in records.items() if _ENTRY in record]
    intact = _ENTRY + b"sha256=" + base64.urlsafe_b64encode(digest).rstrip(b"=")
    return owners[0] if len(owners) == 1 and intact in records[owners[0]] else ""
