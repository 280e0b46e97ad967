"""One measurement a file, and what they share."""
