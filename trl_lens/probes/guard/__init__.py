"""Keeps a replay from leaving anything behind."""
