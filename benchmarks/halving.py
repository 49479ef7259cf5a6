"""Halving beside the whole sweep, and beside Optuna.

    python benchmarks/halving.py whole Pendulum-v1    # 32 points x 5 seeds, with and without --halving
    python benchmarks/halving.py whole Pendulum-v1 --vary learning_rate=log:1e-4..1e-2 --vary gamma=0.8..0.99
    python benchmarks/halving.py optuna Pendulum-v1   # 5 searches each

Each search is new processes with an empty compilation cache, timed from start to exit. Optuna's TPE with median pruning
drives `fit` over the same ranges, from the preset, with a process on each core, for as long as halving took with its
confirmation. All winners then train on the same 16 fresh seeds. Exits with 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SEARCHES, FRESH_SEEDS, REPORTS = 5, list(range(1000, 1016)), 10


def sweep_command(env_id, folder, *flags):
    """Its seconds, and its winner."""
    from fenv_agents import load_sweep

    command = [sys.executable, "-m", "fenv_agents", "sweep", env_id, "--samples", "32", "--seeds", "5", *flags]
    started = time.monotonic()
    variables = os.environ | {"XDG_CACHE_HOME": f"{folder}-cache"}
    subprocess.run([*command, "--out", folder], check=True, capture_output=True, env=variables)
    return time.monotonic() - started, load_sweep(folder).best


def study_in(folder, seed):
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        storage=JournalStorage(JournalFileBackend(f"{folder}/journal")),
        sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True),
        pruner=optuna.pruners.MedianPruner(),
        study_name="search",
        direction="maximize",
        load_if_exists=True,
    )


def optuna_worker(env_id, folder, core, seed):
    """It searches until it is ended."""
    os.sched_setaffinity(0, {core})
    import optuna

    from fenv_agents import PPO, fit, preset
    from fenv_agents.settings import settings_of
    from fenv_agents.sweeps import around

    base, declared = preset(env_id)[0], settings_of(PPO)
    ranges = {name: around.range_of(one, getattr(base, name)) for name, one in declared.items() if one.search}

    def objective(trial):
        # The first trial is the preset, whose entropy bonus of 0 lies outside the range.
        drawn = ranges if trial.number else {}
        sizes = {name: trial.suggest_float(name, one.low, one.high, log=True) for name, one in drawn.items()}
        point = {name: getattr(base, name) for name in ranges}
        point |= {name: around.value_of(declared[name], size) for name, size in sizes.items()}
        trial.set_user_attr("point", point)
        returns, reports = [], []

        def callback(row):
            returns.extend([row["episode_return"]] if "episode_return" in row else [])
            if returns and row["env_steps"] * REPORTS >= (len(reports) + 1) * base.total_steps:
                reports.append(np.mean(returns))
                returns.clear()
                trial.report(reports[-1], len(reports))
                if trial.should_prune():
                    raise optuna.TrialPruned

        run = fit("ppo", env_id, f"{folder}/{trial.number}", settings=point, callback=callback, progress=False)
        return run.summary["eval_return_mean"]

    study_in(folder, seed).optimize(objective, catch=FloatingPointError)


def optuna_search(env_id, folder, seconds, seed):
    Path(folder).mkdir()
    study = study_in(folder, seed)
    commands = [["worker", env_id, folder, str(core), str(100 * seed + core)] for core in os.sched_getaffinity(0)]
    workers = [subprocess.Popen([sys.executable, __file__, *words]) for words in commands]
    time.sleep(seconds)
    has_failed = any(worker.poll() is not None for worker in workers)
    for worker in workers:
        worker.kill()
        worker.wait()
    if has_failed:
        sys.exit("One of Optuna's processes has failed.")
    print(f"  Optuna began {len(study.trials)} trials in {seconds:.0f} s", flush=True)
    return study.best_trial.user_attrs["point"]


def fresh_scores(env_id, points):
    """[points, seeds]"""
    from fenv_agents import sweep

    return sweep("ppo", env_id, points, FRESH_SEEDS, confirm_seeds=0, progress=False).scores


def is_as_good(ours, theirs, name):
    """Unless the mean of the paired differences is more than two standard errors below 0."""
    gains = ours - theirs
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    print(f"On fresh seeds, halving's winner scores {ours.mean():.4g}, and {name} {theirs.mean():.4g}.", end=" ")
    print(f"The difference is {gains.mean():.3g}, with a standard error of {error:.2g}.")
    return gains.mean() >= -2 * error


def beside_whole(env_id, work, *flags):
    halved, winner = sweep_command(env_id, f"{work}/halving", "--halving", *flags)
    whole, rival = sweep_command(env_id, f"{work}/whole", *flags)
    print(f"{env_id}: {halved:.0f} s against {whole:.0f} s, or {whole / halved:.2f}x sooner (target: 2.5x)")
    print(f"The winners are {'the same' if winner == rival else 'not the same'}.")
    return is_as_good(*fresh_scores(env_id, [winner, rival]), "the whole sweep's") and whole / halved >= 2.5


def beside_optuna(env_id, work):
    winners = []
    for seed in range(SEARCHES):
        seconds, ours = sweep_command(env_id, f"{work}/halving{seed}", "--halving", "--search-seed", str(seed))
        winners += [ours, optuna_search(env_id, f"{work}/optuna{seed}", seconds, seed)]
    ours, theirs = fresh_scores(env_id, winners).mean(axis=1).reshape(SEARCHES, 2).T
    print(f"{env_id}, by search. Halving: {ours.round(1)}. Optuna: {theirs.round(1)}")
    return is_as_good(ours, theirs, "Optuna's")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", env_id, folder, core, seed]:
            optuna_worker(env_id, folder, int(core), int(seed))
        case ["whole", env_id, *flags]:
            with tempfile.TemporaryDirectory() as work:
                sys.exit(not beside_whole(env_id, work, *flags))
        case ["optuna", env_id]:
            with tempfile.TemporaryDirectory() as work:
                sys.exit(not beside_optuna(env_id, work))
        case _:
            sys.exit(__doc__)
