"""The loaders and main loops for sm_80 and later: `cp.async` and `mma.sync`."""
