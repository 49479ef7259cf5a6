"""`fenv.run`, with a simulator that insists on the main thread. CI runs this on the oldest and newest JAX too."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from toys import IDLE, KEY, CounterSimulator, bridged_counter, count_compilations, heavy_rollout, keys, rollout

import fenv
from fenv.bridge import from_simulator
from fenv_agents import PPO, fit, sweep

pytestmark = pytest.mark.filterwarnings("ignore:An earlier program failed")
FAILURES = (jax.errors.JaxRuntimeError, RuntimeError, ValueError)


def on_main_thread():
    return threading.current_thread() is threading.main_thread()


class Kit(CounterSimulator):
    needs_main_thread = True

    def __init__(self, *args):
        assert on_main_thread()
        super().__init__(*args)

    def reset_rows(self, mask, seeds):
        assert on_main_thread()
        return super().reset_rows(mask, seeds)

    def step(self, action):
        assert on_main_thread()
        return super().step(action)

    def render(self):
        assert on_main_thread()
        return np.zeros((self.num_envs, 4, 4, 3), np.uint8)

    def close(self):
        assert on_main_thread()
        super().close()


def test_heavy_steps_stay_on_the_main_thread(transport):
    with bridged_counter(2, kind=Kit, ends_at=7, transport=transport) as (env, simulator):
        steps = fenv.run(heavy_rollout, env, num_steps=200)
        assert steps.final_obs.is_ready()
        assert steps.final_obs[:, 0, 0].tolist() == [t % 7 + 1 for t in range(200)]
    assert simulator.closed


def test_without_run_that_loop_leaves_the_main_thread_and_raises(transport):
    with bridged_counter(2, kind=Kit, transport=transport) as (env, _), pytest.raises(FAILURES, match=r"fenv\.run"):
        for _ in range(20):  # the first call compiles, and its input is ready by then
            jax.block_until_ready(heavy_rollout(env, 20))


def test_a_call_that_nobody_serves_raises_rather_than_hangs():
    with bridged_counter(2, kind=Kit) as (env, _):
        with ThreadPoolExecutor() as pool, pytest.raises(FAILURES, match=r"write fenv\.run\(function"):
            pool.submit(fenv.run, heavy_rollout, env, 3).result()
        assert fenv.run(heavy_rollout, env, 3).reward.sum() == 6


def test_it_is_a_plain_call_unless_serving_is_needed_and_possible():
    assert fenv.run(on_main_thread)
    with bridged_counter(kind=Kit):
        assert not fenv.run(on_main_thread)
        assert fenv.run(lambda: threading.get_ident() == fenv.run(threading.get_ident))
        assert jax.jit(lambda x: fenv.run(lambda function: function * x, function=2))(3) == 6
    assert fenv.run(on_main_thread)
    with pytest.raises(TypeError, match="takes a function"):
        fenv.run(3)


def test_making_drawing_and_closing_inside_run_go_to_the_main_thread():
    def use_another():
        with from_simulator(Kit, 2) as env:
            return jax.vmap(env.render)(jax.vmap(env.reset)(keys(2))[0])

    with bridged_counter(kind=Kit):
        assert fenv.run(use_another).shape == (2, 4, 4, 3)


def test_check_env_serves_without_being_asked():
    class Wide(Kit):
        observation_space = fenv.spaces.Box(0, np.inf, (2, 50_000))

        def reset_rows(self, mask, seeds):
            return np.repeat(super().reset_rows(mask, seeds)[..., None], 50_000, axis=2)

        def step(self, action):
            obs, *rest = super().step(action)
            return np.repeat(obs[..., None], 50_000, axis=2), *rest

    with bridged_counter(kind=Wide, ends_at=3) as (env, _):
        fenv.check_env(env, num_steps=6)


def test_errors_come_through_even_from_dropped_results():
    with bridged_counter(kind=Kit, fails_at=7) as (env, _):
        with pytest.raises(FAILURES, match="gearbox"):
            fenv.run(lambda: heavy_rollout(env, 10) and None)
        with pytest.raises(ZeroDivisionError):
            fenv.run(lambda: 1 / 0)
        with pytest.raises(SystemExit):
            fenv.run(sys.exit)
        assert fenv.run(heavy_rollout, env, 10).reward.sum() == 40


def test_jax_contexts_reach_the_function_and_nothing_compiles_again():
    with bridged_counter(kind=Kit) as (env, _):
        with jax.numpy_rank_promotion("allow"):
            assert fenv.run(lambda: jax.config.jax_numpy_rank_promotion) == "allow"
        fenv.run(rollout, env, IDLE, KEY, num_steps=2)
        with count_compilations() as compiled:
            fenv.run(rollout, env, IDLE, KEY, num_steps=2)
        assert not compiled


@pytest.fixture
def press_ctrl_c():
    return lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_ctrl_c_stops_a_running_scan_and_the_env_can_be_reset(transport, press_ctrl_c):
    class Interrupted(Kit):
        def step(self, action):
            if len(self.calls) == 5:
                self.calls.append("interrupt")
                press_ctrl_c()
            return super().step(action)

    with bridged_counter(2, kind=Interrupted, transport=transport) as (env, simulator):
        with pytest.raises(KeyboardInterrupt):
            fenv.run(heavy_rollout, env, 1000)
        assert len(simulator.calls) < 10
        assert "fenv.run" not in [thread.name for thread in threading.enumerate()]
        assert fenv.run(heavy_rollout, env, 3).reward.sum() == 6


def test_ctrl_c_stops_plain_python_too(press_ctrl_c):
    def wait():
        press_ctrl_c()
        for _ in range(3000):
            time.sleep(0.01)
        finished.append(True)

    finished = []
    with bridged_counter(kind=Kit), pytest.raises(KeyboardInterrupt):
        fenv.run(wait)
    assert not finished


def test_a_worker_needs_no_serving():
    class OwnKit(CounterSimulator):  # a worker would import this whole file to find Kit
        needs_main_thread = True

        def step(self, action):
            assert threading.current_thread() is threading.main_thread()
            return super().step(action)

    with from_simulator(OwnKit, 2, num_workers=1) as env:
        assert heavy_rollout(env, 3).reward.sum() == 6


@pytest.mark.slow
def test_fit_and_sweep_serve_the_main_thread_without_being_asked(tmp_path):
    ppo = PPO(num_steps=4, num_epochs=1, num_minibatches=1, total_steps=32, hidden_sizes=())
    with from_simulator(lambda num_envs: Kit(num_envs, 3), 4) as env:
        assert fit(ppo, env, tmp_path, eval_every=16, eval_episodes=4).summary["eval_return_mean"] == 3
        assert sweep(ppo, env, {"gamma": [0.5, 0.9]}, 1, eval_episodes=2).scores.tolist() == [[3], [3]]
