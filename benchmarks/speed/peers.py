"""Other libraries on the same work. Each is imported where it is used, since they live in several venvs."""

import importlib
import queue
import subprocess
import sys
import threading


def rejax_ppo(stack, num_envs, num_steps, num_minibatches, updates, seeds=1):
    import rejax

    from . import batches

    steps = num_envs * num_steps * updates
    agent = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=num_envs,
        num_steps=num_steps,
        num_minibatches=num_minibatches,
        num_epochs=4,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        max_grad_norm=0.5,
    ).replace(eval_callback=lambda *_: ())
    return batches.over_seeds(lambda agent, key: agent.train(key)[0], agent, seeds, steps)


def rejax_sac(stack, steps=200):
    import rejax

    from . import batches

    agent = rejax.SAC.create(
        env="Pendulum-v1",
        hidden_layer_sizes=(256, 256),
        agent_kwargs={"activation": "relu"},
        num_envs=1,
        num_epochs=1,
        batch_size=256,
        buffer_size=10_000,
        fill_buffer=0,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    return batches.over_seeds(lambda agent, key: agent.train(key)[0], agent, 1, steps)


def sb3_sac(stack, package, steps=200):
    """SBX has SB3's interface. The defaults of both are 256 x 256, batches of 256, and a gradient step per env step."""
    model = importlib.import_module(package).SAC("MlpPolicy", "Pendulum-v1", learning_starts=0, buffer_size=10_000)

    def run():
        model.learn(steps, reset_num_timesteps=False)
        return steps

    return run


def _brax_cartpole():
    import gymnax
    import jax.numpy as jnp
    from brax import envs

    task, physics = gymnax.make("CartPole-v1")

    class CartPole(envs.Env):
        observation_size, action_size, backend = 4, 2, "none"

        def reset(self, key):
            obs, state = task.reset_env(key, physics)
            return envs.State(state, obs, jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            obs, inner, reward, done, _ = task.step_env(None, state.pipeline_state, action, physics)
            return state.replace(pipeline_state=inner, obs=obs, reward=reward, done=done.astype(jnp.float32))

    return CartPole()


def _brax_networks(obs_size, action_size, preprocess_observations_fn):
    """Brax has no discrete actions, so it is given a categorical distribution."""
    import types

    import jax
    import jax.numpy as jnp
    from brax.training import distribution, networks
    from brax.training.agents.ppo.networks import PPONetworks

    class Categorical(distribution.ParametricDistribution):
        def create_dist(self, logits):
            logs = jax.nn.log_softmax(logits)
            return types.SimpleNamespace(
                sample=lambda seed: jax.random.categorical(seed, logs),
                log_prob=lambda action: jnp.sum(logs * jax.nn.one_hot(action, action_size), -1),
                scale=jnp.ones(1),
                loc=jnp.zeros(1),
            )

        def entropy(self, logits, seed):
            return -jnp.sum(jax.nn.softmax(logits) * jax.nn.log_softmax(logits), -1)

    shape = {"hidden_layer_sizes": (64, 64), "activation": jnp.tanh}
    return PPONetworks(
        networks.make_policy_network(action_size, obs_size, preprocess_observations_fn, **shape),
        networks.make_value_network(obs_size, preprocess_observations_fn, **shape),
        Categorical(action_size, distribution.IdentityPostprocessor(), 0, False),
    )


def brax_ppo(stack, num_envs, num_steps, num_minibatches, updates):
    """Its `train` is one long call, so it runs in a thread that pauses after each of its epochs."""
    from brax.training.agents.ppo import train

    steps, epochs, go, done = num_envs * num_steps * updates, 1000, queue.Queue(), queue.Queue()

    def pause(step, *_):
        if step:
            done.put(steps)
            go.get()

    def work():
        go.get()
        try:
            train.train(
                _brax_cartpole(),
                steps * epochs,
                num_envs=num_envs,
                unroll_length=num_steps,
                num_minibatches=num_minibatches,
                batch_size=num_envs // num_minibatches,
                num_updates_per_batch=4,
                episode_length=500,
                discounting=0.99,
                learning_rate=3e-4,
                max_grad_norm=0.5,
                entropy_cost=0.01,
                num_evals=epochs + 1,
                run_evals=False,
                policy_params_fn=pause,
                network_factory=_brax_networks,
            )
        except Exception as error:
            done.put(error)

    threading.Thread(target=work, daemon=True).start()

    def run():
        go.put(None)
        if isinstance(result := done.get(), Exception):
            raise result
        return result

    return run


def gymnax_stepping(stack, env_id, num_envs, num_steps):
    import gymnax
    import jax

    from . import batches

    env, physics = gymnax.make(env_id)

    def step(physics, state, inputs):
        obs, state, reward, terminated, truncated, info = env.step(inputs[0], state, inputs[1], physics)
        return state, (obs, reward, terminated, truncated, info["final_observation"])

    def draw(key):
        """Each step's key is made beforehand, at no cost to gymnax."""
        return jax.random.fold_in(key, 1), env.action_space(physics).sample(key)

    return batches.stepping(lambda physics, key: env.reset(key, physics)[1], step, physics, draw, num_envs, num_steps)


def _push_cube():
    import gymnasium
    import mani_skill.envs  # noqa: F401
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper

    env = gymnasium.make("PushCube-v1", obs_mode="state", sim_backend="physx_cpu", render_backend="cpu")
    return CPUGymWrapper(env, ignore_terminations=True)


def sb3_push_cube(stack, subprocesses):
    """The sizes are those of fenv's preset."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

    from fenv.simulators.vulkan import require_device

    require_device()
    torch.set_num_threads(1)
    env = VecNormalize((SubprocVecEnv if subprocesses else DummyVecEnv)([_push_cube] * 16), norm_reward=False)
    stack.callback(env.close)
    network = {"net_arch": [128, 128], "log_std_init": -0.5}
    model = PPO("MlpPolicy", env, n_steps=50, batch_size=100, n_epochs=8, gamma=0.8, policy_kwargs=network)

    def run():
        model.learn(1600, reset_num_timesteps=False)
        return 1600

    return run


_SB3_CARTPOLE = """
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

torch.set_num_threads(1)
model = PPO(
    "MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8,
    learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left, seed=0, device="cpu",
).learn(100_000)
assert evaluate_policy(model, make_vec_env("CartPole-v1", 100), 100)[0] >= 475
"""


def sb3_command(stack):
    """The Zoo's settings and budget, then the same 100 episodes of evaluation."""

    def run():
        subprocess.run([sys.executable, "-c", _SB3_CARTPOLE], check=True)
        return 1

    return run
