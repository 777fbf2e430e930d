"""Held-out figures, each with its interval."""
