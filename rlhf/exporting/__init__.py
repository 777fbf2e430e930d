"""Exporting a trained model for plain transformers, and checking that it gives the same outputs there."""
