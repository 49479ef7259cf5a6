"""A sweep resumes only if it is the one that was asked for."""

import functools
from pathlib import Path

import jax
import numpy as np

import fenv

from ..storage import checkpoints, resuming, runs
from ..storage.identity import Differences
from ..training.scoring import summarize
from . import migrations
from .plan import Plan, wave_folder
from .results import episodes_in, member_checkpoint
from .stages import Stage


def differences(stored: Plan, stage: Stage, folder: Path) -> Differences:
    """Apart from the points' own settings, which `search_differences` has, members of one run are alike."""
    changed = stored.search_differences(stage.plan._asdict())
    for number in () if changed else {run: number for number, run in enumerate(stage.plan.run_of_point)}.values():
        member = number * len(stored.seeds)
        old, new = stored.run_of(member), stage.plan.run_of(member)
        if new.teachers.keys() - {name for name, record in old.teachers.items() if "weights" in record}:
            old = resuming.with_teachers_of(member_checkpoint(folder, stored, member), old)
        kept = {name: old.env_options[name] for name in old.kept_defaults}
        new = new._replace(env_options=kept | new.env_options)
        old = migrations.comparable(old, new, stored.points[number])
        changed |= resuming.differences(old, new, type(stage.members[member].agent))
    return changed


def is_same(folder: Path, stage: Stage) -> bool:
    """Whether the same words began it. Older formats do not say what a hand-built env was."""
    if (stored := Plan.read(folder)) is None:
        return False
    return all(run.env_id or run.env_identity.setup for run in stored.runs) and not differences(stored, stage, folder)


def resumed(stage: Stage, stored: Plan, folder: Path) -> Stage:
    """`stage`, in the stored sweep's waves."""
    resuming.refuse(folder, differences(stored, stage, folder))
    if len(stored.wave_sizes) == len(stage.plan.wave_sizes):
        stage = stage.replanned(wave_sizes=stored.wave_sizes, pbt_waits=stored.pbt_waits)
    if stage.plan.waves != stored.waves:
        resuming.refuse(folder, {"the grouping of members into waves": (stored.waves, stage.plan.waves)})
    for wave in stage.waves:
        _, agent, env, *_ = wave.members[0]
        if env.unwrapped.num_envs not in (None, needed := wave.size * agent.batch_shape(env)[1]):
            resuming.refuse(folder, {"the simulator's envs, which max_members sets,": (needed, env.unwrapped.num_envs)})
    has_every_wave = all(checkpoints.finished(wave_folder(folder, index)) for index in range(len(stored.waves)))
    if any((folder / name).exists() for name in ("best", "results.csv")) and not has_every_wave:
        raise FileNotFoundError(
            f"Cannot resume {folder}: it has results, but not every wave's checkpoint. Use a new folder."
        )
    return stage


def check_scores(stage: Stage, stored: Plan, folder: Path) -> None:
    """Where an env's code could not be compared whole, a finished wave plays in it again. Its best must score alike."""
    checked = set[int]()
    for index, numbers in enumerate(stored.waves):
        run_of = [stage.plan.run_of_point[number // len(stored.seeds)] for number in numbers]
        firsts = {run: numbers[run_of.index(run)] for run in set(run_of) - checked}
        doubted = [run for run, member in firsts.items() if _is_in_doubt(stage, stored, member)]
        space = stage.members[numbers[0]].env.observation_space
        checkpoint = runs.newest_checkpoint(wave_folder(folder, index), space, with_buffer=False) if doubted else None
        if not (checkpoint and "evaluation.returns" in checkpoint.arrays):
            continue
        before, now = episodes_in(checkpoint.arrays), stage.evaluate(index, checkpoint.arrays)
        means = np.nan_to_num(before.returns.mean(axis=-1), nan=-np.inf, posinf=-np.inf)
        for run in doubted:
            best = max((place for place, own in enumerate(run_of) if own == run), key=means.__getitem__)
            resuming.check_score(folder, *map(functools.partial(_scores, best), (before, now)))
        checked |= set(run_of)


def _is_in_doubt(stage: Stage, stored: Plan, member: int) -> bool:
    """A native env is traced, which can be compared under the same libraries. fenv's own are not edited."""
    env, old, new = stage.members[member].env, stored.run_of(member), stage.plan.run_of(member)
    if env.device is not None:
        return not env.has_curriculum
    return bool(new.env_identity.source) and new.env_identity.setup != old.env_identity.setup


def _scores(place: int, episodes: fenv.Evaluation) -> dict:
    return summarize(jax.tree.map(lambda values: values[place], episodes))
