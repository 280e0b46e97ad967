"""One rule a file. Each has `judge(history)`, and a docstring that becomes its part of the manual."""
