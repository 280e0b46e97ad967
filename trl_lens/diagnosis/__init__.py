"""Judges a run's records, live or afterwards. Imports no torch."""
