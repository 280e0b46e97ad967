"""Real training, with and without faults, to test diagnosis. See docs/accuracy.md."""
