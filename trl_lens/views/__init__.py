"""Runs as charts, for the TensorBoard tab, the report and W&B alike."""
