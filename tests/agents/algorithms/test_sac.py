"""SAC on tiny tasks with known answers, and through the common code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, Stop, assert_same_run, stop_at
from scipy import stats
from toys import KEY, Counter, CounterSimulator, bridged_counter, looping

import fenv
from fenv import TimeStep
from fenv.spaces import Box, Dict
from fenv_agents import SAC, export_onnx, fit, load_policy, memory, preset, sweep
from fenv_agents.networks.actions import SquashedNormal
from fenv_agents.storage import checkpoints
from fenv_agents.training import programs, trainer

pytestmark = pytest.mark.slow

TINY = SAC(2048, 4, 8, gradient_steps=2, batch_size=32, learning_starts=64, hidden_sizes=(16,), learning_rate=1e-2)
TINY = TINY.replace(gamma=0.8, tau=0.1, n_steps=3, policy_delay=3, initial_alpha=1e-8, buffer_size=512)
train = jax.jit(SAC.train)


class Blind(Counter):
    action_space = Box(2, 6, (1,))

    def step(self, count, action):
        return self._report(count + 1, self.pay * (1 - (action[0] - 5) ** 2 * (self.marked == 0)))

    def _report(self, count, reward):
        return count, TimeStep.of(jnp.ones(1), reward, count >= self.ends_at)


@pytest.mark.parametrize(
    ("ends_at", "limit", "bootstraps", "pay", "value"),
    [(99, 2, False, 1, 5), (1, 99, False, 1, 1), (1, 99, True, 1, 5), (99, 2, False, -1000, -5000)],
)
def test_a_time_out_is_not_a_death_at_any_scale(ends_at, limit, bootstraps, pay, value):
    sac = TINY.replace(bootstrap_terminations=bootstraps)
    state, _ = train(sac, looping(Blind(ends_at, pay=pay), limit), KEY)
    np.testing.assert_allclose(sac.q_values(state, jnp.ones(1), jnp.full(1, 4.0)), value, rtol=0.05)


def test_it_finds_the_best_action_and_holds_the_entropy():
    sac = TINY.replace(initial_alpha=0.1, entropy_per_dimension=-1.0, gamma=0.0)
    state, metrics = train(sac, looping(Blind(1, marked=0)), KEY)
    assert (state.optimizer.critics[0].count, state.optimizer.actor[0].count) == (63 * 16, 336)  # every third step
    assert sac.policy(state)((), KEY, jnp.ones(1))[1][0] == pytest.approx(5, abs=0.2)
    assert metrics["entropy"][-8:].mean() == pytest.approx(-1, abs=0.4)
    assert metrics["alpha"][0] == pytest.approx(0.1) != float(metrics["alpha"][1])  # learning starts at 64 steps


@pytest.mark.parametrize("delay", [1, 2, 3])
def test_the_loop_of_gradient_steps_has_no_branch(delay):
    sac, env = TINY.replace(policy_delay=delay), looping(Blind())
    program = jax.make_jaxpr(SAC.update)(sac, env, jax.eval_shape(sac.init, env, KEY))
    loops = [str(equation) for equation in program.eqns if equation.primitive.name == "scan"]
    assert any("dot_general" in loop for loop in loops)
    assert not any("cond[" in loop for loop in loops)


def test_the_squashed_density_is_that_of_the_action():
    distribution, sample = SquashedNormal(jnp.array([0.3, 0.0]), jnp.zeros(1)), np.array([1.2])
    expected = stats.norm(0.3, 1).logpdf(sample) - np.log(1 - np.tanh(sample) ** 2)
    assert float(distribution.log_prob(jnp.float32(sample))) == pytest.approx(expected[0], abs=1e-4)


@pytest.mark.parametrize(
    ("space", "message"), [(fenv.spaces.Discrete(2), "needs continuous"), (Box(0, np.inf, (1,)), "needs bounds")]
)
def test_other_actions_are_refused(space, message):
    with pytest.raises(ValueError, match=message):
        TINY.resolve(looping(type("Other", (Counter,), {"action_space": space})()))


def test_clip_action_gives_bounds():
    env = fenv.wrappers.ClipAction(
        looping(type("Free", (Blind,), {"action_space": Box(0, np.inf, (1,))})(marked=0)), -1, 3
    )
    assert env.action_space == Box(0, 3, (1,))
    assert env.step(env.reset(KEY)[0], jnp.full(1, 9.0))[1].reward == 1 - 2**2


class Camera(fenv.Env):
    observation_space = Dict(policy=Dict(rgb=Box(0, 255, (24, 24, 3), np.uint8)), critic=Box(-9, 9, (2,)))
    action_space = Dict(arm=Box(-1, 1, (2,)), grip=Box(0, 4, ()))

    def reset(self, key):
        return key, TimeStep.of(self.observation_space.sample(key))

    def step(self, key, action):
        return self.reset(jax.random.split(key)[0])


@pytest.mark.optimized
def test_a_chunk_updates_a_buffer_of_bytes_in_place():
    loop = trainer.Trainer(TINY.replace(buffer_size=100_000, image_keys=(), policy_delay=1), looping(Camera(), 5))
    state = loop.shapes.state
    assert state.buffer.rows.obs["policy/rgb"].dtype == np.uint8
    assert memory.size_of(state.buffer) < 1.02 * 100_000 * 24 * 24 * 3
    program = programs.advance.lower(
        loop._members, None, loop.shapes.with_state(buffer=None), state.buffer, 1
    ).compile()
    sizes = program.memory_analysis()
    assert sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes < 0.1 * memory.size_of(
        state.buffer
    )


def test_a_buffer_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"163\d\.\d for the replay buffer.*Lower buffer_size"):
        jax.eval_shape(TINY.replace(buffer_size=10**9).init, looping(Camera()), KEY)


SHORT = TINY.replace(total_steps=256, buffer_size=128, policy_delay=2)


def test_a_stopped_run_resumes_bit_for_bit_with_its_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_PIECE_BYTES", 200)
    fit(SHORT, "Pendulum-v1", tmp_path / "whole", eval_every=160, **QUIET)
    with pytest.raises(Stop):
        fit(SHORT, "Pendulum-v1", tmp_path / "half", eval_every=160, callback=stop_at(160), **QUIET)
    result = fit(SHORT, "Pendulum-v1", tmp_path / "half", eval_every=160, resume=True, **QUIET)
    assert_same_run(tmp_path / "half", tmp_path / "whole")
    assert checkpoints.newest(tmp_path / "half" / "checkpoints").arrays["state.buffer.rows.reward"].all()
    obs = jnp.array([0.6, 0.8, 1])
    for deterministic in (True, False):
        assert (
            load_policy(result.folder, deterministic)((), KEY, obs)[1]
            == SHORT.policy(result.state, deterministic)((), KEY, obs)[1]
        )


def test_the_buffer_grows_with_a_run_that_is_resumed_for_longer(tmp_path):
    sac = SHORT.replace(buffer_size=None, total_steps=128, hidden_sizes=(2,), policy_delay=1)
    first = fit(sac, "Pendulum-v1", tmp_path, **QUIET).state.buffer
    last = fit(None, None, tmp_path, resume=True, settings={"total_steps": 320}, **QUIET).state.buffer
    assert (first.capacity, last.capacity, last.size.tolist()) == (32, 80, [79] * 4)
    np.testing.assert_array_equal(last.rows.action[:, :31], first.rows.action[:, 1:])


@pytest.mark.simulator("onnxruntime")
def test_it_evolves_exports_and_its_best_member_goes_on_with_a_new_buffer(tmp_path):
    env = fenv.make("Pendulum-v1", max_episode_steps=8)
    result = sweep(SHORT, env, {"tau": [0.01, 0.1]}, 2, pbt_every=128, out=tmp_path, **QUIET)
    assert len(result.lineage) == 1
    assert export_onnx(result.policy, tmp_path / "it.onnx")["largest_difference"] < 1e-4
    further = fit(
        SHORT.replace(total_steps=288), env, tmp_path / "best", seed=result.best_member % 2, resume=True, **QUIET
    )
    assert further.state.buffer.size.tolist() == [8] * 4


def test_a_simulators_buffer_survives_a_resume_and_joins_no_episodes(tmp_path):
    kind, sac = (
        type("Continuous", (CounterSimulator,), {"action_space": Box(-1, 1, (1,))}),
        SHORT.replace(total_steps=64),
    )
    with bridged_counter(4, kind=kind) as (env, _):
        with pytest.raises(Stop):
            fit(sac, env, tmp_path, callback=stop_at(32), **QUIET)
        with pytest.warns(UserWarning, match="restarted"):
            rows = fit(sac, env, tmp_path, resume=True, eval_env=looping(Pair(), 1), **QUIET).state.buffer.rows
    assert rows.obs["obs"][0, :18, 0].tolist() == [*range(9), *range(9)]
    assert rows.valid[0, :18].tolist() == ([True] * 8 + [False]) * 2


class Pair(Blind):
    observation_space, action_space = Box(0, np.inf, (2,)), Box(-1, 1, (1,))

    def _report(self, count, reward):
        return count, TimeStep.of(jnp.ones(2), reward)


def test_maniskill_has_its_published_settings():
    sac, options = preset("maniskill/PickCube-v1", "cuda", agent="sac")
    assert (sac.num_envs * sac.num_steps, sac.num_steps * sac.gradient_steps, sac.gamma, sac.batch_size) == (
        64,
        32,
        0.8,
        1024,
    )
    assert options["control_mode"] == "pd_ee_delta_pos"
