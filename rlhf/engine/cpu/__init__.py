"""Fast paths for the CPU."""
