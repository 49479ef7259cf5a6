"""Wrappers that help training but change the score: clipped or normalised rewards, and lives as episodes."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from ...bridge.introspection import class_names, layers

RAW_SCORE_INFO = {"raw_reward": np.zeros((), np.float32), "game_over": np.zeros((), bool)}
# The names in Gymnasium, Stable-Baselines3 and OpenAI's Baselines.
SCORE_CHANGERS = ("ClipReward", "ClipRewardEnv", "NormalizeReward", "EpisodicLifeEnv")
_SCORE_KEEPERS = {"RecordEpisodeStatistics", "Monitor"}


def check_wrappers(chain: Iterable[Any]) -> None:
    """Refuse the wrappers under which a policy would not get the score that its run reported."""
    for layer in chain:
        if _learns_observation_statistics(layer):
            raise ValueError(
                f"The env has a {type(layer).__name__} wrapper, whose running statistics cannot be saved with a "
                "policy, so a reloaded policy would lose its score. Remove it: fenv's agents normalise observations "
                "themselves. To use fixed statistics, load them in the factory, and set update_running_mean = False."
            )
        if getattr(layer, "__dict__", {}).get("terminal_on_life_loss"):
            raise ValueError(
                "AtariPreprocessing has terminal_on_life_loss=True, which restarts the game at the first lost life, "
                "so a score would be that of one life. Turn it off, and use an EpisodicLifeEnv wrapper instead."
            )


def _learns_observation_statistics(layer: Any) -> bool:
    """Gymnasium's NormalizeObservation, or a wrapper that keeps a running mean as that does."""
    fields = {name.lstrip("_"): value for name, value in getattr(layer, "__dict__", {}).items()}
    if "env" not in fields or not fields.get("update_running_mean", True):
        return False
    if any("Reward" in name and "Obs" not in name for name in class_names(layer)):
        return False
    kept = [name for name in fields if name.split("_")[-1] == "rms" or "Running" in type(fields[name]).__name__]
    is_inline = "count" in fields and any(name.endswith("mean") for name in fields)
    return is_inline or any("ret" not in name and "rew" not in name for name in kept)


def beneath_training_aids(env: Any) -> Any:
    """The layer whose rewards and ends are the true ones, or None if that is `env` itself.

    A reward wrapper may define the task. It counts as an aid only outside the wrapper that records the score.
    """
    chain = layers(env)
    keeper = max((depth for depth, layer in enumerate(chain) if class_names(layer) & _SCORE_KEEPERS), default=0)
    beneath = None
    for depth, (wrapper, inner) in enumerate(zip(chain, chain[1:])):
        names = class_names(wrapper)
        if not names.isdisjoint(SCORE_CHANGERS) or (depth < keeper and "RewardWrapper" in names):
            beneath = inner
    return beneath


class RawScore:
    """Records what `inner` reports, before the wrappers of `env` change it."""

    def __init__(self, env: Any, inner: Any):
        self._life_wrappers = [layer for layer in layers(env) if "EpisodicLifeEnv" in class_names(layer)]
        self._reward = 0.0
        self._inner_ended = self._lost_life = False
        self._inner_step = inner.step
        self._inner_reset = inner.reset
        inner.step = self._step
        inner.reset = self._reset

    def _step(self, action: Any) -> Any:
        result = self._inner_step(action)
        self._reward += np.asarray(result[1]).item()
        self._inner_ended = any(result[2:-1])
        return result

    def _reset(self, **keywords: Any) -> Any:
        self._reward = 0.0
        self._inner_ended = False
        return self._inner_reset(**keywords)

    def after_step(self, terminated: bool, truncated: bool) -> dict[str, Any]:
        self._lost_life = bool(self._life_wrappers and terminated and not (self._inner_ended or truncated))
        reward, self._reward = self._reward, 0.0
        return {"raw_reward": reward, "game_over": bool(terminated or truncated) and not self._lost_life}

    def before_reset(self, starts_over: bool) -> None:
        """Only a lost life goes on with the same game. Left alone, the wrapper would after any reset."""
        for wrapper in self._life_wrappers if starts_over or not self._lost_life else ():
            wrapper.was_real_done = True
        self._lost_life = False
