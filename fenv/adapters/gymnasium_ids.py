"""fenv's ids in Gymnasium's registry, where the time limit is Gymnasium's to set."""

import re
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from .. import registry
from .gymnasium import RENDER_MODES, GymnasiumEnv, GymnasiumVectorEnv

_NO_LIMIT = 2**31 - 1


def register_all() -> list[str]:
    ids = [env_id for env_id in registry.registered() if not env_id.endswith("/")]
    names = ["fenv/" + re.sub(r"[^\w.-]", "-", env_id) for env_id in ids]
    for name, env_id in zip(names, ids, strict=True):
        gymnasium.registry.pop(name, None)  # a second call brings the entries up to date, without a warning
        gymnasium.register(
            name,
            entry_point=f"{__name__}:make_one",
            vector_entry_point=f"{__name__}:make_vector",
            max_episode_steps=registry._find(env_id).max_episode_steps,
            kwargs={"env_id": env_id},
        )
    return names


def make_one(env_id: str, render_mode: str | None = None, **options: Any) -> GymnasiumEnv:
    """`gymnasium.make` keeps `max_episode_steps` for its own wrapper. A limit inside would override a longer one."""
    return GymnasiumEnv(registry.make(env_id, max_episode_steps=_NO_LIMIT, **options), render_mode)


# From this, `gymnasium.make` derives the modes "human" and "rgb_array_list".
make_one.metadata = {"render_modes": RENDER_MODES}  # type: ignore[attr-defined]


def make_vector(
    env_id: str,
    num_envs: int,
    max_episode_steps: int | None = None,
    autoreset_mode: Any = AutoresetMode.NEXT_STEP,
    render_mode: str | None = None,
    **options: Any,
) -> GymnasiumVectorEnv:
    """As under `gymnasium.make`, the limit counts calls of `step`, and -1 lifts it."""
    limit = _NO_LIMIT if max_episode_steps in (None, -1) else max_episode_steps * options.get("frame_skip", 1)
    env = registry.make(env_id, num_envs=num_envs, max_episode_steps=limit, **options)
    return GymnasiumVectorEnv(env, num_envs, autoreset_mode, render_mode)
