"""What `fenv train` starts from, by env id or prefix. benchmarks/learning.py scores them."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    ppo: dict[str, Any]
    env_options: dict[str, Any] = {}  # noqa: RUF012


_GENERAL = Preset({"num_envs": 16, "num_steps": 128, "num_epochs": 10, "num_minibatches": 16})

_PRESETS = {
    "CartPole-v1": Preset(
        {
            "total_steps": 100_000,
            "num_envs": 16,
            "num_steps": 32,
            "num_epochs": 10,
            "num_minibatches": 2,
            "learning_rate": 1e-3,
            "gamma": 0.98,
            "gae_lambda": 0.9,
        }
    ),
    # Episodes run on after success, so that success_at_end means something and holding the goal pays.
    "maniskill/": Preset(
        {
            "total_steps": 250_000,
            "num_envs": 16,
            "num_steps": 50,
            "num_epochs": 8,
            "num_minibatches": 8,
            "hidden_sizes": (128, 128),
            "gamma": 0.8,
            "gae_lambda": 0.9,
            "target_kl": 0.1,
            "initial_log_std": -0.5,
            "normalize_rewards": False,
            "bootstrap_terminations": True,
        },
        {"ignore_terminations": True},
    ),
}


def preset_for(env_id: str) -> Preset:
    """The id's own preset, or its prefix's, or that of our env of the same name, or the general one."""
    prefix, _, name = env_id.rpartition("/")
    return next((_PRESETS[key] for key in (env_id, f"{prefix}/", name) if key in _PRESETS), _GENERAL)
