"""Proximal policy optimisation. `algorithm` shows one update from top to bottom."""
