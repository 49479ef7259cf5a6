"""`check_mirror`: does a task really behave as the mirror that it declares says?"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fenv

from .checks import check_count
from .networks.networks import Network
from .networks.observations import parts_of

_MAX_VALUES = 2**27
_GRADIENT_STEPS, _BATCH = 2000, 256
# A mirror is false where its images are predicted this many times worse, and by this share of the variance more.
_FACTOR, _MARGIN = 1.5, 0.03
_MARGIN_OF_TERMINATION = 0.5  # which may be too rare to learn evenly


class _Table(NamedTuple):
    """A row for each step: the observation and action, and then its change, the termination and the reward."""

    causes: Any
    effects: Any


def check_mirror(env: fenv.Env, *, total_steps: int = 32_768, seed: int = 0) -> None:
    """Raise `AssertionError`, naming the entries, if `env.mirror` is not true of the task. It takes some seconds.

    Mirroring twice must change nothing. Then a small network learns what random actions do in `total_steps` steps,
    and must predict the mirror images of other steps as well as those steps themselves. So the task's starts must be
    symmetric too, and a wrong entry that has no effect under random actions goes unnoticed.
    """
    names = [f"{part.name}[{i}]" for part in parts_of(env.observation_space) for i in range(part.encoded_shape[0])]
    check_count("total_steps", total_steps, least=1024, most=_MAX_VALUES // len(names))
    num_envs, keys = env.num_envs or 64, jax.random.split(jax.random.key(seed), 3)
    play = jax.jit(_play, static_argnums=(2, 3))
    known, *_ = fenv.run(play, env, keys[0], num_envs, -(-total_steps // num_envs))
    real, mirrored, twice = fenv.run(play, env, keys[1], num_envs, -(-total_steps // num_envs))

    changed = np.flatnonzero((np.abs(twice.causes - real.causes) > 1e-3 * np.abs(real.causes).max(0)[None]).any(0))
    if changed.size:
        listed = [names[i] if i < len(names) else f"action[{i - len(names)}]" for i in changed]
        raise AssertionError(f"Mirroring twice must give the original, but it changes {_some(listed)}.")

    usual, errors = np.asarray(_prediction_errors(keys[2], known, real, mirrored))
    excess = errors / (_FACTOR * usual + np.array([*[_MARGIN] * len(names), _MARGIN_OF_TERMINATION, _MARGIN]))
    if wrong := [[*names, "terminated", "the reward"][i] for i in np.argsort(-excess) if excess[i] > 1]:
        raise AssertionError(
            f"The task does not behave as its mirror says. In mirrored steps, the next values of {_some(wrong)} do not "
            "follow from the observation and action. Check their signs and order, and those of what they depend on."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _play(env: fenv.Env, key: jax.Array, num_envs: int, num_steps: int) -> tuple[_Table, ...]:
    """Steps of random actions: as they were, mirrored, and mirrored twice."""

    def row(step: fenv.Steps) -> _Table:
        obs, final_obs = map(env.observation_space.flatten, (step.obs, step.final_obs))
        effects = jnp.hstack([final_obs - obs, step.terminated, step.reward])
        return _Table(jnp.append(obs, env.action_space.flatten(step.action)), effects)

    def mirrored(step: fenv.Steps) -> fenv.Steps:
        obs, action = env.mirror(step.obs, step.action)
        return step.replace(obs=obs, action=action, final_obs=env.mirror(step.final_obs, step.action)[0])

    def keep(step: fenv.Steps) -> tuple[_Table, ...]:
        return row(step), row(mirrored(step)), row(mirrored(mirrored(step)))

    def act(key: jax.Array, _obs: Any) -> Any:
        """A mean of draws is gentle. Wild actions would drown what a goal or a command does to the reward."""
        draws = jax.vmap(env.action_space.sample)(jax.random.split(key, 16))
        return jax.tree.map(lambda x: x.mean(axis=0) if jnp.issubdtype(x.dtype, jnp.floating) else x[0], draws)

    tables = fenv.rollout(env, fenv.as_policy(act), key, num_envs, num_steps, keep=keep)
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0).reshape(num_envs * num_steps, -1), tables)


@jax.jit
def _prediction_errors(key: jax.Array, known: _Table, real: _Table, mirrored: _Table) -> jax.Array:
    """Of a network that learns from `known`: on `real` and on `mirrored`, as shares of each effect's variance."""

    def standardized(*tables: jax.Array) -> jax.Array:
        stack = jnp.stack(tables)
        return (stack - stack.mean((0, 1), keepdims=True)) / jnp.maximum(stack.std((0, 1), keepdims=True), 1e-6)

    causes, effects = jax.tree.map(standardized, known, real, mirrored)
    network = Network(("causes",), effects.shape[-1], 0.1, (128, 128), "swish")
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, _GRADIENT_STEPS))

    def errors(params: Any, causes: jax.Array, effects: jax.Array) -> jax.Array:
        return jnp.square(network.step(params, (), causes)[1] - effects).mean(axis=-2)

    def loss(params: Any, rows: jax.Array) -> jax.Array:
        """The reward counts as much as the whole observation."""
        each = errors(params, causes[0, rows], effects[0, rows])
        return each[:-1].mean() + each[-1]

    def learn(carry: tuple[Any, Any], rows: jax.Array) -> tuple[tuple[Any, Any], None]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, rows), state)
        return (optax.apply_updates(params, updates), state), None

    init_key, rows_key = jax.random.split(key)
    params = network.init(init_key, {"causes": causes[0, 0]})
    rows = jax.random.randint(rows_key, (_GRADIENT_STEPS, _BATCH), 0, causes.shape[1])
    (params, _), _ = jax.lax.scan(learn, (params, optimizer.init(params)), rows)
    return errors(params, causes[1:], effects[1:])
