"""What Brax and Playground share: a state with `obs`, `reward`, `done` and `metrics`, and the training wrappers."""

from typing import Any

from ..env import TimeStep
from ..physics.model import describe_model
from ..spaces import Box, Space
from .base import SuiteEnv, info_of
from .layers import layers, rebuilt

_TRAINING_WRAPPERS = ("VmapWrapper", "EpisodeWrapper", "AutoResetWrapper", "BraxAutoResetWrapper", "EvalWrapper")


class BraxLike(SuiteEnv):
    @property
    def action_space(self) -> Space:
        return Box(-1, 1, (self.task.action_size,))

    def describe(self) -> dict[str, Any]:
        model = getattr(getattr(self.task, "sys", self.task), "mj_model", None)
        return {} if model is None else describe_model(model) | {"control_hz": float(self.render_fps)}


def timestep_of(state: Any) -> TimeStep:
    return TimeStep.of(state.obs, state.reward, state.done, info=info_of(state.metrics))


def without_training_wrappers(env: Any, max_episode_steps: int | None) -> tuple[Any, int | None, int]:
    """`env` with only the user's wrappers, and the time limit and action repeat of the others."""
    by_name = {type(layer).__name__: vars(layer) for layer in reversed(layers(env))}
    if randomizing := [name for name in by_name if "DomainRandomization" in name]:
        raise ValueError(f"{randomizing[0]} is built for a fixed batch. Leave it out, and use RandomizePhysics.")
    episodes = by_name.get("EpisodeWrapper", {})
    limit = max_episode_steps or episodes.get("episode_length")
    return rebuilt(env, without=_TRAINING_WRAPPERS), limit, episodes.get("action_repeat", 1)
