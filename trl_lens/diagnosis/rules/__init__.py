"""One rule a file. Each has `judge(history)`; docs/rules.md describes them for users."""
