"""What only sm_90a has: TMA, wgmma and clusters."""
