"""Surfaces from the checkpoints of runs that never had the lens."""
