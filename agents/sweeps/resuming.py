"""A sweep resumes only if it is the one that was asked for."""

from pathlib import Path

import numpy as np

from ..storage import checkpoints, migrations, resuming
from ..storage.identity import Differences
from .plan import Plan, is_finished, wave_folder
from .stages import Stage


def differences(stored: Plan, stage: Stage, folder: Path) -> Differences:
    """Apart from the points' own settings, which `search_differences` has, members of one run are alike."""
    changed = stored.search_differences(stage.plan)
    for number in () if changed else {run: number for number, run in enumerate(stage.plan.run_of_point)}.values():
        member = number * len(stored.seeds)
        old, new = stored.run_of(member), stage.plan.run_of(member)
        if any("weights" not in old.teachers.get(name, {}) for name in new.teachers):
            old = resuming.with_teachers_of(stored.checkpoint_of(folder, member), old)
        new = resuming.with_kept_defaults(new, old)
        old = migrations.comparable(old, new, stored.points[number])
        changed |= resuming.differences(old, new, type(stage.members[member].agent))
    return changed


def is_same(stage: Stage, folder: Path) -> bool:
    """Whether the same words began the sweep in `folder`."""
    stored = Plan.read(folder)
    return bool(stored and all(run.is_env_known for run in stored.runs) and not differences(stored, stage, folder))


def resumed(stage: Stage, stored: Plan, folder: Path) -> Stage:
    """`stage`, in the stored sweep's waves."""
    resuming.refuse(folder, differences(stored, stage, folder))
    if len(stored.wave_sizes) == len(stage.plan.wave_sizes):
        stage = stage.in_waves(stored.wave_sizes)
        stage = stage.in_rounds(stored.rounds)
    if stage.plan.waves != stored.waves:
        resuming.refuse(folder, {"the grouping of members into waves": (stored.waves, stage.plan.waves)})
    for wave in stage.waves:
        agent, env = wave.members[0].agent, wave.members[0].env
        if env.unwrapped.num_envs not in (None, needed := wave.size * agent.batch_shape(env)[1]):
            resuming.refuse(folder, {"the simulator's envs, which max_members sets,": (needed, env.unwrapped.num_envs)})
    has_every_wave = all(checkpoints.finished(wave_folder(folder, index)) for index in range(len(stored.waves)))
    if any((folder / name).exists() for name in ("best", "results.csv")) and not has_every_wave:
        raise FileNotFoundError(
            f"Cannot resume {folder}: it has results, but not every wave's checkpoint. Use a new folder."
        )
    return stage


def check_scores(stage: Stage, stored: Plan, folder: Path) -> None:
    """Where an env's code could not be compared whole, a finished wave plays in it again.

    The best member of each condition must score alike, since an edit may touch only one.
    """
    doubted = {
        stage.plan.run_number(member.number)
        for member in stage.members
        if resuming.is_in_doubt(member.env, stored.base_of(member.number), stage.plan.base_of(member.number))
    }
    for index, members in enumerate(stored.waves):
        runs = [stage.plan.run_number(member) for member in members]
        if doubted & set(runs) and (wave := stored.stored_wave(folder, index)) and is_finished(wave):
            again = stage.loop(index).evaluate(wave.arrays)
            means = np.nan_to_num(wave.arrays["evaluation.returns"].mean(axis=-1), nan=-np.inf, posinf=-np.inf)
            for run in doubted & set(runs):
                best = max((row for row, own in enumerate(runs) if own == run), key=means.__getitem__)
                resuming.check_score(folder, stored.scores_in(wave.arrays, best), stored.scores_in(again, best))
            doubted -= set(runs)
