"""The loaders and main loops that need sm_90a: TMA, wgmma and clusters."""
