"""A search over settings, in which each trial is an ordinary run."""
