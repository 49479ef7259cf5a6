"""fenv's own settings: those that benchmarks/learning.py scores, and the guesses for other tasks."""

from .base import sizes

_RAW = {"normalize_observations": False, "normalize_rewards": False}
# Tuned on Breakout, where an MLP learns each rally by heart and stalls.
_MINATAR = sizes(4_000_000, 64, 32, epochs=2, minibatches=4, activation="relu", learning_rate=3e-3, entropy_coef=0.05)
_MINATAR |= {"image_keys": ("obs",), "normalize_observations": False}

TUNED = {
    "Acrobot-v1": sizes(500_000, 32, 64, epochs=4, minibatches=8, learning_rate=3e-3),
    "CartPole-v1": sizes(100_000, 16, 32, epochs=10, minibatches=2, learning_rate=2e-3, gamma=0.98, **_RAW),
    "CartPoleNoVel-v1": sizes(
        300_000, 16, 32, epochs=10, minibatches=2, learning_rate=1e-3, gamma=0.98, memory_size=32, sequence_length=16
    ),
    "Catch-v0": sizes(30_000, 32, 14, epochs=4, minibatches=4, learning_rate=1e-3, gamma=0.95, entropy_coef=0.01),
    "MountainCar-v0": sizes(1_000_000, 32, 32, epochs=4, minibatches=4, learning_rate=3e-3, gae_lambda=0.98),
    "MountainCarContinuous-v0": sizes(300_000, 32, 64, epochs=4, minibatches=8, learning_rate=2e-3, gamma=0.995),
    "Pendulum-v1": sizes(300_000, 16, 64, epochs=8, minibatches=4, learning_rate=1e-3, gamma=0.95),
    "HalfCheetah-v4": sizes(1_000_000, 16, 128, epochs=10, minibatches=16, gamma=0.98, gae_lambda=0.92)
    | {"hidden_sizes": (128, 128), "activation": "relu", "initial_log_std": -1},
    "Hopper-v4": sizes(1_000_000, 16, 128, epochs=10, minibatches=16),
    "MiniGrid-DoorKey-5x5-v0": sizes(150_000, 16, 64, epochs=10, minibatches=8, learning_rate=5e-4),
    "brax/inverted_pendulum": sizes(100_000, 32, 32, epochs=8, minibatches=4, learning_rate=2e-3, gamma=0.98),
    "playground/CartpoleBalance": sizes(
        400_000, 32, 32, epochs=8, minibatches=4, learning_rate=1e-3, gamma=0.98, initial_log_std=-1
    ),
    "gymnax/Breakout-MinAtar": _MINATAR,
}

# Sized for an accelerator, and not tuned.
_JAX_PHYSICS = sizes(20_000_000, 1024, 32, epochs=4, minibatches=16, hidden_sizes=(256, 256), activation="elu")
# Tuned on Isaac Lab's cartpole.
_ISAAC = sizes(1_500_000, 512, 16, epochs=5, minibatches=8, learning_rate=1e-3)

# By id or by prefix.
GUESSES = {
    **{f"gymnax/{game}-MinAtar": _MINATAR for game in ("Asterix", "Freeway", "Seaquest", "SpaceInvaders")},
    "brax/": _JAX_PHYSICS,
    "playground/": _JAX_PHYSICS,
    "jumanji/": sizes(2_000_000, 128, 32, epochs=4, minibatches=8, hidden_sizes=(128, 128), entropy_coef=0.01),
    "isaaclab/": _ISAAC,
    "isaacgym/": _ISAAC,
}
GENERAL = sizes(500_000, 16, 128, epochs=10, minibatches=16)
