"""One rule per file. Each has `judge(history)`, and a docstring that the manual publishes."""
