"""Kept until `fenv sweep` uses the one merge."""

from ..storage.envs import env_id_of, hinting_imports

__all__ = ["env_id_of", "hinting_imports"]
