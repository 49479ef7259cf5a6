"""The result of a run that has no summary, or of one of its earlier policies."""

import warnings

from ..reports.results import Result
from ..storage import envs, runs
from ..storage.checkpoints import Checkpoint
from ..storage.config import RunConfig
from ..storage.history import RunAt, steps_trained
from ..storage.metrics import Row, log_of, read_rows, without_missing
from ..storage.policies import policy_in
from ..waiting import saying
from .scoring import score, within_bounds

STOPPED = "stopped"


def result_at(named: RunAt, needs_score: bool) -> Result:
    """It is scored as the run's own evaluations are. If the folder cannot rebuild the env, it has only its curve."""
    run = runs.read(named.folder)
    if named.step is None and (run.diverged or runs.read_summary(named.folder)):
        return Result.read(named.folder)
    checkpoint = named.checkpoint(run)
    env_steps = steps_trained(checkpoint, run)
    rows = read_rows(named.folder, env_steps)
    if not rows or rows[-1]["env_steps"] != env_steps:
        raise ValueError(f"{named.folder} has lost its metrics up to step {env_steps:,}.")
    scores = _evaluation_in(rows[-1], run) or (_played(named, run, checkpoint) if needs_score else {})
    stop = {None: STOPPED, "best": "best policy"}.get(named.step, f"at step {env_steps}")  # type: ignore[arg-type]
    return Result(str(named), run, log_of(rows), scores | {"stopped_early": named.step is None}, False, stop)


def _evaluation_in(row: Row, run: RunConfig) -> Row:
    """A periodic one, unless the task has changed since."""
    scores = {name: value for name, value in without_missing(row).items() if name.startswith("eval_")}
    scores = {name.removeprefix("eval_") if "success" in name else name: value for name, value in scores.items()}
    return {} if run.curriculum or run.changes or run.is_scored_apart else scores


def _played(named: RunAt, run: RunConfig, checkpoint: Checkpoint) -> Row:
    episodes = run.reporting.get("eval_episodes", 100)
    try:
        if run.is_scored_apart and not run.names_eval_env:
            raise ValueError("It was scored in an env that was built in Python.")
        with saying(f"Evaluating {named}"):
            made = envs.opened(named.folder, None, min(episodes, run.settings["num_envs"]), {})
            with made.env as env:
                if made.changed:
                    raise ValueError("Its env is no longer the one that it trained in.")
                return score(within_bounds(env, run), policy_in(run, checkpoint, True, None, {}), run.seed, episodes)
    except (ValueError, ModuleNotFoundError) as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        warnings.warn(f"{named} has a curve but no score: {cause}. --metric auc needs none.", stacklevel=1)
        return {}
