"""Group, instance, batch and RMS norms, with the activation fused."""
