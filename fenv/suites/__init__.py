"""Other JAX libraries' environments. Each module has `ids` and `load`, and imports its library."""
