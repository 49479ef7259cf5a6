"""Wrappers that help training but change the score: clipped or normalised rewards, and lives as episodes."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from .introspection import class_names, layers

RAW_SCORE_INFO = {"raw_reward": np.zeros((), np.float32), "game_over": np.zeros((), bool)}
# The names in Gymnasium, Stable-Baselines3 and OpenAI's Baselines.
SCORE_CHANGERS = ("ClipReward", "ClipRewardEnv", "NormalizeReward", "EpisodicLifeEnv")
NORMALIZERS = ("NormalizeObservation", "NormalizeReward")
_SCORE_KEEPERS = {"RecordEpisodeStatistics", "Monitor"}


def notices_about(env: Any) -> list[str]:
    """What the user should know of the env's wrappers before training."""
    chain = layers(env)
    notices = normalizer_notices(type(layer).__name__ for layer in chain if _keeps_statistics(layer))
    if any(getattr(layer, "__dict__", {}).get("terminal_on_life_loss") for layer in chain):
        notices.append(
            "AtariPreprocessing has terminal_on_life_loss=True, which restarts the game at the first lost life. The "
            "agent never sees the later game, and a score is that of one life. Use an EpisodicLifeEnv wrapper instead."
        )
    return notices


def normalizer_notices(names: Iterable[str]) -> list[str]:
    return [
        f"The env has a {name} wrapper. Its running statistics are not saved with a policy, so a reloaded policy or "
        "a resumed run meets other values than training did. Remove it: fenv's agents normalise observations and "
        "rewards themselves, and save their statistics."
        for name in names
    ]


def _keeps_statistics(layer: Any) -> bool:
    has_statistics = any(name.endswith("_rms") for name in getattr(layer, "__dict__", ()))
    return not class_names(layer).isdisjoint(NORMALIZERS) or (has_statistics and "env" in vars(layer))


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
        self._reward, self._inner_ended, self._lost_life = 0.0, False, False
        self._inner_step, self._inner_reset = inner.step, inner.reset
        inner.step, inner.reset = self._step, self._reset

    def _step(self, action: Any) -> Any:
        result = self._inner_step(action)
        self._reward += np.asarray(result[1]).item()
        self._inner_ended = any(result[2:-1])
        return result

    def _reset(self, **keywords: Any) -> Any:
        self._reward, self._inner_ended = 0.0, False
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
