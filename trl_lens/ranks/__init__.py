"""Training in several processes: how they talk, and which holds what."""
