"""A stateful simulator as an ordinary `Env`.

Its state is a token, by which `callback/handle.py` refuses a stale state, or with `rewind` a snapshot.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import check_count, is_traced
from ..env import Env, TimeStep, read_through
from ..struct import Struct, static
from ..wrappers.episodes import as_names, with_repeats
from . import devices
from .callback import handle, lifetime, main_thread, transports
from .callback.primitive import call_simulator
from .episodes import NOT_STAGGERED, EpisodeOptions
from .hosts import Host, InProcess, check_rewind
from .simulator import Simulator, closed_on_error
from .spec import Operation, Spec, scalar
from .workers.foreign import Recipe, as_recipe, find_python
from .workers.pool import Pool

MAX_BRIDGED_ENVS = 2**17
MAX_WORKERS = 512


class BridgeState(Struct):
    """`token` says which call this state came from. With `rewind=True`, `snapshot` is the state itself."""

    token: jax.Array
    snapshot: Any


class BridgedEnv(Env):
    """One env of a batched simulator. The vmaps around `reset` and `step` must cover the whole batch."""

    handle_number: lifetime.HandleNumber
    spec: Spec = static()
    transport: str = static()
    is_staggered: bool = static(default=False)

    observation_space = read_through("spec.observation_space")
    action_space = read_through("spec.action_space")
    render_fps = read_through("spec.render_fps")
    num_envs = read_through("spec.num_envs")
    device = read_through("spec.device")
    has_curriculum = read_through("spec.has_curriculum")
    max_episode_steps = read_through("spec.max_episode_steps")  # the bridge's. A simulator may have another of its own

    def staggered(self) -> Env:
        return self.replace(is_staggered=True) if self.spec.has_time_limit else self

    def reset(self, key: jax.Array) -> tuple[BridgeState, TimeStep]:
        time_used = jnp.float32(NOT_STAGGERED)
        if self.is_staggered:  # from a key of its own, so that it is independent of the seed
            time_used = jax.random.uniform(jax.random.fold_in(key, 1), dtype=jnp.float32)
        out = self._call("reset", 0, {"seed": seed_from_key(key), "time_used": time_used}, token=scalar(np.int32))
        info = jax.tree.map(jnp.zeros_like, self.spec.outputs("step")["info"])
        info |= {key: jax.tree.map(lambda zero: zero + jnp.nan, info[key]) for key in self.spec.sparse_info}
        return BridgeState(out["token"], out["snapshot"]), TimeStep.of(out["obs"], info=info)

    def step(self, state: BridgeState, action: Any) -> tuple[BridgeState, TimeStep]:
        inputs = {"action": self.action_space.cast(action, "action"), "snapshot": self._snapshot_of(state)}
        out = self._call("step", state.token, inputs, token=scalar(np.int32))
        flags = out["terminated"], out["truncated"] & ~out["terminated"]
        timestep = TimeStep(out["obs"], out["reward"], *flags, out["final_obs"], out["info"])
        return BridgeState(out["token"], out["snapshot"]), timestep

    def render(self, state: BridgeState) -> jax.Array:
        if is_traced(self.handle_number):
            raise ValueError(
                "Only the simulator knows the size of its pictures, so the env cannot be an argument of a "
                "jitted function that renders. Close over it instead: jax.jit(jax.vmap(env.render))."
            )
        transports.wait_for_calls()
        frame = jax.ShapeDtypeStruct(handle.find(self.handle_number).frame_shape(), np.uint8)
        return self._call("render", state.token, {"snapshot": self._snapshot_of(state)}, frame=frame)["frame"]

    def describe(self) -> dict[str, Any]:
        return with_repeats(self._reach_tasks("describe", "", (), {})[0], self.spec.frame_skip)

    def identify(self) -> dict[str, Any]:
        """Plain data that tells this task from others of the same spaces. It is the same for any batch or workers."""
        return self._reach_tasks("identify", "", (), {})[0] | {"frame_skip": self.spec.frame_skip}

    def versions(self) -> dict[str, str]:
        """Of the packages that the simulator's process has imported."""
        return self._reach_tasks("versions", "", (), {})[0]

    def twin(self) -> "BridgedEnv":
        """A second simulator from the same factory. It gets every `call` and `set_attr` that this has had, or will."""
        transports.wait_for_calls()
        twin = handle.find(self.handle_number).twin()
        return self.replace(handle_number=lifetime.leased(twin.number), spec=twin.spec)

    def _reach_tasks(self, operation: str, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if transports.is_tracing():
            raise ValueError(f"{operation} would act once, as this is traced. Use it between programs, not under jit.")
        if not isinstance(name, str):
            raise TypeError(f"{operation} takes the name of an attribute or a method, but got {name!r}.")
        if operation == "set_attr" and isinstance(args[0], list | tuple):
            operation, args = "set_each", tuple(args[0])
        transports.wait_for_calls()  # so that a program which was launched earlier sees the task as it was
        args = tuple(map(_without_jax, args))
        kwargs = {key: _without_jax(value) for key, value in kwargs.items()}
        return tuple(handle.find(self.handle_number).reach(operation, name, args, kwargs))

    def close(self) -> None:
        try:
            transports.wait_for_calls()
        finally:
            handle.close(int(self.handle_number))
        lifetime.free_abandoned()

    def _call(self, operation: Operation, token: Any, inputs: dict[str, Any], /, **outputs: Any) -> Any:
        # A closed env fails here, outside XLA's error.
        number = None if is_traced(self.handle_number) else handle.find(self.handle_number).number
        ticket = jnp.stack([jnp.asarray(self.handle_number.value, jnp.int32), jnp.asarray(token, jnp.int32)])
        outputs |= self.spec.outputs(operation)
        return call_simulator(self.spec, self.transport, operation, inputs | {"ticket": ticket}, outputs, number)

    def _snapshot_of(self, state: BridgeState) -> Any:
        if not isinstance(state, BridgeState):
            raise TypeError(f"Expected the state that reset or step returned, got a {type(state).__name__}.")
        if jnp.ndim(state.token) != 0:
            raise ValueError("This state is a batch, but an env takes one. Map over it with jax.vmap.")
        space = self.spec.snapshot_space
        return {} if space is None else space.cast(state.snapshot, "state's snapshot")

    @property
    def auto_resets(self) -> bool:
        return True

    @property
    def is_pure(self) -> bool:
        return self.spec.snapshot_space is not None


def _without_jax(value: Any) -> Any:
    return np.array(value)[()] if isinstance(value, jax.Array) else value


def seed_from_key(key: jax.Array) -> jax.Array:
    """The integer, below 2**31, that a simulator's env is seeded with by `env.reset(key)`."""
    return (jax.random.bits(key, (), jnp.uint32) >> 1).astype(jnp.int32)


def from_simulator(
    factory: Callable[[int], Simulator] | str | Recipe,
    num_envs: int = 1,
    num_workers: int = 0,
    *,
    max_episode_steps: int | None = None,
    frame_skip: int = 1,
    sum_info: Sequence[str] = (),
    last_info: Sequence[str] = (),
    rewind: bool = False,
    transport: str = "auto",
    timeout: float | None = 300.0,
    python: str | os.PathLike | None = None,
    reset_nonfinite: bool = True,
) -> Env:
    """Bridge a batched simulator.

    `rewind` is refused for Gym, Gymnasium, EnvPool and Isaac, and for a simulator that fails to repeat one trial step.
    A discrete observation outside its space is an error.

    64-bit values arrive as 32-bit ones, and an integer that does not fit is an error. A time limit inside the env, such
    as MiniGrid's, still applies beside `max_episode_steps`. An env that you do not close is closed once nothing refers
    to it, except for a `VectorEnv` or an Isaac Lab env that you built. A second env of the same shape reuses the
    compiled program.

    In `env.set_attr`, a list or a tuple sets one value for each copy of the task, and an array is one value. A batched
    simulator is one copy. Names may have dots, such as `"cfg.rewards.alive"`.

    If an env in a worker raises an error, you get its index and traceback, and `reset` works again. If a worker dies,
    or hangs for `timeout` seconds, you get its index and stack, and the env closes. Inside a compiled program these
    arrive as `JaxRuntimeError`. Ctrl-C during a long program waits for it to return. Workers and their children end
    with the parent, even if it is killed.

    Args:
        factory: Builds a `Simulator` of the given number of envs. Each worker calls it for its share.
        num_envs: The batch. The vmaps around `reset` and `step` must multiply to it.
        num_workers: How many processes host the batch; 0 is this one.
        max_episode_steps: The time limit, in simulator steps.
        frame_skip: Simulator steps per action. As in `ActionRepeat`, rewards add up, a number in `info` keeps its last
            value, and a flag is true if it ever was.
        sum_info: The `info` entries that add up under `frame_skip`, such as "cost" or "log/energy".
        last_info: The flags that keep their last value under `frame_skip`.
        rewind: Keep a snapshot in the state, so that any state can be stepped, any number of times.
        transport: "dlpack" shares buffers, "host" copies through NumPy, "auto" shares where it can.
        timeout: Seconds after which a silent worker counts as hung; None waits for ever.
        python: Another interpreter for the workers, at least one. `factory` is then named, as "module:name".
        reset_nonfinite: Truncate an episode that blows up: at a NaN, or at a value beyond 1e15 that is a reward or lies
            outside the observation space. An entry that is NaN as every env starts does not count.
    """
    num_envs = check_count("num_envs", num_envs, most=MAX_BRIDGED_ENVS)
    num_workers = check_count("num_workers", num_workers, least=0, most=min(num_envs, MAX_WORKERS))
    if max_episode_steps is not None:
        max_episode_steps = check_count("max_episode_steps", max_episode_steps)
    if transport not in transports.TRANSPORTS:
        raise ValueError(f"transport is {transport!r}, but must be one of {transports.TRANSPORTS}.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout is {timeout!r}, but must be a positive number of seconds, or None.")
    frame_skip = check_count("frame_skip", frame_skip)
    info_names = as_names(sum_info), as_names(last_info)
    options = EpisodeOptions(max_episode_steps, frame_skip, *info_names, bool(rewind), bool(reset_nonfinite))

    if python is not None:
        factory = as_recipe(factory)
        python = find_python(python)
    elif not callable(factory):
        raise TypeError(f"Expected a function from num_envs to a Simulator, got {factory!r}.")

    def start() -> Host:
        if num_workers or python:
            host: Host = Pool(factory, num_envs, options, num_workers or 1, python, timeout)
        else:
            host = InProcess(factory, num_envs, options)
        if rewind:
            with closed_on_error(host):
                check_rewind(host)
        return host

    lifetime.free_abandoned()
    start_another = functools.partial(main_thread.call, start, required=False)
    opened = handle.Handle(host := start_another(), start_another)
    env = BridgedEnv(lifetime.leased(opened.number), opened.spec, transport)
    devices.leave_memory_for(*host.devices)
    return env


# The keywords of `from_simulator` that every bridge passes on.
BRIDGE_OPTIONS = tuple(inspect.signature(from_simulator).parameters)[1:]


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Part the bridge's keywords from the simulator's. `sim_kwargs` carries those whose names clash."""
    ours = {name: value for name, value in options.items() if name in BRIDGE_OPTIONS}
    theirs = {name: value for name, value in options.items() if name not in (*BRIDGE_OPTIONS, "sim_kwargs")}
    return ours, theirs | dict(options.get("sim_kwargs", {}))


def refuse_unknown(options: dict[str, Any], owner: str, own: Iterable[str], advice: str) -> None:
    """For a simulator that takes no keywords beyond its `own` and the bridge's."""
    known = dict.fromkeys((*own, *BRIDGE_OPTIONS))
    if unknown := options.keys() - known:
        raise TypeError(f"{owner} has no option {min(unknown)!r}, only {', '.join(known)}. {advice}")
