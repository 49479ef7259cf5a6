"""Going on with a stored run: whether it is the one that was asked for, and what may change."""

import math
from pathlib import Path

from ..settings import from_json, settings_of
from ..storage import identity, metrics, runs
from ..storage.checkpoints import Checkpoint
from ..storage.config import RunConfig
from ..storage.identity import Differences, Identity, differing
from ..storage.resuming import check_score, differences, is_in_doubt, refuse, with_kept_defaults, with_teachers_of
from .curriculum import has_changed
from .running import RunLoop
from .setup import Setup


def is_same(setup: Setup, folder: Path) -> bool:
    """Whether the same command began the run in `folder`."""
    stored = runs.read(folder)
    given = with_kept_defaults(_comparable(setup, stored), stored)
    return stored.is_env_known and not differences(stored, given, type(setup.trainer.agent))


def resumed(setup: Setup, folder: Path, stored: RunConfig) -> tuple[RunConfig, Checkpoint | None]:
    """The run as it now is, with its history, and the checkpoint to go on from."""
    run, agent, env = setup.run, setup.trainer.agent, setup.trainer.env
    checkpoint = runs.newest_checkpoint(folder / runs.CHECKPOINTS, stored, with_buffer=True)
    # A run's first update is saved at once.
    if checkpoint is None and (len(metrics.read_rows(folder)) > 1 or runs.read_summary(folder)):
        raise FileNotFoundError(f"Cannot resume {folder}: it has results, but no checkpoint. Train into a new folder.")
    stored = with_teachers_of(checkpoint, stored)
    changed = _checked_changes(setup, folder, stored)

    env_steps = checkpoint.env_steps if checkpoint else 0
    left = agent.num_updates(env) * math.prod(agent.batch_shape(env)) - env_steps
    if left <= 0:
        unused = {name: pair for name, pair in changed.items() if left or name != "total_steps"}
        refuse(folder, unused, f"it has trained {env_steps:,} steps, and total_steps leaves no more, but ")
    if has_changed(env):  # so what it gave just now is not the first level
        run = run._replace(env_identity=stored.env_identity)
    if not run.env_id:
        run = run._replace(env_id=stored.env_id, env_options=stored.env_options)
    record = {"env_steps": env_steps, "former": {name: old for name, (old, _) in changed.items()}}
    run = run._replace(
        changes=[*stored.changes, record] if changed else stored.changes,
        metadata=stored.metadata | run.metadata,
        teachers={name: stored.teachers.get(name, {}) | one for name, one in run.teachers.items()},
        imports=run.imports or stored.imports,
        **{name: getattr(stored, name) for name in ("init_from", "preset", "kept_defaults", "not_carried_over")},
    )
    return run, checkpoint


def check_last_score(loop: RunLoop, stored: RunConfig) -> None:
    """Where the env's code could not be compared whole, its last evaluation is repeated."""
    run, summary = loop.run, runs.read_summary(loop.folder)
    is_repeatable = summary.get("env_steps") == loop.env_steps and not summary.get("eval_stochastic")
    if is_repeatable and is_in_doubt(loop.trainer.env, stored, run) and not loop.trainer.is_distributed:
        before, now = stored.as_scored(), run.as_scored()
        has_same_words = (before.env_id, before.env_options) == (now.env_id, now.env_options)
        if has_same_words and not stored.task_differences(run).keys() - {"env recorded"}:
            check_score(loop.folder, summary, loop.score_before_training())


def _checked_changes(setup: Setup, folder: Path, stored: RunConfig) -> Differences:
    """Refuse what may not change, and return the rest."""
    run, kind = setup.run, type(setup.trainer.agent)
    if stored.curriculum and not run.curriculum:
        raise ValueError(
            f"Cannot resume {folder}: it was trained with a curriculum, which a folder cannot hold. Give it to fit."
        )
    changed = differences(stored, _comparable(setup, stored), kind)
    allowed = {name for name, one in settings_of(kind).items() if one.may_change or name not in stored.settings}
    allowed = (allowed | {"env_options", "curriculum"}) - stored.teachers.keys()
    # In the user's own env, a value that no option changed was edited, as its code might have been.
    is_fenvs = not run.env_identity.source and "task" in run.env_identity.values and "env.task" not in changed
    is_upgraded = run.env_identity.setup != stored.env_identity.setup
    if is_fenvs or (run.env_id and is_upgraded):
        allowed |= {name for name in changed if name.startswith("env.")}
    refuse(folder, {name: pair for name, pair in changed.items() if name not in allowed})

    # In older formats, only a summary without the run's id tells.
    was_apart = stored.is_scored_apart or (stored.env_id and runs.read_summary(folder).get("eval_env_id") == "")
    if was_apart and not (stored.names_eval_env or run.is_scored_apart):
        raise ValueError(
            f"Cannot resume {folder}: it was scored in an env that was built in Python, which a folder cannot hold. "
            "Give that env, or the one to score in from now on, as eval_env or --eval-env."
        )
    # A default that an upgrade has changed keeps the run's value. The user's own was changed on purpose.
    if setup.remade and (run.env_identity.source or not is_upgraded):
        refuse(folder, setup.remade.drift)
    return changed


def _comparable(setup: Setup, stored: RunConfig) -> RunConfig:
    """The run, with what its code computes under the stored settings and values, so that only an edit differs."""
    return setup.run._replace(env_identity=_env_identity(setup, stored), agent_identity=_agent_identity(setup, stored))


def _env_identity(setup: Setup, stored: RunConfig) -> Identity:
    run, remade, now = setup.run, setup.remade, setup.run.env_identity
    if has_changed(setup.trainer.env):  # and with it what it plays, and the data that its code reads
        now = now.with_values({name: x for name, x in now.values.items() if not name.startswith("simulator.code ")})
        return now._replace(outputs={}) if remade else now
    if remade and remade.former and run.env_options != stored.env_options:
        return identity.of_env(remade.former, run.policy)._replace(values=now.values)
    is_fenvs_with_other_values = not (run.env_id or now.source) and differing(stored.env_identity.values, now.values)
    return now._replace(outputs={}) if is_fenvs_with_other_values or (remade and not remade.former) else now


def _agent_identity(setup: Setup, stored: RunConfig) -> Identity:
    """Such a setting as `num_epochs` may change, and changes the trace too."""
    agent, now = setup.trainer.agent, setup.run.agent_identity
    free = {name for name, one in settings_of(type(agent)).items() if one.static and one.may_change and not one.is_code}
    former = {name: x for name, x in stored.settings.items() if name in free and x != setup.run.settings[name]}
    if former and stored.agent_identity.setup == now.setup != "":
        return identity.of_agent(agent.replace(**from_json(former, {})), setup.trainer.env)
    return now
