"""A batch of envs of any Gym or Gymnasium: the one driver in this process, in workers, and under another Python."""

from __future__ import annotations

import contextlib
import importlib
import math
from typing import Any, Callable, Sequence

from ...bridge import plain_spaces
from ...bridge.instances import Instances, common
from ...bridge.introspection import class_names, layers
from . import global_rngs, training_aids
from .actions import action_converter, split_actions
from .description import describe_env, identify_env
from .options import EnvOptions
from .single_env import GymnasiumApi, OldGymApi, SingleEnv, make_env
from .success import writes_success
from .trial import Trial


class GymBatch(Instances):
    """Builds the envs, and after them a spare one for the trial, so that those in the batch all have the same past.

    The spare stays open as long as the others: closing an env often shuts down a library that they share.
    """

    def __init__(self, factory: Callable[[], Any], options: EnvOptions, num_envs: int, api: Any = GymnasiumApi):
        apis: list[GymnasiumApi] = []
        with contextlib.ExitStack() as opened, global_rngs.restored():  # envs seed those generators as they are built

            def build() -> GymnasiumApi:
                return opened.enter_context(contextlib.closing(api(_checked(factory(), apis), options)))

            while len(apis) < num_envs:
                apis.append(build())
            self._envs = [each.env for each in apis]
            first = self._envs[0]
            common("observation_space", (plain_spaces.convert(env.observation_space) for env in self._envs))
            self.action_space = common("action_space", (plain_spaces.of_action(env.action_space) for env in self._envs))
            training_aids.check_wrappers(layers(first))
            spare = apis[0]
            if options.trial_steps:
                with contextlib.suppress(
                    Exception
                ):  # the factory has no more to give, or the simulator allows only one
                    spare = build()
            trial = Trial(spare, options, first.observation_space, first.action_space, writes_success(first))
            instances = [SingleEnv(each, trial) for each in apis]
            self.observation_space = trial.observation_space
            self.info_space = common("info", (plain_spaces.like(each.info_example) for each in instances))
            self._open = opened.pop_all()
        metadata = getattr(first, "metadata", {})
        self.render_fps = metadata.get("render_fps") or metadata.get("video.frames_per_second") or 30
        self._convert_actions = action_converter(first.action_space)
        super().__init__(instances)

    def split_actions(self, batch: Any) -> Sequence[Any]:
        return split_actions(self._convert_actions(batch))

    def task_copies(self) -> list[Any]:
        return self._envs

    def describe(self) -> dict[str, Any]:
        return describe_env(self._envs[0])

    def _identify(self) -> dict[str, Any]:
        return identify_env(self._envs[0])

    def close(self) -> None:
        self._open.close()


def _checked(env: Any, earlier: list[GymnasiumApi]) -> Any:
    if "VectorEnv" in class_names(env):
        env.close()
        raise TypeError("The factory returned a VectorEnv. Pass that VectorEnv itself to from_gymnasium.")
    if hasattr(env, "possible_agents"):
        raise ValueError("This is a multi-agent or turn-based env, and fenv supports neither.")
    if not all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
        raise TypeError(f"The factory returned {env!r}, but must return a Gymnasium env.")
    if earlier and layers(env)[-1] is layers(earlier[-1].env)[-1]:
        raise ValueError("The factory returned the same env twice. It must build a new one on each call.")
    return env


def from_id(num_envs: int, package: str, env_id: str, keywords: dict[str, Any], options: Any, lifts_limit: bool) -> Any:
    """The batch of a worker under another Python."""
    gym = importlib.import_module(package)
    registrar, _, env_id = env_id.rpartition(":")
    if registrar:  # Gym 0.23 lost this form of id
        importlib.import_module(registrar)
    is_old = package == "gym" and tuple(int(part) for part in gym.__version__.split(".")[:2]) < (0, 26)

    def build() -> Any:
        env = make_env(gym.make, env_id, keywords)
        for layer in layers(env) if lifts_limit else ():
            if "TimeLimit" in class_names(layer):
                layer._max_episode_steps = math.inf
        return env

    return GymBatch(build, EnvOptions(**options), num_envs, OldGymApi if is_old else GymnasiumApi)
