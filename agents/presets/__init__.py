"""What `fenv train` starts from, by env id or prefix. benchmarks/learning.py scores them."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    ppo: dict[str, Any]
    env_options: dict[str, Any]


def _preset(total_steps: int, envs: int, steps: int, *, epochs: int, minibatches: int, **others: Any) -> Preset:
    sizes = {"num_envs": envs, "num_steps": steps, "num_epochs": epochs, "num_minibatches": minibatches}
    env_options = others.pop("env_options", {})
    return Preset({"total_steps": total_steps, **sizes, **others}, env_options)


_RAW = {"normalize_observations": False, "normalize_rewards": False}
_GENERAL = _preset(500_000, 16, 128, epochs=10, minibatches=16)
# Tuned on Isaac Lab's cartpole.
_ISAAC = _preset(1_500_000, 512, 16, epochs=5, minibatches=8, learning_rate=1e-3)
# A starting point that is sized for an accelerator, and not tuned.
_JAX_PHYSICS = _preset(20_000_000, 1024, 32, epochs=4, minibatches=16, hidden_sizes=(256, 256), activation="elu")
# Tuned on Breakout, where an MLP learns each rally by heart and stalls.
_MINATAR = _preset(
    4_000_000,
    64,
    32,
    epochs=2,
    minibatches=4,
    activation="relu",
    learning_rate=3e-3,
    entropy_coef=0.05,
    image_keys=("obs",),
    normalize_observations=False,
)
_PRESETS = {
    "Acrobot-v1": _preset(500_000, 32, 64, epochs=4, minibatches=8, learning_rate=3e-3),
    "CartPole-v1": _preset(100_000, 16, 32, epochs=10, minibatches=2, learning_rate=2e-3, gamma=0.98, **_RAW),
    "CartPoleNoVel-v1": _preset(
        300_000, 16, 32, epochs=10, minibatches=2, learning_rate=1e-3, gamma=0.98, memory_size=32, sequence_length=16
    ),
    "Catch-v0": _preset(30_000, 32, 14, epochs=4, minibatches=4, learning_rate=1e-3, gamma=0.95, entropy_coef=0.01),
    "MountainCar-v0": _preset(1_000_000, 32, 32, epochs=4, minibatches=4, learning_rate=3e-3, gae_lambda=0.98),
    "MountainCarContinuous-v0": _preset(300_000, 32, 64, epochs=4, minibatches=8, learning_rate=2e-3, gamma=0.995),
    "Pendulum-v1": _preset(300_000, 16, 64, epochs=8, minibatches=4, learning_rate=1e-3, gamma=0.95),
    "HalfCheetah-v4": _preset(
        1_000_000,
        16,
        128,
        epochs=10,
        minibatches=16,
        hidden_sizes=(128, 128),
        activation="relu",
        gamma=0.98,
        gae_lambda=0.92,
        initial_log_std=-1,
    ),
    "Hopper-v4": _preset(1_000_000, 16, 128, epochs=10, minibatches=16),
    "MiniGrid-DoorKey-5x5-v0": _preset(150_000, 16, 64, epochs=10, minibatches=8, learning_rate=5e-4),
    "brax/": _JAX_PHYSICS,
    "brax/inverted_pendulum": _preset(100_000, 32, 32, epochs=8, minibatches=4, learning_rate=2e-3, gamma=0.98),
    "playground/": _JAX_PHYSICS,
    "playground/CartpoleBalance": _preset(
        400_000, 32, 32, epochs=8, minibatches=4, learning_rate=1e-3, gamma=0.98, initial_log_std=-1
    ),
    **{f"gymnax/{game}-MinAtar": _MINATAR for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")},
    "jumanji/": _preset(2_000_000, 128, 32, epochs=4, minibatches=8, hidden_sizes=(128, 128), entropy_coef=0.01),
    "isaaclab/": _ISAAC,
    "isaacgym/": _ISAAC,
    # Tuned on PushCube.
    "maniskill/": _preset(
        250_000,
        16,
        50,
        epochs=8,
        minibatches=8,
        hidden_sizes=(128, 128),
        anneal_learning_rate=False,
        gamma=0.8,
        gae_lambda=0.9,
        target_kl=0.1,
        initial_log_std=-0.5,
        normalize_rewards=False,
        bootstrap_terminations=True,
        # Episodes run on after success, so that holding the goal pays and success_at_end says something.
        env_options={"ignore_terminations": True},
    ),
}


def preset_for(env_id: str) -> Preset:
    """The id's own preset, or its prefix's, or that of our env of the same name, or the general one."""
    prefix, _, name = env_id.rpartition("/")
    return next((_PRESETS[key] for key in (env_id, f"{prefix}/", name) if key in _PRESETS), _GENERAL)
