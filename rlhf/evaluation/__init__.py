"""Held-out metrics, each with its confidence interval."""
