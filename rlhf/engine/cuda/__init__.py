"""Fast paths for CUDA."""
