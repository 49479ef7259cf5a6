"""Agents for fenv's environments. The names in __init__.pyi load on first use, so `fenv --help` needs no JAX."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
