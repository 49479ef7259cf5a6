"""What test_scaling.py runs in other processes, since JAX's devices are fixed when it starts."""

import json
import sys
from pathlib import Path

import jax

if sys.argv[1] == "devices":
    jax.config.update("jax_num_cpu_devices", 2)
else:
    jax.distributed.initialize(sys.argv[3], 2, int(sys.argv[4]), coordinator_bind_address=sys.argv[3])

import chex
import numpy as np
from jax.sharding import PartitionSpec
from toys import KEY, bridged_counter, count_compilations

import fenv
from fenv_agents import PPO, fit, sweep
from fenv_agents.storage import checkpoints
from fenv_agents.training import programs, trainer

FOLDER = Path(sys.argv[2])
QUIET = {"eval_episodes": 2, "progress": False}
SMALL = PPO(num_envs=8, num_steps=4, num_epochs=2, num_minibatches=2, total_steps=256, hidden_sizes=(4,))
ENV = fenv.make("Pendulum-v1", max_episode_steps=3)


def update():
    """With one minibatch, the order of the samples does not matter. One device's share has steps that are invalid."""
    ppo = SMALL.replace(num_minibatches=1, learning_rate=1e-2, adaptive_kl=0.01, memory_size=2)
    state = jax.jit(PPO.init)(ppo, ENV, KEY)
    steps = jax.jit(lambda: ppo.collect(ENV, state, state.model, keep=state.model.transition)[1])()
    steps = steps._replace(valid=steps.valid.at[2:, :3].set(False))

    def learn(ppo, state, steps):
        return ppo._learn(state, steps, state.episodes.discounted_reward, KEY)

    layout = jax.tree.map(lambda _: programs.SHARED, state).replace(rollout=programs.SPLIT, episodes=programs.SPLIT)
    on_two = jax.shard_map(
        lambda state, steps: learn(ppo.replace(axis_name=programs.AXIS), state, steps),
        mesh=trainer.training_mesh(True),
        in_specs=(layout, PartitionSpec(None, programs.AXIS)),
        out_specs=(layout, programs.SHARED),
        check_vma=False,
    )
    on_one = jax.jit(learn)(ppo, state, steps)
    one, two = (checkpoints.to_arrays(result) for result in (on_one, jax.jit(on_two)(state, steps)))
    chex.assert_trees_all_close(one, two, rtol=1e-5, atol=1e-5)
    assert np.abs(on_one[0].actor.params["log_std"]) > 1e-2


def run():
    whole = fit(SMALL, ENV, FOLDER / "whole", data_parallel=True, eval_every=128, checkpoint_seconds=0, **QUIET)
    assert len(np.unique(whole.state.rollout.obs, axis=0)) == 8
    assert whole.state.actor.normalizers["obs"].count == 256
    (FOLDER / "whole" / "checkpoints" / "256").rename(FOLDER / "last")
    resumed = fit(SMALL, ENV, FOLDER / "whole", data_parallel=True, resume=True, **QUIET)
    np.testing.assert_equal(checkpoints.to_arrays(resumed.state), checkpoints.to_arrays(whole.state))


def sweep_():
    rates, placements, init = {"learning_rate": [0, 1e-3, 1e-2]}, [], programs.init

    def watched(*inputs):
        population = init(*inputs)
        placements.append(len(population.diverged.sharding.device_set))
        return population

    programs.init, watched.eval_shape = watched, init.eval_shape
    together = sweep(SMALL, ENV, rates, 1, confirm_seeds=0, **QUIET)
    with count_compilations() as compiled:
        sweep(SMALL, ENV, {"learning_rate": [1e-4, 2e-4, 3e-4]}, 1, confirm_seeds=0, **QUIET)
    assert not compiled
    singly = sweep(SMALL, ENV, rates, 1, confirm_seeds=0, max_members=1, **QUIET)
    np.testing.assert_allclose(together.scores, singly.scores, rtol=1e-4)
    evolved = sweep(SMALL, ENV, rates, 2, pbt_every=64, **QUIET)
    assert evolved.lineage and placements == [2, 2, 1, 1, 1, 2]


def processes():
    def weights(result):
        return {name: array.tolist() for name, array in checkpoints.to_arrays(result.policy).items()}

    report, rows = {"native": {"weights": weights(fit(SMALL, ENV, FOLDER / "native", data_parallel=True, **QUIET))}}, []
    with bridged_counter(4, ends_at=2 + 2 * jax.process_index()) as (env, simulator):
        result = fit(
            SMALL.replace(num_envs=None), env, FOLDER / "bridged", data_parallel=True, callback=rows.append, **QUIET
        )
        seeds = result.state.rollout.obs.reshape(2, 4, 2)[jax.process_index(), :, 1].tolist()
        report["bridged"] = {"weights": weights(result), "episodes": [row["episodes"] for row in rows], "seeds": seeds}
        assert len(simulator.actions) > 32
    print(json.dumps(report))


if sys.argv[1] == "devices":
    for case in (update, run, sweep_):
        with count_compilations() as compiled:
            case()
        # The sweeps are of three kinds: on two devices, on one, and evolving.
        assert sum("advance" in name for name in compiled) == {update: 0, run: 1, sweep_: 3}[case], compiled
        print(case.__name__.rstrip("_"))
else:
    processes()
