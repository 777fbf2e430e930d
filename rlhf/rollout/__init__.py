"""Sampling episodes from a policy, scoring them and shaping their rewards."""
