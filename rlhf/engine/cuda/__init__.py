"""Fast paths that only a CUDA device takes."""
