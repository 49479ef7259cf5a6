"""How `fenv train` uses a CPU's cores. It follows from a run's sizes alone, so no result depends on a timing."""

import contextlib
import math
import os
from typing import Any

import jax
import jax.extend

import fenv

from ..agent import Agent
from ..registry import built_in
from .devices import num_cores

# A gradient step is small below this many of its rows times the actor's weights. XLA's threads then slow it down.
_SMALL = 6_000_000
# The rows of a minibatch for each device, from which sharing its gradient pays: in a small step, and in a large one.
_ROWS_IF_SMALL, _ROWS_IF_LARGE = 128, 512
_MOST_DEVICES = 8
# A split run takes seconds longer to compile, which it wins back above this many rows of all its steps times weights.
_LONG = 5e10


def suit_cpu_to(agent: Agent, env: fenv.Env, on_accelerator: bool) -> bool:
    """Start JAX's CPU back end anew for this run, and say whether to split the envs over its devices."""
    if jax.default_backend() != "cpu":
        return on_accelerator
    is_small, devices = layout(agent, env, num_cores())
    if is_small or devices > 1:
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", devices)
        if is_small:
            os.environ["PJRT_NPROC"] = str(devices)
        jax.devices()
        os.environ.pop("PJRT_NPROC", None)  # it has been read, and is not meant for the run's workers
    return devices > 1


def layout(agent: Any, env: fenv.Env, cores: int) -> tuple[bool, int]:
    """Whether each device is better off with one thread, and how many devices to take."""
    ppo: Any = built_in("ppo")
    if not isinstance(agent, ppo):
        return False, 1
    actor = jax.eval_shape(lambda: agent.untrained_actor(jax.random.key(0), env.observation_space, env.action_space))
    rows = math.prod(agent.batch_shape(env)) // agent.num_minibatches
    weights = sum(leaf.size for leaf in jax.tree.leaves(actor.params))
    # A convolution uses each weight many times.
    is_small = rows * weights < _SMALL and not any(part.is_image for part in actor.roles.parts)
    most = min(cores, _MOST_DEVICES, rows // (_ROWS_IF_SMALL if is_small else _ROWS_IF_LARGE))
    is_long = agent.total_steps * agent.num_epochs * weights > _LONG
    # A subclass might not share all that it must, and a simulator or MuJoCo has threads of its own.
    may_split = type(agent) is ppo and env.is_pure and not env.unwrapped.num_envs
    if most > 1 and is_long and may_split and not _calls_python(env):
        for devices in range(most, 1, -1):
            with contextlib.suppress(ValueError):  # the envs or the minibatches do not split evenly
                agent.batch_shape(env, devices)
                return is_small, devices
    return is_small, 1


def _calls_python(env: fenv.Env) -> bool:
    def has_callback(jaxpr: Any) -> bool:
        inner = (one for step in jaxpr.eqns for one in jax.tree.leaves(step.params) if hasattr(one, "eqns"))
        return any("callback" in step.primitive.name for step in jaxpr.eqns) or any(map(has_callback, inner))

    traced = jax.make_jaxpr(lambda key: env.step(env.reset(key)[0], env.action_space.sample(key)))(jax.random.key(0))
    return bool(traced.effects) or has_callback(traced)
