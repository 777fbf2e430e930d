"""Estimating the memory and the compute that a run needs, without running it."""
