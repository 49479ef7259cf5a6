"""`check_env`: does an env keep the contract that rollouts and agents rely on?"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..bridge.arrays import as_rgb
from ..bridge.callback import handle
from ..bridge.callback.main_thread import run
from ..bridge.env import BridgedEnv
from ..checks import check_count
from ..env import Env, TimeStep
from ..spaces import Box, Space
from ..wrappers import AutoReset

# How many episode ends must agree before a pattern counts as a fault rather than chance.
_ENOUGH_ENDS = 8
_REPLAY_STEPS = 16

_FAULTS_OF_A_STEP = {
    "not_finite": "the reward or an observation is NaN or infinite",
    "obs_outside": "obs lies outside observation_space",
    "final_obs_outside": "final_obs lies outside observation_space",
    "final_obs_differs": "final_obs differs from obs, though no new episode began",
}


class EnvCheckError(AssertionError):
    """An env breaks the contract."""


def check_env(env: Env, key: jax.Array | None = None, *, num_steps: int | None = None) -> None:
    """Raise `EnvCheckError`, saying what is wrong, if `env` breaks the contract under random actions.

    This checks structure and dtypes, spaces, jit and vmap, both key styles, repeatability, episode
    boundaries and frames. It resets and steps a simulator. `num_steps` is 1,024 for a native env and 256 for a
    simulator; a warning says if no episode ended within it.

    An env that restarts itself is also checked for a misplaced `final_obs`, a replayed start and a counter that
    survives the restart. That takes 8 episode ends.
    """
    _require(isinstance(env, Env), f"{env!r} is not a fenv.Env. Subclass fenv.Env, or use fenv.from_gymnasium")
    key = jax.random.key(0) if key is None else key
    is_simulator = env.unwrapped.auto_resets and env.num_envs is not None
    num_steps = check_count("num_steps", (256 if is_simulator else 1024) if num_steps is None else num_steps)
    batch = env.num_envs if is_simulator and env.num_envs else 16

    _check_declarations(env)
    _check_types(env)
    _check_description(env)
    _check_runs(env, key, batch)
    run(_check_repeatable, env, key, batch)
    if env.is_pure:
        run(_check_pure, env, key, batch)
    with _reporting("Playing episodes"):
        _check_episodes(env, key, batch, num_steps)


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise EnvCheckError(f"{problem}.")


@contextlib.contextmanager
def _reporting(activity: str) -> Iterator[None]:
    """An error inside the env is a finding of the check."""
    try:
        yield
    except EnvCheckError:
        raise
    except Exception as error:
        raise EnvCheckError(f"{activity} raised {type(error).__name__}: {error}") from error


def _check_declarations(env: Env) -> None:
    for name in ("observation_space", "action_space"):
        with _reporting(name):
            space = getattr(env, name)
        _require(isinstance(space, Space), f"{name} is {space!r}, but must come from fenv.spaces")
    for path, part in jax.tree.leaves_with_path(env.action_space.tree()):
        if isinstance(part, Box) and part.dtype.kind == "f":
            _check_room(f"action_space{jax.tree_util.keystr(path)}", part)
    for path, leaf in jax.tree.leaves_with_path(env):
        is_number = isinstance(leaf, jax.Array | np.ndarray | np.generic | bool | int | float)
        _require(is_number, f"env{jax.tree_util.keystr(path)} is {leaf!r}. Mark it with fenv.static()")


def _check_room(name: str, actions: Box) -> None:
    """One entry may be pinned on purpose, but bounds of (0, 0) are how MuJoCo says that there are none."""
    is_pinned = np.ravel(actions.low == actions.high)
    stuck = np.flatnonzero(is_pinned if is_pinned.all() else is_pinned & np.ravel(actions.high == 0)).tolist()
    _require(
        not stuck,
        f"{name} has low equal to high in entries {stuck}, so no policy can move them. MuJoCo gives (0, 0) for an "
        "actuator without a ctrlrange: set one, or give the Box bounds of your own",
    )


def _check_description(env: Env) -> None:
    sizes, shape = {}, env.observation_space.shape
    with contextlib.suppress(TypeError, AttributeError):  # an env may have a `describe` that means something else
        layouts = run(env.describe).get("observation", {})
        sizes = {part: sum(size for _, size in layout) for part, layout in layouts.items()}
    for part, size in sizes.items():
        actual = (shape if isinstance(shape, dict) else {"obs": shape}).get(part)
        _require(
            actual and actual[-1] == size, f"describe() lays out {size} numbers in {part}, whose shape is {actual}"
        )


def _types(tree: Any) -> dict[str, str]:
    return {
        jax.tree_util.keystr(
            path
        ): f"{'weakly typed ' * getattr(leaf, 'weak_type', False)}{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _require_same_types(name: str, one: Any, other: Any, where: tuple[str, str], advice: str) -> None:
    first, second = _types(one), _types(other)
    for path in sorted(first | second):
        found = first.get(path, "missing"), second.get(path, "missing")
        _require(found[0] == found[1], f"{name}{path} is {found[0]} {where[0]}, but {found[1]} {where[1]}. {advice}")
    structures = {jax.tree.structure(one), jax.tree.structure(other)}
    _require(len(structures) == 1, f"{name} changes structure. {advice}")


def _trace(method: str, env: Env, *arguments: Any) -> tuple[Any, TimeStep]:
    try:
        result = jax.eval_shape(lambda env, *arguments: getattr(env, method)(*arguments), env, *arguments)
    except Exception as error:
        is_tracing_error = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        advice = "Fields that set a shape or a Python branch need fenv.static(). " * is_tracing_error
        raise EnvCheckError(
            f"{method} fails under jit, given {list(_types(arguments).values())}. {advice}"
            f"{type(error).__name__}: {error}"
        ) from error
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)
    _require(is_pair, f"{method} must return (state, fenv.TimeStep)")
    return result


def _check_types(env: Env) -> None:
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        state, first = _trace("reset", env, key)
        next_state, second = _trace("step", env, state, jax.eval_shape(env.action_space.sample, key))
        where, advice = ("after reset", "after step"), "Both must give the same keys, shapes and dtypes"
        _require_same_types("state", state, next_state, where, advice)
        _require_same_types("timestep", first, second, where, advice)

    declared = jax.eval_shape(env.observation_space.sample, key)
    for name in ("obs", "final_obs"):
        where = "in the timestep", "in observation_space"
        _require_same_types(name, getattr(second, name), declared, where, "Change one of them")
    for name, kind in (("reward", "f"), ("terminated", "b"), ("truncated", "b")):
        value = getattr(second, name)
        wanted = "one float" if kind == "f" else "one bool"
        is_right = getattr(value, "shape", None) == () and value.dtype.kind == kind
        _require(is_right, f"{name} is {list(_types(value).values())}, but must be {wanted}")
    _require(isinstance(second.info, dict), "info must be a dict")


def _equal(one: Any, other: Any) -> jax.Array:
    return jnp.all(jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, one, other)), bool))


def _equal_but_for_rounding(one: Any, other: Any) -> jax.Array:
    """XLA may compute one value in two kernels, which need not round alike."""

    def same(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.allclose(a, b, rtol=1e-6, atol=1e-6) if a.dtype.kind == "f" else jnp.array_equal(a, b)

    return jnp.all(jnp.array(jax.tree.leaves(jax.tree.map(same, one, other)), bool))


def _close(one: Any, other: Any) -> bool:
    def close(a: jax.Array, b: jax.Array) -> bool:
        return np.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True)

    return jax.tree.all(jax.tree.map(close, one, other))


def _random_step(env: Env, state: Any, key: jax.Array) -> tuple[Any, TimeStep]:
    return env.step(state, env.action_space.sample(key))


def _check_runs(env: Env, key: jax.Array, batch: int) -> None:
    """Tracing does not reach a simulator's own code, so each method is also run."""

    def finished(method: Any, *arguments: Any) -> Any:
        return run(lambda: jax.block_until_ready(jax.jit(jax.vmap(method))(*arguments)))

    keys = jax.random.split(key, batch)
    with _reporting("reset"):
        state, _ = finished(env.reset, keys)
    with _reporting("step"):
        state, _ = finished(functools.partial(_random_step, env), state, keys)
    _check_frames(env, state)


def _check_frames(env: Env, state: Any) -> None:
    try:
        frames = run(jax.eval_shape, jax.vmap(env.render), state)
        as_rgb(np.zeros((1, *frames.shape[1:]), np.uint8))
    except NotImplementedError:
        return
    except (TypeError, ValueError) as error:
        raise EnvCheckError(f"render raised {type(error).__name__}: {error}") from error
    except Exception as error:  # the machine may lack what drawing needs, which is no fault of the env
        warnings.warn(f"Frames were not checked: render raised {type(error).__name__}: {error}", stacklevel=4)
        return
    dtypes = [frames.dtype]
    if isinstance(base := env.unwrapped, BridgedEnv):  # the bridge casts whatever a simulator drew
        dtypes.append(getattr(handle.find(base.handle_number), "frame_dtype", frames.dtype))
    for dtype in dtypes:
        _require(dtype == np.uint8, f"render gives {dtype} frames, but must give uint8, from 0 to 255")


def _check_repeatable(env: Env, key: jax.Array, batch: int) -> None:
    def play() -> Any:
        # A new function each time, so that it is traced anew and Python-side randomness shows.
        def one_env(env: Env, key: jax.Array) -> Any:
            state, first = env.reset(key)
            keys = jax.random.split(jax.random.fold_in(key, 1), _REPLAY_STEPS)
            rest = jax.lax.scan(functools.partial(_random_step, env), state, keys)[1]
            return jax.tree.map(jnp.mean, (first.obs, rest.obs, rest.reward, rest.done))

        return jax.jit(jax.vmap(one_env, in_axes=(None, 0)))(env, jax.random.split(key, batch))

    _require(_close(play(), play()), "The same key gave different results. Draw all randomness from the key")


def _check_pure(env: Env, key: jax.Array, batch: int) -> None:
    keys = jax.random.split(key, batch)
    step = jax.jit(jax.vmap(functools.partial(_random_step, env)))
    state, _ = jax.jit(jax.vmap(env.reset))(keys)
    later, first = step(state, keys)
    step(later, keys)
    _require(_close(first, step(state, keys)[1]), "Stepping one state twice gave different results")


def _observe_steps(env: Env, key: jax.Array, num_steps: int) -> dict[str, jax.Array]:
    """Facts about each step of one env. Only flags are kept, so that images do not fill the memory."""
    space = env.observation_space
    state, start = env.reset(key)

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, dict[str, jax.Array]]:
        state, before, last_start = carry
        state, ts = _random_step(env, state, key)
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((ts.reward, ts.obs, ts.final_obs))]
        facts = {
            "not_finite": ~jnp.array(finite).all(),
            "obs_outside": ~space.contains(ts.obs),
            "final_obs_outside": ~space.contains(ts.final_obs),
            "final_obs_differs": ~ts.done & ~_equal_but_for_rounding(ts.obs, ts.final_obs),
            "done": ts.done,
            "final_is_next": _equal(ts.final_obs, ts.obs),
            "final_is_previous": _equal(ts.final_obs, before),
            "start_repeats": _equal(ts.obs, last_start),
        }
        last_start = jax.tree.map(lambda new, old: jnp.where(ts.done, new, old), ts.obs, last_start)
        return (state, ts.obs, last_start), facts

    keys = jax.random.split(jax.random.fold_in(key, 1), num_steps)
    facts = jax.lax.scan(step, (state, start.obs, start.obs), keys)[1]
    is_valid = space.contains(start.obs) & _equal(start.obs, start.final_obs) & ~start.done
    return facts | {"start": start.obs, "start_is_valid": is_valid}


def _check_episodes(env: Env, key: jax.Array, batch: int, num_steps: int) -> None:
    looping = env if env.auto_resets else AutoReset(env)
    observe = jax.vmap(lambda key: _observe_steps(looping, key, num_steps))
    facts = jax.device_get(run(jax.jit(observe), jax.random.split(key, batch)))
    _require(
        facts["start_is_valid"].all(),
        "After reset, obs must lie in observation_space, final_obs must equal it, and neither flag may be set",
    )
    for name, fault in _FAULTS_OF_A_STEP.items():
        faulty_steps = facts[name].any(axis=0)
        _require(not faulty_steps.any(), f"On step {faulty_steps.argmax() + 1}, {fault}")

    done = facts["done"]
    if not done.any() and env.auto_resets:
        warnings.warn(f"No episode ended in {num_steps} steps, so no boundary was checked.", stacklevel=3)
    # What follows judges restarts by their pattern, which is needless where they are our own.
    if done.sum() < _ENOUGH_ENDS or isinstance(looping, AutoReset):
        return
    later = np.cumsum(done, axis=1) - done > 0
    _require(
        done[:, 0].any() or later.sum() < _ENOUGH_ENDS or not done[later].all(),
        "Every episode after the first lasts one step. Restart the whole state, counters included",
    )
    moves = ~facts["final_is_previous"]
    _require(
        not (facts["final_is_next"][done].all() and moves.any()),
        "At every episode's end, final_obs equals obs. final_obs must be the observation that the episode "
        "ended on, and obs the first of a new episode",
    )
    _require(
        moves[done].any() or done.all() or moves[~done].mean() < 0.99,
        "At every episode's end, final_obs is the observation from before the action, not after it",
    )
    starts = np.concatenate([leaf.reshape(batch, -1) for leaf in jax.tree.leaves(facts["start"])], axis=1)
    starts_vary = len(np.unique(starts, axis=0)) > batch / 2 + 0.5
    _require(
        not (starts_vary and facts["start_repeats"][done].all()),
        "Every episode replays its env's first start. Draw a new start for each episode",
    )
