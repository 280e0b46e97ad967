"""Real training, with and without faults, to hold diagnosis against. See docs/diagnosis.md."""
