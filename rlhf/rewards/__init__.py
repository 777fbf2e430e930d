"""Scorers: whatever scores or compares replies, whether it serves as a reward or as a judge."""
