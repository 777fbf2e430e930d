"""A run's folder: fingerprints, checkpoints, results, the archive and migrations. Nothing here imports torch."""
