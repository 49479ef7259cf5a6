"""`check_env`: does an env keep the contract that rollouts and agents rely on?"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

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
from ..struct import select
from ..wrappers import AutoReset

# How many episode ends must agree before a pattern counts as a fault rather than chance.
_ENOUGH_ENDS = 8
_REPLAY_STEPS = 16
Facts = dict[str, Any]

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
    looping = env if env.auto_resets else AutoReset(env)
    keys = jax.random.split(key, batch)
    start, steps = run(_play, looping, keys, num_steps)
    _check_frames(env, keys)
    _, again = run(_play, looping, keys, min(num_steps, _REPLAY_STEPS))
    _require(
        _close(steps["means"][:_REPLAY_STEPS], again["means"]),
        "The same key gave different results. Draw all randomness from the key",
    )
    for name, fault in _FAULTS_OF_A_STEP.items():
        is_faulty = steps[name].any(axis=1)
        _require(not is_faulty.any(), f"On step {is_faulty.argmax() + 1}, {fault}")
    if env.auto_resets and not steps["done"].any():
        warnings.warn(f"No episode ended in {num_steps} steps, so no boundary was checked.", stacklevel=2)
    if not isinstance(looping, AutoReset):  # whose restarts are our own
        _check_restarts(start, steps)


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise EnvCheckError(f"{problem}.")


@contextlib.contextmanager
def _reporting(failure: str) -> Iterator[None]:
    """An error inside the env is a finding of the check."""
    try:
        yield
    except Exception as error:
        is_tracing_error = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        advice = "Fields that set a shape or a Python branch need fenv.static(). " * is_tracing_error
        raise EnvCheckError(f"{failure} {advice}{type(error).__name__}: {error}") from error


def _check_declarations(env: Env) -> None:
    for name in ("observation_space", "action_space"):
        with _reporting(f"{name} raised"):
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
    sizes = {}
    shape = env.observation_space.shape
    with contextlib.suppress(TypeError, AttributeError):  # an env may have a `describe` that means something else
        layouts = run(env.describe).get("observation", {})
        sizes = {part: sum(size for _, size in layout) for part, layout in layouts.items()}
    for part, size in sizes.items():
        actual = (shape if isinstance(shape, dict) else {"obs": shape}).get(part)
        _require(
            actual and actual[-1] == size, f"describe() lays out {size} numbers in {part}, whose shape is {actual}"
        )


def _types(tree: Any) -> dict[str, str]:
    def name(leaf: Any) -> str:
        return f"{'weakly typed ' * getattr(leaf, 'weak_type', False)}{leaf.dtype}{list(leaf.shape)}"

    return {jax.tree_util.keystr(path): name(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _require_same_types(name: str, one: Any, other: Any, problem: str) -> None:
    """`problem` has a place for each of the two types."""
    first = _types(one)
    second = _types(other)
    for path in sorted(first | second):
        found = first.get(path, "missing"), second.get(path, "missing")
        _require(found[0] == found[1], f"{name}{path} {problem.format(*found)}")
    structures: Any = jax.tree.structure(one), jax.tree.structure(other)
    _require(structures[0] == structures[1], f"{name} {problem.format(*structures)}")


def _trace(method: str, env: Env, *arguments: Any) -> tuple[Any, TimeStep]:
    with _reporting(f"{method} fails under jit, given {list(_types(arguments).values())}."):
        result = jax.eval_shape(lambda env, *arguments: getattr(env, method)(*arguments), env, *arguments)
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)
    _require(is_pair, f"{method} must return (state, fenv.TimeStep)")
    return result


def _check_types(env: Env) -> None:
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        state, first = _trace("reset", env, key)
        next_state, second = _trace("step", env, state, jax.eval_shape(env.action_space.sample, key))
        problem = "is {} after reset, but {} after step. Both must give the same keys, shapes and dtypes"
        _require_same_types("state", state, next_state, problem)
        _require_same_types("timestep", first, second, problem)

    declared = jax.eval_shape(env.observation_space.sample, key)
    problem = "is {} in the timestep, but {} in observation_space. Change one of them"
    _require_same_types("obs", second.obs, declared, problem)
    _require_same_types("final_obs", second.final_obs, declared, problem)
    for name, kind in {"reward": "float", "terminated": "bool", "truncated": "bool"}.items():
        value = getattr(second, name)
        is_right = getattr(value, "shape", None) == () and value.dtype.name.startswith(kind)
        _require(is_right, f"{name} is {list(_types(value).values())}, but must be one {kind}")
    _require(isinstance(second.info, dict), "info must be a dict")


def _equal(one: Any, other: Any, tolerance: float = 0) -> jax.Array:
    def same(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.allclose(a, b, tolerance, tolerance) if a.dtype.kind == "f" else jnp.array_equal(a, b)

    return jnp.array(jax.tree.leaves(jax.tree.map(same, one, other)), bool).all()


def _close(one: Any, other: Any) -> bool:
    return jax.tree.all(jax.tree.map(lambda a, b: np.allclose(a, b, 1e-4, 1e-4, equal_nan=True), one, other))


class _Carry(NamedTuple):
    state: Any
    timestep: TimeStep
    episode_start: Any
    key: jax.Array


def _reset(env: Env, key: jax.Array) -> tuple[_Carry, jax.Array]:
    state, ts = env.reset(key)
    is_valid = env.observation_space.contains(ts.obs) & _equal(ts.obs, ts.final_obs) & ~ts.done
    return _Carry(state, ts, ts.obs, jax.random.fold_in(key, 1)), is_valid


def _step(env: Env, carry: _Carry) -> tuple[_Carry, Facts]:
    """A random action. The facts hold no whole observation, so that images do not fill the memory."""
    key, action_key = jax.random.split(carry.key)
    state, ts = env.step(carry.state, env.action_space.sample(action_key))
    numbers = jax.tree.leaves((ts.reward, ts.done, ts.obs, ts.final_obs, carry.episode_start))
    facts = {
        "not_finite": ~jnp.array([jnp.isfinite(leaf).all() for leaf in numbers]).all(),
        "obs_outside": ~env.observation_space.contains(ts.obs),
        "final_obs_outside": ~env.observation_space.contains(ts.final_obs),
        # XLA may compute one value in two kernels, which need not round alike.
        "final_obs_differs": ~ts.done & ~_equal(ts.obs, ts.final_obs, 1e-6),
        "done": ts.done,
        "final_is_next": _equal(ts.final_obs, ts.obs),
        "final_is_previous": _equal(ts.final_obs, carry.timestep.obs),
        "start_repeats": _equal(ts.obs, carry.episode_start),
        "means": jnp.array([leaf.mean() for leaf in numbers]),
    }
    return _Carry(state, ts, select(ts.done, ts.obs, carry.episode_start), key), facts


def _play(env: Env, keys: jax.Array, num_steps: int) -> tuple[TimeStep, Facts]:
    """The first timesteps, and facts as `[step, env]`. Each call traces anew, so that Python-side randomness shows."""
    reset, step = (jax.jit(jax.vmap(functools.partial(function, env))) for function in (_reset, _step))
    with _reporting("reset raised"):
        first, is_valid = jax.block_until_ready(reset(keys))
    _require(
        is_valid.all(),
        "After reset, obs must lie in observation_space, final_obs must equal it, and neither flag may be set",
    )
    carry = first
    history = []
    with _reporting("step raised"):
        once = step(first)[0].timestep if env.is_pure else None
        for _ in range(num_steps):
            carry, facts = step(carry)
            history.append(jax.device_get(facts))
        again = once and step(first)[0].timestep
    _require(_close(once, again), "Stepping one state twice gave different results")
    return first.timestep, jax.tree.map(lambda *facts: np.stack(facts), *history)


def _check_frames(env: Env, keys: jax.Array) -> None:
    try:
        frames = run(jax.eval_shape, jax.vmap(lambda key: env.render(env.reset(key)[0])), keys)
        as_rgb(np.zeros((1, *frames.shape[1:]), np.uint8))
    except NotImplementedError:
        return
    except (TypeError, ValueError) as error:
        raise EnvCheckError(f"render raised {type(error).__name__}: {error}") from error
    except Exception as error:  # the machine may lack what drawing needs, which is no fault of the env
        warnings.warn(f"Frames were not checked: render raised {type(error).__name__}: {error}", stacklevel=3)
        return
    dtypes = [frames.dtype]
    if isinstance(base := env.unwrapped, BridgedEnv):  # the bridge casts whatever a simulator drew
        dtypes.append(getattr(handle.find(base.handle_number), "frame_dtype", frames.dtype))
    for dtype in dtypes:
        _require(dtype == np.uint8, f"render gives {dtype} frames, but must give uint8, from 0 to 255")


def _check_restarts(start: TimeStep, steps: Facts) -> None:
    """A restart can be judged only by the pattern of many."""
    done = steps["done"]
    if done.sum() < _ENOUGH_ENDS:
        return
    later = np.cumsum(done, axis=0) - done > 0
    _require(
        done[0].any() or later.sum() < _ENOUGH_ENDS or not done[later].all(),
        "Every episode after the first lasts one step. Restart the whole state, counters included",
    )
    moves = ~steps["final_is_previous"]
    _require(
        not (steps["final_is_next"][done].all() and moves.any()),
        "At every episode's end, final_obs equals obs. final_obs must be the observation that the episode "
        "ended on, and obs the first of a new episode",
    )
    _require(
        moves[done].any() or done.all() or moves[~done].mean() < 0.99,
        "At every episode's end, final_obs is the observation from before the action, not after it",
    )
    batch = len(start.reward)
    starts = np.hstack([np.reshape(leaf, (batch, -1)) for leaf in jax.tree.leaves(start.obs)])
    starts_vary = len(np.unique(starts, axis=0)) > batch / 2 + 0.5
    _require(
        not (starts_vary and steps["start_repeats"][done].all()),
        "Every episode replays its env's first start. Draw a new start for each episode",
    )
