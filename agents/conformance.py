"""`check_agent`: does an agent keep the contract that runs, sweeps and export rely on?"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import fenv

from .agent import Agent, TrainState
from .settings import settings_of
from .storage.checkpoints import to_arrays

_MAX_UPDATES = 1000


def check_agent(agent: Agent, env: fenv.Env | None = None) -> None:
    """Raise `AssertionError`, saying what is wrong, if `agent` breaks the contract. It trains for a few updates.

    By default it tries CartPole and Pendulum, of which the agent's `init` may refuse one with a `ValueError`.
    """
    _require(isinstance(agent, Agent), f"{agent!r} is no instance of a subclass of fenv_agents.Agent")
    with _reporting("Hashing the static settings", "Use tuples for lists. "):
        hash(tuple(getattr(agent, name) for name, one in settings_of(type(agent)).items() if one.static))
    refusals = []
    for task in [env] if env else [fenv.make("CartPole-v1"), fenv.make("Pendulum-v1")]:
        try:
            with _reporting("init"):
                jax.eval_shape(type(agent).init, agent, task, jax.random.key(0))
        except AssertionError as error:
            refusals.append(error)
            if env or len(refusals) == 2 or type(error.__cause__) is not ValueError:
                raise
        else:
            fenv.run(_check, agent, task)


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(f"{problem}.")


@contextlib.contextmanager
def _reporting(activity: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, jax.errors.JAXTypeError):
            advice = "Settings are traced: declare one that sets a shape or a Python branch with static=True. "
        raise AssertionError(f"{activity} fails. {advice}{type(error).__name__}: {error}") from error


def _types(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): jax.typeof(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _same(one: Any, other: Any) -> bool:
    return all(map(np.array_equal, to_arrays([one]).values(), to_arrays([other]).values()))


def _check(agent: Agent, env: fenv.Env) -> None:
    # New functions each time are traced anew, so that Python's own randomness shows.
    start, again = (jax.jit(lambda *inputs: type(agent).init(*inputs))(agent, env, jax.random.key(0)) for _ in range(2))
    _require(isinstance(start, TrainState), "init must return a subclass of fenv_agents.TrainState")
    is_repeatable = _same(agent.policy(start), agent.policy(again))
    _require(is_repeatable, "init gives other weights for the same key. Draw all randomness from the key")
    update = jax.jit(type(agent).update)
    with _reporting("update", "It must return (state, metrics). "):
        state, metrics = update(agent, env, again)
    before, after = _types(start), _types(state)
    changed = {
        name: (before.get(name), after.get(name)) for name in before | after if before.get(name) != after.get(name)
    }
    _require(not changed, f"update must keep the state's shapes and types, weak ones too, but changes {changed}")
    _require(state.update_count == 1, "update must call collect once, and go on from the state that it returns")
    _require(isinstance(metrics, dict) and "episodes" in metrics, "update's metrics must include those of collect")
    wrong = [name for name, value in metrics.items() if np.shape(value) or name in ("env_steps", "seconds")]
    _require(not wrong, f"Metrics must be scalars, and not named env_steps or seconds, but there are {wrong}")

    for deterministic in (False, True):
        with _reporting(f"policy(state, {deterministic=})"):
            policy = agent.policy(state, deterministic)
            act = jax.jit(jax.vmap(lambda policy, key, obs: policy(policy.init(), key, obs)[1], (None, None, 0)))
            actions = [act(policy, jax.random.key(seed), state.rollout.obs) for seed in range(4)]
        _require(jax.vmap(env.action_space.contains)(actions[0]).all(), f"The policy acts outside {env.action_space}")
    _require(_same(actions[1:], actions[:-1]), "The deterministic policy's actions depend on the key")
    _require(to_arrays([policy]), "The policy has no arrays. Keep its weights in fields, not in a closure")

    def weights(state: Any) -> Any:  # normalisers move even if nothing is learnt
        return getattr(policy := agent.policy(state), "params", policy)

    while _same(weights(start), weights(state)) and state.update_count < min(agent.num_updates(env), _MAX_UPDATES):
        state, _ = update(agent, env, state)
    _require(not _same(weights(start), weights(state)), "Updates never change the policy. Return the new weights")
    _require(not any(np.isnan(x).any() for x in to_arrays([agent.policy(state)]).values()), "The weights became NaN")
