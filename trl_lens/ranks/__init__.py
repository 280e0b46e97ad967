"""Training in several processes: how they communicate, and which holds what."""
