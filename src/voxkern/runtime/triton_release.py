"""Which Triton this is. `__version__` alone cannot say: nightly builds keep the last release's."""

import importlib.metadata

import triton


def is_release(*distributions: str) -> bool:
    """Whether the imported Triton is a numbered release of one of these distributions."""
    installed = (
        found.version.partition(".post")[0]
        for name in distributions
        for found in importlib.metadata.distributions(name=name)
    )
    return bool(next(installed, None) == triton.__version__)
