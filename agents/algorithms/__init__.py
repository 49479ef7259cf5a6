"""The built-in agents. Nothing else in this package imports them."""
