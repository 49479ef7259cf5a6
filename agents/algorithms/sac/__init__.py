"""Soft actor-critic. Start at `algorithm.py`."""
