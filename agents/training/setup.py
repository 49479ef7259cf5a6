"""A run that is ready to train: its envs are open and its request is checked, but nothing is written yet."""

import contextlib
import json
import zlib
from typing import Any, NamedTuple, Self

import jax

import fenv

from ..agent import envs_in, without_envs
from ..checks import check_count, check_seconds, import_extra
from ..storage import envs, identity, resuming
from ..storage.checkpoints import Checkpoint
from ..storage.config import Reporting, RunConfig, as_json, evaluation_options, stored_options
from ..storage.credentials import without_credentials
from ..storage.history import RunAt
from ..storage.transfer import Source
from .merging import Start, checked_options
from .programs import Population
from .scoring import MAX_EPISODES, check_spaces, within_bounds
from .trainer import Trainer, training_mesh

TILES = 4  # of a simulator's video, unless a count is given
_DEFAULTS = Reporting(
    eval_every=None, keep_every=None, record_every=None, eval_episodes=100, checkpoint_seconds=60.0, tensorboard=False
)


class Evaluator(NamedTuple):
    """Where a run is scored, which changes nothing that training sees.

    `env` is None for the training env, at its current level. `simulator` takes the place of training's.
    """

    env: fenv.Env | None
    simulator: fenv.Env | None

    def env_for(self, training: fenv.Env) -> fenv.Env:
        env, shared = within_bounds(self.env or training, training), (self.env or training).unwrapped
        if self.simulator is None:
            return env
        return jax.tree.map(lambda x: self.simulator if x is shared else x, env, is_leaf=lambda node: node is shared)


class Setup(NamedTuple):
    """`remade` is the stored run's env, if it is resumed by its id. `recorder` is where its videos play."""

    trainer: Trainer
    evaluator: Evaluator
    recorder: Evaluator | None
    run: RunConfig
    remade: envs.Remade | None

    @classmethod
    def open(
        cls, stack: contextlib.ExitStack, start: Start, stored: RunConfig | None, eval_env: Any, data_parallel: Any
    ) -> Self:
        """What this opens stays open as long as `stack`."""
        env = None
        if callable(data_parallel):
            env = start.open(stack, start.num_envs())
            data_parallel = data_parallel(start.agent, env)
        mesh = training_mesh(data_parallel)
        devices = mesh.size if mesh else 1
        if mesh or env is None:
            env = start.open(stack, max(1, start.num_envs() // devices))
        is_remade = stored and start.env_id and start.env_id == stored.env_id
        remade = envs.remade(env, stored, start.env_options, None) if stored and is_remade else None
        env = remade.env if remade else env
        simulated = (env.unwrapped.num_envs or 0) * devices
        if mesh and simulated and jax.local_device_count() > 1:
            raise ValueError(
                f"This process has {jax.local_device_count()} devices, but a simulator serves one. "
                "Start one process for each device: see docs/devices.md."
            )
        agent = start.agent.replace(num_envs=start.num_envs(simulated)).resolve(env)
        trainer = Trainer(agent, env, mesh, start.origin["seed"])
        state = trainer.shapes.state
        start, reporting = start._replace(agent=agent), start.origin["reporting"]
        evaluator = _evaluator(stack, start, env, eval_env, "eval_every")
        is_recorded = reporting["record_every"] and trainer.is_primary
        recorder = _evaluator(stack, start, env, eval_env, "record_every") if is_recorded else None
        options = stored_options(start.env_options)
        run = RunConfig.of(agent, env, state, env_id=start.env_id, env_options=options, **start.origin)
        eval_identity = identity.of_env(evaluator.env, run.policy) if evaluator.env else None
        run = run._replace(eval_identity=eval_identity, reporting=without_credentials(reporting))
        return cls(trainer, evaluator, recorder, run, remade)

    @property
    def stem(self) -> str:
        """Of its folder's default name."""
        return f"{self.run.env_id or type(self.trainer.env.unwrapped).__name__}-seed{self.run.seed}"

    def first_population(self, checkpoint: Checkpoint | None) -> Population:
        trainer, run = self.trainer, self.run
        digest = zlib.crc32(json.dumps([run.settings, run.seed, checkpoint and checkpoint.env_steps]).encode()) >> 1
        if trainer.max_over_processes(digest, -digest) != [digest, -digest]:
            raise ValueError(
                "The processes differ in their settings, their seed or the checkpoint that they see. "
                "Give all the same arguments, and resume from a folder that they share."
            )
        if checkpoint is not None:
            state, missing = resuming.restored(checkpoint, "state", trainer.shapes.state, trainer.env.is_pure)
            return trainer.restart(trainer.starting_at(state), missing)
        if run.init_from is None:
            return trainer.init()
        source = Source.read(RunAt.parse(run.init_from["run"]))
        source.check_fits(run)
        fresh = trainer.init().state
        learnt = source.transferred(trainer.agent, trainer.gathered(without_envs(fresh)))
        return trainer.starting_at(learnt).with_state(**envs_in(fresh))


def reporting_of(start: Start, stored: RunConfig | None, given: dict[str, Any]) -> Reporting:
    """`fit`'s keywords, over those of a stored run. None is not given."""
    before: Any = stored.reporting if stored else {}
    values: Any = _DEFAULTS | before | {name: given[name] for name in _DEFAULTS if given[name] is not None}
    eval_env = given["eval_env"]
    options = checked_options(eval_env or start.env, given["eval_env_options"])
    if isinstance(eval_env, str) and eval_env not in (start.env_id, before.get("eval_env")):
        # A policy acts at the rate that it was trained at.
        options = {name: start.env_options[name] for name in {"frame_skip"} & start.env_options.keys()} | options
    elif stored and not isinstance(eval_env, fenv.Env) and (before.get("eval_env") or start.env_id):
        own = stored._replace(env_id=before.get("eval_env") or "", env_options=before.get("eval_env_options", {}))
        if eval_env is None or eval_env == (own.env_id or start.env_id):
            eval_env = eval_env or (own.env_id and envs.env_id_of(own, None, "with --eval-env, or as eval_env="))
            options = envs.env_options_of(own, own.env_id, options, "--eval-env-option")
    return Reporting(
        eval_every=check_count("eval_every", values["eval_every"] or 0, least=0) or None,
        keep_every=check_count("keep_every", values["keep_every"] or 0, least=0) or None,
        record_every=check_count("record_every", values["record_every"] or 0, least=0) or None,
        eval_episodes=check_count("eval_episodes", values["eval_episodes"], most=MAX_EPISODES),
        eval_env=(eval_env or None) if isinstance(eval_env, str) else None,
        eval_env_options=as_json(options, "eval_env_options"),
        checkpoint_seconds=check_seconds(values["checkpoint_seconds"]),
        tensorboard=bool(values["tensorboard"] and import_extra("tensorboardX", "tensorboard")),
    )


def _evaluator(stack: contextlib.ExitStack, start: Start, env: fenv.Env, eval_env: Any, every: str) -> Evaluator:
    """`env` is the training env. `every` is the keyword that says how often this one is played in."""
    reporting, has_levels = start.origin["reporting"], start.origin["curriculum"]

    def made(env_id: str) -> fenv.Env:
        size = min(reporting["eval_episodes"], start.agent.batch_shape(env)[1])
        options = evaluation_options(reporting, start.env_id, start.env_options)
        if every == "record_every":  # a simulator draws its whole batch
            size, options = TILES, envs.drawing_options(env_id) | options
            options.pop("num_workers", None)
        return stack.enter_context(fenv.make(env_id, num_envs=size, **options))

    has_own_id = reporting["eval_env"] or reporting["eval_env_options"]
    own = made(reporting["eval_env"] or start.env_id) if has_own_id else eval_env
    if own is not None:
        own = start.adjusted(own)
        check_spaces(own, env, "The evaluation env's")
    is_shared = (own or env).unwrapped is env.unwrapped
    if not (reporting[every] and is_shared and (env.has_curriculum or not env.is_pure)):
        return Evaluator(own, None)
    try:
        # A twin follows what a curriculum does to the original.
        simulator: Any = env.unwrapped
        second = made(start.env_id) if start.env_id and not has_levels else stack.enter_context(simulator.twin())
    except (ValueError, RuntimeError) as error:
        harm = "has a curriculum, which evaluating would move" if env.has_curriculum else "holds training's episodes"
        raise ValueError(
            f"This simulator {harm}, so {every} needs a second one. {error} "
            f"Leave {every} out (0 when resuming), or give another simulator as eval_env."
        ) from error
    return Evaluator(own, second.unwrapped)
