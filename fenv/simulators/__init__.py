"""A module or folder for each simulator. Each is imported only when one of its ids is used."""

from .trainers import TrainerConfig, trainer_config

__all__ = ["TrainerConfig", "trainer_config"]
