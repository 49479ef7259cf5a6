"""Hyperparameter search: many runs as one vmapped program."""
