"""Let Optuna choose the settings, and train each batch of its trials as one vmapped sweep.

    pip install optuna
    python examples/optuna_search.py

Every batch has the same size and varies no shape, so only the first one compiles.
"""

import math

import optuna

import fenv
from fenv_agents import PPO, sweep


def suggest(trial):
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True),
        "gamma": trial.suggest_float("gamma", 0.8, 0.999),
        "entropy_coef": trial.suggest_float("entropy_coef", 1e-4, 1e-1, log=True),
    }


def search(ppo, env, batches=4, trials_per_batch=8, seeds=2):
    # The constant liar keeps the trials of one batch apart, although none of them has a result yet.
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=trials_per_batch, constant_liar=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for _ in range(batches):
        trials = [study.ask() for _ in range(trials_per_batch)]
        result = sweep(ppo, env, [suggest(trial) for trial in trials], seeds, eval_episodes=16, confirm_seeds=0)
        for trial, score in zip(trials, result.scores.mean(axis=1).tolist(), strict=True):
            if math.isnan(score):
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(trial, score)
    return study


if __name__ == "__main__":
    study = search(PPO(total_steps=100_000, num_envs=16, num_steps=64, hidden_sizes=(32, 32)), fenv.make("Pendulum-v1"))
    print(f"Best of {len(study.trials)} trials: {study.best_value:.0f}, with {study.best_params}")
