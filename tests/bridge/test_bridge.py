"""The primitive and its transports under JAX's transformations. CI runs this on the oldest and newest JAX too."""

import gc
import os
import subprocess
import sys
import threading
import unittest.mock
import warnings
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import (
    IDLE,
    KEY,
    CounterSimulator,
    RewindableCounter,
    bridged_counter,
    count_compilations,
    first_env,
    keys,
    random_policy,
    rollout,
)

import fenv
from fenv.bridge import from_simulator
from fenv.spaces import Box

pytestmark = pytest.mark.filterwarnings("ignore:An earlier program failed")
ZEROS = np.zeros(4, np.int32)
FAILURES = (jax.errors.JaxRuntimeError, RuntimeError, ValueError)


def reset(env):
    return jax.vmap(env.reset)(keys(env.num_envs))[0]


def step(env, state, actions=ZEROS):
    return jax.block_until_ready(jax.vmap(env.step)(state, actions))


def test_discarded_steps_still_happen_once_per_batch(transport):
    with bridged_counter(transport=transport) as (env, simulator):
        jax.jit(lambda key: [fenv.rollout(env, IDLE, key, num_steps=100), None][1])(KEY)
        jax.effects_barrier()
        assert simulator.calls == ["reset"] + ["step"] * 100


def test_an_error_stops_the_scan_and_shows_its_cause_and_the_env_can_be_reset(transport):
    with bridged_counter(fails_at=7, transport=transport) as (env, simulator):
        with pytest.raises(FAILURES, match=r"(?s)toys\.py.*ZeroDivisionError: the gearbox jammed"):
            jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=100))
        assert simulator.calls.count("step") == 7
        assert rollout(env, IDLE, KEY, num_steps=100).reward.sum() == 400


def test_an_error_that_nobody_read_is_not_lost(transport):
    def run_and_ignore():
        with bridged_counter(fails_at=7, transport=transport) as (env, _):
            rollout(env, IDLE, KEY, num_steps=100)

    # JAX raises at once if it ran the program on this thread. Otherwise closing warns.
    with warnings.catch_warnings(action="error"), pytest.raises((*FAILURES, RuntimeWarning), match="gearbox"):
        run_and_ignore()


def test_nested_vmaps_share_one_call_and_every_env_is_its_own(transport):
    with bridged_counter(32, transport=transport) as (env, simulator):
        steps = jax.jit(jax.vmap(lambda key: fenv.rollout(env, IDLE, key, 8, 3)))(keys(4))
        assert len(np.unique(steps.obs[..., 1])) == 32
        assert steps.final_obs[:, -1, :, 0].tolist() == [[3] * 8] * 4
        assert simulator.calls == ["reset", "step", "step", "step"]


def test_a_vmap_over_settings_alone_gives_each_member_its_own_envs(transport):
    def play(action):
        return fenv.rollout(env, fenv.as_policy(lambda key, obs: action), KEY, 2, 1).reward

    with bridged_counter(transport=transport) as (env, simulator):
        assert jax.jit(jax.vmap(play))(jnp.array([1, 0])).sum() == 4
        assert simulator.actions[0].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda env: jax.jit(jax.vmap(env.reset)).lower(keys(3)), "vmaps of size 3, but .* num_envs=4"),
        (lambda env: jax.vmap(lambda key: fenv.rollout(env, IDLE, key))(keys(2)), "size 2 x 4"),
        (lambda env: env.reset(KEY), "outside jax.vmap"),
        (lambda env: env.step(reset(env), 0), "state is a batch"),
        (lambda env: step(env, reset(env), np.zeros((4, 2), int)), r"action has shape \(2,\)"),
    ],
)
def test_wrong_batches_and_shapes_never_reach_the_simulator(call, message):
    with bridged_counter() as (env, simulator):
        with pytest.raises(ValueError, match=message):
            call(env)
        assert "step" not in simulator.calls


def test_calls_keep_program_order_without_a_data_dependency(transport):
    def train_then_evaluate(key):
        return fenv.rollout(env, IDLE, key, num_steps=3), fenv.evaluate(env, IDLE, key, 4)

    with bridged_counter(ends_at=2, transport=transport) as (env, simulator):
        jax.block_until_ready(jax.jit(train_then_evaluate)(KEY))
        assert simulator.calls == ["reset", "step", "step", "step", "reset", "step", "step"]


def test_evaluation_under_vmap_when_members_finish_apart(transport):
    with bridged_counter(ends_at=np.array([1, 2, 5, 7]), transport=transport) as (env, _):
        results = jax.jit(jax.vmap(lambda key: fenv.evaluate(env, IDLE, key, 4, num_envs=2)))(keys(2))
        assert results.lengths.tolist() == [[1, 2, 1, 2], [5, 7, 5, 7]]


def test_a_batched_cond_that_skips_some_envs_is_caught_as_stale(transport):
    def step_if(go, state):
        return jax.lax.cond(go, lambda: env.step(state, 0)[0], lambda: state)

    with bridged_counter(transport=transport) as (env, _):
        state = jax.vmap(step_if)(jnp.array([True, True, False, True]), reset(env))
        with pytest.raises(FAILURES, match="stale"):
            step(env, state)


def test_old_swapped_and_foreign_states_are_stale_and_harm_nothing(transport):
    with bridged_counter(transport=transport) as (env, simulator), bridged_counter() as (other, _):
        old = reset(env)
        new, _ = step(env, old)
        for state in (old, jax.tree.map(lambda leaf: leaf[::-1], new), reset(other)):
            with pytest.raises(FAILURES, match="stale"):
                step(env, state)
        assert simulator.calls.count("step") == 1
        assert step(env, new)[1].obs[:, 0].tolist() == [2] * 4


@pytest.mark.parametrize("transform", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_gradients_stop_at_the_simulator_and_do_not_repeat_it(transform, transport):
    class Continuous(CounterSimulator):
        action_space = Box(-1, 1, ())

    def loss(gain):
        policy = fenv.as_policy(lambda key, obs: gain * obs[0])
        return gain**2 * fenv.rollout(env, policy, KEY, num_steps=3).reward.sum()

    with bridged_counter(kind=Continuous, transport=transport) as (env, simulator):
        assert jax.jit(jax.grad(transform(loss)))(0.5) == 12
        assert simulator.calls.count("step") == 3


def test_the_simulator_owns_its_action(transport):
    class Scribbler(CounterSimulator):
        def step(self, action):
            result = super().step(action.copy())
            self.kept = [*getattr(self, "kept", []), action]
            action += 100
            return result

    with bridged_counter(kind=Scribbler, transport=transport) as (env, simulator):
        actions = np.asarray(rollout(env, random_policy(env), KEY, num_steps=20).action)
        np.testing.assert_array_equal(simulator.actions, actions)
        np.testing.assert_array_equal(simulator.kept, actions + 100)


def test_reset_reports_zeros_rather_than_leftover_memory(transport):
    with bridged_counter(transport=transport) as (env, _):
        step(env, reset(env))
        _, first = jax.vmap(env.reset)(keys(4))
        assert not any(leaf.any() for leaf in jax.tree.leaves((first.reward, first.done, first.info)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda result: (result[0][0], *result[1:]), r"observation has shape \(2,\), but should have \(4, 2\)"),
        (lambda result: (result[0], 1.0, *result[2:]), r"reward has shape \(\)"),
        (lambda result: (*result[:4], {}), "info has keys"),
    ],
)
def test_a_wrong_result_is_refused_rather_than_broadcast(spoil, message):
    class Wrong(CounterSimulator):
        def step(self, action):
            return spoil(super().step(action))

    with bridged_counter(kind=Wrong) as (env, _), pytest.raises(FAILURES, match=message):
        step(env, reset(env))


def test_calls_may_come_from_any_thread(transport):
    results = []
    with bridged_counter(transport=transport) as (env, _):
        state = reset(env)
        thread = threading.Thread(target=lambda: results.append(step(env, state)))
        thread.start()
        thread.join()
        assert step(env, results[0][0])[1].obs[0, 0] == 2


def test_closing_frees_the_simulator_whatever_jit_has_cached():
    made = []
    env = from_simulator(lambda n: made.append(CounterSimulator(n)) or made[0], 4)
    rollout(env, IDLE, KEY, num_steps=2)
    env.close()
    env.close()
    assert made[0].closed
    simulator = weakref.ref(made.pop())
    gc.collect()
    assert simulator() is None
    for use in (lambda: reset(env), lambda: rollout(env, IDLE, KEY, num_steps=2)):
        with pytest.raises(FAILURES, match="env is closed"):
            jax.block_until_ready(use())
    env.close()


def test_a_new_env_of_the_same_shape_compiles_nothing():
    with bridged_counter(3, ends_at=2) as (one, _), bridged_counter(3, ends_at=3) as (other, _):
        rollout(one, IDLE, KEY, num_steps=3)
        with count_compilations() as compiled:
            steps = rollout(other, IDLE, KEY, num_steps=3)
        assert not compiled
        assert first_env(steps.terminated) == [False, False, True]


@pytest.mark.slow
def test_the_learner_may_be_on_any_one_of_jaxs_devices_and_sharded_inputs_are_refused():
    program = """
import jax, numpy as np, toys
first, second = jax.devices()
for transport in ("dlpack", "host"):
    with toys.bridged_counter(transport=transport) as (env, _):
        for device in (second, first, second):
            steps = toys.rollout(env, toys.IDLE, jax.device_put(toys.KEY, device), num_steps=3)
            assert steps.obs.devices() == {device} and steps.final_obs[-1, 0, 0] == 3
        with jax.default_device(second):
            assert toys.rollout(env, toys.IDLE, jax.random.key(0), num_steps=3).obs.devices() == {second}
        state, _ = jax.vmap(env.reset)(jax.device_put(toys.keys(4), first))
        _, timestep = jax.vmap(env.step)(state, jax.device_put(np.zeros(4, np.int32), second))
        assert timestep.obs.devices() == {second} and timestep.obs[0, 0] == 1

mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
keys = jax.device_put(toys.keys(4), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
with toys.bridged_counter() as (env, _):
    jax.jit(jax.vmap(env.reset))(keys)
"""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", program], env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 1  # and no crash of XLA
    assert "one process per device" in result.stderr


class OnCuda(CounterSimulator):
    torch_device = "cuda:0"


class OnSecondGpu(CounterSimulator):
    torch_device = "cuda:1"


def lowered_for(platform, env):
    return rollout.trace(env, IDLE, KEY, num_steps=8).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("platform", "kind", "wanted", "target"),
    [
        ("cpu", CounterSimulator, "auto", "xla_buffer_python_cpu_callback"),
        ("cpu", CounterSimulator, "host", "xla_ffi_python_cpu_callback"),
        ("cpu", OnCuda, "auto", "xla_ffi_python_cpu_callback"),
        ("cuda", OnCuda, "auto", "xla_buffer_python_gpu_callback"),
        ("cuda", OnSecondGpu, "auto", "xla_buffer_python_gpu_callback"),
        ("cuda", OnCuda, "host", "xla_ffi_python_gpu_callback"),
        ("cuda", CounterSimulator, "auto", "xla_ffi_python_gpu_callback"),
    ],
)
def test_the_transport_of_a_rollout_follows_the_devices(platform, kind, wanted, target, absent_back_end):
    with bridged_counter(kind=kind, transport=wanted) as (env, _):
        text = lowered_for(platform, env)
    assert text.count("custom_call @xla_") == text.count(f"custom_call @{target}") == 2  # the reset, and the step


@pytest.mark.parametrize("kind", [CounterSimulator, OnCuda])
def test_a_rollout_on_a_tpu_takes_the_host_transport(kind, absent_back_end):
    with bridged_counter(kind=kind) as (env, _):
        text = lowered_for("tpu", env)
    assert "custom_call @xla_" not in text
    assert absent_back_end.make_python_callback_from_host_send_and_recv.call_count == 2
    assert text.count("stablehlo.send") + text.count("stablehlo.recv") == text.count("is_host_transfer = true") > 0


@pytest.fixture
def absent_back_end(monkeypatch):
    """JAX asks for the platform's client to lower a host callback, though only to register the function."""
    client = unittest.mock.Mock()
    monkeypatch.setattr(jax.interpreters.mlir.ModuleContext, "get_backend", lambda *_, **__: client)
    return client


def test_dlpack_is_refused_across_devices():
    with bridged_counter(transport="dlpack") as (env, _), pytest.raises(ValueError, match="needs a shared device"):
        lowered_for("cuda", env)


def test_rewind_repeats_and_branches_across_episode_ends(transport):
    with bridged_counter(kind=RewindableCounter, rewind=True, max_episode_steps=3, transport=transport) as (env, _):
        fenv.check_env(env, num_steps=12)
        play = jax.jit(lambda state: jax.lax.scan(jax.vmap(env.step), state, np.zeros((8, 4), np.int32)))
        start, _ = step(env, reset(env))
        first = play(start)
        chex.assert_trees_all_equal(first, play(start))
        _, branched = play(jax.tree.map(lambda leaf: leaf[np.array([2, 2, 2, 2])], start))
        chex.assert_trees_all_equal(branched, jax.tree.map(lambda leaf: leaf[:, np.array([2, 2, 2, 2])], first[1]))


def test_rewind_is_refused_without_whole_snapshots():
    class Forgetful(RewindableCounter):
        def restore(self, snapshot):
            self.obs[:, 0] = snapshot["obs"][:, 0]

    for kind, reason in [(CounterSimulator, "cannot save and restore"), (Forgetful, "outside its snapshots")]:
        simulator = kind(2)
        with pytest.raises(ValueError, match=f"rewind=True is not available.*{reason}"):
            from_simulator(lambda _: simulator, 2, rewind=True)  # noqa: B023
        assert simulator.closed


@pytest.mark.parametrize("dtype", [object, float])
def test_numbers_in_an_object_array_are_cast_and_a_choice_out_of_range_is_refused(dtype):
    class Overflowing(CounterSimulator):
        observation_space = fenv.spaces.Dict(level=fenv.spaces.Discrete(2), row=fenv.spaces.Box(0, 9, (2,)))

        def reset_rows(self, mask, seeds):
            self.obs[mask] = 0
            return self.observe()

        def observe(self):
            return {"level": self.obs[:, 0].astype(int), "row": (self.obs + 0.5).astype(dtype)}

        def step(self, action):
            _, *rest = super().step(action)
            return self.observe(), *rest

    with bridged_counter(1, kind=Overflowing) as (env, _), pytest.raises(FAILURES, match=r"obs\['level'\] holds 2"):
        jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=3))
    with bridged_counter(1, kind=Overflowing, ends_at=2) as (env, _):  # no policy acts on a final observation
        steps = jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=3))
    assert steps.final_obs["row"][:, 0, 0].tolist() == [1.5, 2.5, 1.5]


def test_debug_nans_finds_the_users_nan_and_not_a_stale_state():
    with bridged_counter(2) as (env, _), jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        state, _ = jax.vmap(env.reset)(keys(2))
        jax.jit(lambda state: jnp.log(-jax.vmap(env.step)(state, jnp.zeros(2, int))[1].reward))(state)
