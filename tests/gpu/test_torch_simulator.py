"""Torch simulators that share JAX's device, through DLPack.

The bridge orders a simulator that names its stream with events, and waits for the whole GPU for one that does not.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gpu_setup import ON_CUDA, QUICK, TORCH_DEVICE

import fenv
from fenv.spaces import Box
from fenv_agents import PPO

KEY = jax.random.key(0)
STREAMS = ["named stream", "any stream"] if ON_CUDA else ["no stream"]
rollout = jax.jit(fenv.rollout, static_argnames="num_steps")
pytestmark = pytest.mark.usefixtures("as_on_cuda")


class Imitate(fenv.bridge.Simulator):
    """Shows two new random numbers and the last action. It pays for an action that repeats the numbers.

    On CUDA it works on a stream of its own. With `delay`, it spins for that many GPU cycles before each write.
    """

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Box(-1, 1, (2,))

    def __init__(self, stream, delay, num_envs):
        self.num_envs, self.torch_device, self.delay = num_envs, TORCH_DEVICE, delay
        self.own_stream = torch.cuda.Stream(TORCH_DEVICE) if ON_CUDA else None
        self.cuda_stream = self.own_stream if stream == "named stream" else None
        self.generator = torch.Generator(TORCH_DEVICE).manual_seed(0)
        with self.on_own_stream():
            self.obs = torch.zeros(num_envs, 4, device=TORCH_DEVICE)
            self.never = torch.zeros(num_envs, dtype=torch.bool, device=TORCH_DEVICE)

    def on_own_stream(self):
        return torch.cuda.stream(self.own_stream) if ON_CUDA else contextlib.nullcontext()

    def spin(self):
        if ON_CUDA and self.delay:
            torch.cuda._sleep(self.delay)

    def reset_rows(self, mask, seeds):
        assert mask.all()
        with self.on_own_stream():
            self.spin()
            self.obs[:, :2].uniform_(-1, 1, generator=self.generator)
            self.obs[:, 2:] = 0
        return self.obs

    def step(self, action):
        with self.on_own_stream():
            seen = action.clone()  # at once, to overtake a slow policy
            self.spin()
            reward = -(seen - self.obs[:, :2]).square().sum(dim=1)
            self.obs[:, :2].uniform_(-1, 1, generator=self.generator)
            self.obs[:, 2:] = seen
        return self.obs, reward, self.never, self.never, {}


def make(stream, num_envs, limit, delay=0, kind=Imitate, transport="dlpack"):
    factory = functools.partial(kind, stream, delay)
    env = fenv.bridge.from_simulator(factory, num_envs, max_episode_steps=limit, transport=transport)
    platform = TORCH_DEVICE.partition(":")[0]
    assert fenv.describe_devices(env).endswith(f"simulator on {platform}, {transport} transport")
    return env


def slow_policy(weights, key, obs):
    zero = jnp.tanh((weights * obs[0]) @ weights).sum()  # XLA cannot know that the weights are zeros
    return obs[:2] / 2 + jax.random.uniform(key, (2,), minval=-0.5, maxval=0.5) + zero


def check_for_races(stream, kind=Imitate):
    """Both sides take milliseconds for a step, and each checks what it got from the other."""
    size, num_steps = (4096, 2000) if ON_CUDA else (8, 100)
    policy = fenv.as_policy(jax.tree_util.Partial(slow_policy, jnp.zeros((size, size))))
    with make(stream, 4, limit=3, delay=2_000_000, kind=kind) as env:
        steps = jax.device_get(rollout(env, policy, KEY, num_steps=num_steps))
    # The simulator saw each action, and JAX saw each result.
    np.testing.assert_array_equal(steps.final_obs[..., 2:], steps.action)
    np.testing.assert_allclose(steps.reward, -np.square(steps.action - steps.obs[..., :2]).sum(-1), atol=1e-5)
    # The policy saw each observation, and not what the buffer held before a reset.
    assert np.abs(steps.action - steps.obs[..., :2] / 2).max() <= 0.5 + 1e-6
    ended = np.arange(num_steps) % 3 == 2
    np.testing.assert_array_equal(steps.truncated.T, np.tile(ended, (4, 1)))
    np.testing.assert_array_equal(steps.obs[1:][~ended[:-1]], steps.final_obs[:-1][~ended[:-1]])
    np.testing.assert_array_equal(steps.obs[1:, :, 2:][ended[:-1]], 0)


@pytest.mark.parametrize("stream", STREAMS)
def test_no_action_or_observation_is_read_early(stream):
    check_for_races(stream)


@pytest.mark.parametrize("stream", STREAMS)
def test_ppo_learns_to_imitate(stream, timed):
    """A policy whose observations or actions arrived a step late could score no better than -5.3."""
    num_envs = 64 if QUICK else 4096
    ppo = PPO(
        num_envs * 16 * 40, num_envs, 16, learning_rate=3e-3, gamma=0.5, hidden_sizes=(16,) if QUICK else (64, 64)
    )
    with make(stream, num_envs, limit=8) as env:
        name = f"PPO on a torch simulator, {num_envs:,} envs, {stream}"
        state, _ = timed(name, ppo.total_steps, jax.jit(PPO.train), ppo, env, KEY, repeats=1)
        assert fenv.evaluate(env, ppo.policy(state), KEY).returns.mean() > -0.5


@pytest.mark.parametrize("transport", ["dlpack", "host"])
def test_a_wide_batch_arrives_whole(transport, timed):
    num_envs, num_steps = (16, 20) if QUICK else (4096, 200)
    policy = fenv.as_policy(lambda key, obs: obs[:2] / 2)
    with make(STREAMS[0], num_envs, limit=50, transport=transport) as env:
        play = functools.partial(rollout, env, policy, KEY, num_steps=num_steps)
        name = f"Rollout on a nearly free torch simulator, {num_envs:,} envs, {transport}"
        steps = jax.device_get(timed(name, num_envs * num_steps, play))
    np.testing.assert_allclose(steps.reward, -np.square(steps.obs[..., :2] / 2).sum(-1), atol=1e-6)
    assert steps.obs[..., :2].std() == pytest.approx(3**-0.5, rel=0.1)


@pytest.mark.gpu
@pytest.mark.simulator("mani_skill")
def test_maniskill_keeps_the_contract_on_physx_cuda():
    with fenv.make("maniskill/PushCube-v1", num_envs=16, sim_backend="physx_cuda", max_episode_steps=5) as env:
        assert fenv.describe_devices(env).endswith("simulator on cuda, dlpack transport")
        fenv.check_env(env, num_steps=12)


def test_the_check_notices_an_action_that_is_read_one_step_late():
    class Late(Imitate):
        previous = None

        def step(self, action):
            late, self.previous = action if self.previous is None else self.previous, action
            return super().step(late)

    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check_for_races(STREAMS[0], Late)


@pytest.mark.gpu
@pytest.mark.parametrize("stream", ["named stream", "any stream"])
def test_without_the_bridges_waits_the_check_fails(stream, monkeypatch):
    """If it does not, this card is too fast for the delays above, and the check proves nothing."""
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda self, other: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    # The state's token crosses the same way, so the bridge may notice first.
    with pytest.raises((AssertionError, jax.errors.JaxRuntimeError), match=r"not equal|Not equal|stale|closed"):
        check_for_races(stream)
