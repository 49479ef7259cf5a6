"""One env that runs without end, and that can be pushed and steered between its steps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..env import Env, layers
from ..physics.scenes import Scene, scene_of
from ..policy import Policy
from ..rollouts import RolloutState, start_rollout, step_batch

_SAMPLED_COMMANDS = 200


class Frame(NamedTuple):
    """What there is to show. A task that cannot be pushed has no `qvel` and `time`, and one may have no `command`."""

    scene: Scene
    qvel: Any
    time: Any
    command: Any


class Simulation:
    """`terms` are the last step's reward and `log`. `totals` and `counts` add them up over its episode."""

    def __init__(self, env: Env, policy: Policy, key: jax.Array):
        self.env = env
        self.policy = policy
        self.last_return: float | None = None
        self._key = key
        self.seconds_per_step = 1 / env.render_fps
        self.reset()
        self.step(None, None)  # so that it is compiled before anyone waits for it
        self.reset()

    def reset(self) -> None:
        self._key, self._state, frame = _start(self.env, self.policy, self._key)
        self.frame: Frame = jax.device_get(frame)
        self.terms: dict[str, float] = {}
        self._start_episode()

    def _start_episode(self) -> None:
        self.totals: dict[str, float] = {}
        self.counts: dict[str, int] = {}

    def command_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest that the task's episodes start with, or else 0."""
        commands = [np.zeros_like(self.frame.command)]
        for key in jax.random.split(self._key, _SAMPLED_COMMANDS):
            commands.append(_start(self.env, self.policy, key)[2].command)
        return np.min(commands, axis=0), np.max(commands, axis=0)

    def step(self, push: np.ndarray | None, command: np.ndarray | None) -> None:
        """`push` is added to the velocities, and `command` replaces the task's own."""
        before = self.frame
        push = None if before.qvel is None else np.asarray(0 * before.qvel if push is None else push, before.qvel.dtype)
        command = before.command if command is None else np.asarray(command, before.command.dtype)
        self._key, self._state, shown = _step(self.env, self.policy, self._key, self._state, push, command)
        self.frame, terms, is_over = jax.device_get(shown)
        if before.time is not None and self.frame.time > before.time:  # a task need not declare its rate
            self.seconds_per_step = float(self.frame.time - before.time)
        self.terms = {name: float(value) for name, value in terms.items() if not np.isnan(value)}
        for name, value in self.terms.items():
            self.totals[name] = self.totals.get(name, 0) + value
            self.counts[name] = self.counts.get(name, 0) + 1
        if is_over:
            self.last_return = self.totals.get("reward")
            self._start_episode()


@jax.jit
def _start(env: Env, policy: Policy, key: jax.Array) -> tuple[jax.Array, RolloutState, Frame]:
    key, start_key = jax.random.split(key)
    state = start_rollout(env, policy, start_key, 1)
    return key, state, _frame(env, _only(state.env_state))


@jax.jit
def _step(env: Env, policy: Policy, key: jax.Array, state: RolloutState, push: Any, command: Any) -> tuple[Any, ...]:
    def edited(env_state: Any) -> Any:
        if push is not None:
            data = _data_in(env, env_state)
            env_state = _swapped(env_state, data, data.replace(qvel=data.qvel + push))
        return env_state if command is None else _swapped(env_state, _command_in(env, env_state), command)

    state = state.replace(env_state=jax.vmap(edited)(state.env_state))
    state, steps, key = step_batch(env, policy, state, key)
    step = _only(steps)
    reward, is_over = step.score()
    terms = {"reward": reward} | {f"log/{name}": value for name, value in step.log().items()}
    return key, state, (_frame(env, _only(state.env_state)), terms, is_over)


def _frame(env: Env, state: Any) -> Frame:
    scene, data = scene_of(env, state), _data_in(env, state)
    assert scene is not None
    return Frame(scene, getattr(data, "qvel", None), getattr(data, "time", None), _command_in(env, state))


def _data_in(env: Env, state: Any) -> Any:
    def is_data(node: Any) -> bool:
        return all(hasattr(node, name) for name in ("qvel", "time", "mocap_pos"))

    return _first(env, state, lambda _, node: is_data(node), is_data)


def _command_in(env: Env, state: Any) -> Any:
    def is_command(name: str, leaf: Any) -> bool:
        return name == "command" and leaf.ndim == 1 and leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating)

    return _first(env, state, is_command)


def _first(env: Env, state: Any, is_wanted: Callable[[str, Any], bool], is_leaf: Any = None) -> Any:
    """In the task's own state. That of a wrapper may hold the start of the next episode."""
    own = functools.reduce(lambda state, wrapper: wrapper.inner_state(state), layers(env)[:-1], state)  # type: ignore[attr-defined]
    nodes = jax.tree.leaves_with_path(own, is_leaf)
    return next((node for path, node in nodes if is_wanted(jax.tree_util.keystr(path[-1:], simple=True), node)), None)


def _swapped(tree: Any, old: Any, new: Any) -> Any:
    return jax.tree.map(lambda node: new if node is old else node, tree, is_leaf=lambda node: node is old)


def _only(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch)
