"""Where a run is scored. Evaluating changes nothing that training sees."""

import contextlib
from typing import Any, NamedTuple

import jax

import fenv

from ..checks import check_count, import_extra
from ..storage import envs
from ..storage.config import Reporting, RunConfig, as_json, evaluation_options
from .arguments import check_seconds
from .merging import Start, checked_options
from .scoring import MAX_EPISODES, check_spaces, within_bounds

_DEFAULTS = Reporting(eval_every=None, eval_episodes=100, checkpoint_seconds=60.0, tensorboard=False)


class Evaluator(NamedTuple):
    """`env` is None for the training env, at its current level. `simulator` takes the place of training's."""

    env: fenv.Env | None
    simulator: fenv.Env | None

    def env_for(self, training: fenv.Env) -> fenv.Env:
        env, shared = within_bounds(self.env or training, training), (self.env or training).unwrapped
        if self.simulator is None:
            return env
        return jax.tree.map(lambda x: self.simulator if x is shared else x, env, is_leaf=lambda node: node is shared)


def reporting_of(start: Start, stored: RunConfig | None, eval_env: Any, options: Any, **given: Any) -> Reporting:
    """`fit`'s keywords, over those of a stored run. None is not given."""
    before: Any = stored.reporting if stored else {}
    values: Any = _DEFAULTS | before | {name: value for name, value in given.items() if value is not None}
    options = checked_options(eval_env or start.env, options)
    if isinstance(eval_env, str) and eval_env not in (start.env_id, before.get("eval_env")):
        # A policy acts at the rate that it was trained at.
        options = {name: start.env_options[name] for name in {"frame_skip"} & start.env_options.keys()} | options
    elif stored and not isinstance(eval_env, fenv.Env) and (before.get("eval_env") or start.env_id):
        own = stored._replace(env_id=before.get("eval_env") or "", env_options=before.get("eval_env_options", {}))
        if eval_env is None or eval_env == (own.env_id or start.env_id):
            eval_env = eval_env or (own.env_id and envs.env_id_of(own, None, "with --eval-env, or as eval_env="))
            options = envs.env_options_of(own, own.env_id, options, "--eval-env-option")
    return Reporting(
        eval_every=check_count("eval_every", values["eval_every"] or 0, most=2**53, least=0) or None,
        eval_episodes=check_count("eval_episodes", values["eval_episodes"], most=MAX_EPISODES),
        eval_env=(eval_env or None) if isinstance(eval_env, str) else None,
        eval_env_options=as_json(options, "eval_env_options"),
        checkpoint_seconds=check_seconds(values["checkpoint_seconds"]),
        tensorboard=bool(values["tensorboard"] and import_extra("tensorboardX", "tensorboard")),
    )


def evaluator(
    stack: contextlib.ExitStack, start: Start, env: fenv.Env, eval_env: Any, reporting: Reporting, has_levels: bool
) -> Evaluator:
    """`start.agent` is resolved, and `env` is the training env. What this opens stays open as long as `stack`."""

    def made(env_id: str) -> fenv.Env:
        size = min(reporting["eval_episodes"], start.agent.batch_shape(env)[1])
        options = evaluation_options(reporting, start.env_id, start.env_options)
        return stack.enter_context(fenv.make(env_id, num_envs=size, **options))

    has_own_id = reporting["eval_env"] or reporting["eval_env_options"]
    own = made(reporting["eval_env"] or start.env_id) if has_own_id else eval_env
    if own is not None:
        own = start.adjusted(own)
        check_spaces(own, env, "The evaluation env's")
    is_shared = (own or env).unwrapped is env.unwrapped
    if not (reporting["eval_every"] and is_shared and (env.has_curriculum or not env.is_pure)):
        return Evaluator(own, None)
    try:
        # A twin follows what a curriculum does to the original.
        simulator: Any = env.unwrapped
        second = made(start.env_id) if start.env_id and not has_levels else stack.enter_context(simulator.twin())
    except (ValueError, RuntimeError) as error:
        harm = "has a curriculum, which evaluating would move" if env.has_curriculum else "holds training's episodes"
        raise ValueError(
            f"This simulator {harm}, so eval_every needs a second one. {error} "
            "Leave eval_every out (0 when resuming), or give another simulator as eval_env."
        ) from error
    return Evaluator(own, second.unwrapped)
