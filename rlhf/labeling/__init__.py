"""Collecting votes on sampled replies: the local page, and tasks for Label Studio."""
