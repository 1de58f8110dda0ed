"""What scripts/gpu-proof runs."""
