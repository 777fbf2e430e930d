"""Fast paths that only a CPU takes."""
