"""Diagnoses a run from its records, live or afterwards. Imports no torch."""
