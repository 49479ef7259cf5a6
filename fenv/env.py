"""The environment interface and the record that it returns."""

import abc
import copy
import operator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp

from .checks import suggest
from .engines import Engine
from .spaces import Space
from .struct import Struct, as_arrays, field_names, partition, set_fields


class TimeStep(Struct):
    """What one reset or step reports. Episodes restart in the step that ends them.

    Attributes:
        obs: What the policy acts on next. After an episode's end, the new episode's first observation.
        reward: The reward for the action just taken.
        terminated: The task itself ended, so the future is worth nothing.
        truncated: The episode was cut short, so the future is worth the value of `final_obs`.
        final_obs: The true successor of the action. It equals `obs` unless the episode ended.
        info: More about the transition just made, with the same keys on every step.
    """

    obs: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_obs: Any
    info: dict[str, Any]

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated

    @classmethod
    def of(
        cls,
        obs: Any,
        reward: Any = 0.0,
        terminated: Any = False,
        truncated: Any = False,
        info: dict[str, Any] | None = None,
    ) -> Self:
        """The timestep of an env that leaves resetting to `AutoReset`, in the dtypes that a scan needs."""
        obs = as_arrays(obs)
        flags = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
        return cls(obs, jnp.asarray(reward, jnp.float32), *flags, obs, as_arrays(info or {}))


def read_through(path: str) -> Any:
    """A property whose value is that of a field's attribute."""
    return property(operator.attrgetter(path))


class Env(Struct, abc.ABC):
    """One instance of a task, as a frozen pytree. Batches come from `jax.vmap`.

    Annotated fields are leaves, so `vmap` can sweep them; mark those that set a shape with `fenv.static`.
    """

    _kept_across_episodes: ClassVar[tuple[str, ...]] = ()  # keys of dicts in the state, which `AutoReset` leaves alone

    @property
    @abc.abstractmethod
    def observation_space(self) -> Space: ...

    @property
    @abc.abstractmethod
    def action_space(self) -> Space: ...

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        """Start an episode. All later randomness follows from `key`, through the state."""

    @abc.abstractmethod
    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        """Take one action."""

    def render(self, state: Any) -> jax.Array:
        """A picture of `state`, as uint8 `[height, width, 3]`. `record` also takes grey and RGBA ones."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot be drawn. Give it a render(state) that returns uint8 [H, W, 3]."
        )

    def mirror(self, obs: Any, action: Any) -> tuple[Any, Any]:
        """One observation and action as they are with left and right swapped, if the task is then the same.

        `PPO(mirror=True)` learns from both, and `fenv_agents.check_mirror` tests that the task agrees.
        """
        raise NotImplementedError(
            f"{type(self).__name__} declares no mirror. Give it a mirror(obs, action) that returns both with left and "
            "right swapped, or train with mirror=False (--mirror False)."
        )

    @property
    def render_fps(self) -> float:
        """Steps per second of real time."""
        return 30.0

    @property
    def auto_resets(self) -> bool:
        """Whether `step` starts the next episode when one ends."""
        return False

    @property
    def is_pure(self) -> bool:
        """Whether an old state can be stepped again. False for a simulator without `rewind=True`."""
        return True

    @property
    def num_envs(self) -> int | None:
        """The default batch size. A simulator takes no other."""
        return None

    @property
    def device(self) -> str | None:
        """Where a simulator's arrays are: "cpu" or "cuda". None for an env that runs wherever JAX does."""
        return None

    @property
    def has_curriculum(self) -> bool:
        """Whether playing changes what later episodes are like, so that evaluating here would disturb training."""
        return False

    @property
    def unwrapped(self) -> "Env":
        return self

    def staggered(self) -> "Env":
        """A copy whose `reset` counts a random share of the time limit as used, so a batch does not end in step.

        Later episodes are whole. The original env can step the copy's state. Without a time limit, this is `self`.
        """
        return self

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. An env that holds a `MuJoCo` takes its parameters too."""
        fields, others = partition(changes, field_names(self))
        for name, engine in self._engines().items():
            engine = fields.get(name, engine)
            parameters, others = partition(others, engine.parameter_names())
            if parameters:
                fields[name] = engine.replace(**parameters)
        return super().replace(**fields, **others)

    def describe(self) -> dict[str, Any]:
        """What a robot needs to run a policy, as plain data. Runs store it, and exports carry it.

        Add what you know to `super().describe()`: `control_hz`; `joints` and `actuators`, in order; `observation`,
        with a list of `(name, size)` for each part; and `action`, with its `meaning`, `offset` and `scale`.
        """
        description = {key: value for engine in self._engines().values() for key, value in engine.describe().items()}
        knows_rate = description and type(self).render_fps is not Env.render_fps
        return description | ({"control_hz": float(self.render_fps)} if knows_rate else {})

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every copy of a simulator's task, and return each one's result. Not under `jit`."""
        return self._reach_tasks("call", name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of every copy of a simulator's task, or a native env's setting."""
        if self.device is None:
            return (self._setting(name),)
        return self._reach_tasks("get_attr", name, (), {})

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of every copy of a simulator's task to `value`."""
        self._reach_tasks("set_attr", name, (value,), {})

    def _reach_tasks(self, operation: str, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        raise TypeError(
            f"{type(self).__name__} is a pure function, and has no running task for {operation} to change. "
            "Make a changed copy instead, as in env = env.replace(gravity=3.7)."
        )

    def _engines(self) -> dict[str, Engine]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Engine)}

    def _setting(self, name: str) -> Any:
        """The value that `replace` would change."""
        owners = {key: engine for engine in self._engines().values() for key in engine.parameter_names()}
        owners |= dict.fromkeys(field_names(self), self)  # type: ignore[arg-type]
        if name not in owners:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}.{suggest(name, owners)}")
        return getattr(owners[name], name)

    def close(self) -> None:
        """Release the simulator, if there is one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Wrapper(Env):
    """An env around another. It passes on whatever a subclass does not override.

    A wrapper with state of its own overrides `inner_state`. Over an env that `auto_resets`, it restarts that state
    where `timestep.done` is. One that changes observations changes both `obs` and `final_obs`.
    """

    env: Env
    # The entries of a description that this wrapper may make untrue.
    _changes: ClassVar[tuple[str, ...]] = ("observation", "action", "control_hz")

    observation_space = read_through("env.observation_space")
    action_space = read_through("env.action_space")
    render_fps = read_through("env.render_fps")
    auto_resets = read_through("env.auto_resets")
    is_pure = read_through("env.is_pure")
    num_envs = read_through("env.num_envs")
    device = read_through("env.device")
    has_curriculum = read_through("env.has_curriculum")
    unwrapped = read_through("env.unwrapped")
    _reach_tasks = read_through("env._reach_tasks")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.env, Env):
            raise TypeError(
                f"{type(self).__name__} wraps a fenv.Env, but got {self.env!r}. "
                "Build one with fenv.make or fenv.from_gymnasium."
            )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed, each on the outermost env that has it."""
        own, inner = partition(changes, field_names(self))
        if inner:
            own["env"] = own.get("env", self.env).replace(**inner)
        return super().replace(**own)

    def _setting(self, name: str) -> Any:
        return getattr(self, name) if name in field_names(self) else self.env._setting(name)

    if not TYPE_CHECKING:  # with this in sight, a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            """Read a field of an inner env, such as `env.gravity`. Methods are not passed on."""
            if name.startswith("_") or hasattr(type(self), name) or name in field_names(self):
                return object.__getattribute__(self, name)  # raises the original error
            return self._setting(name)

    def inner_state(self, state: Any) -> Any:
        """The wrapped env's part of `state`. Override this in a wrapper that keeps state of its own."""
        return state

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        return self.env.reset(key)

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        return self.env.step(state, action)

    def render(self, state: Any) -> jax.Array:
        return self.env.render(self.inner_state(state))

    def mirror(self, obs: Any, action: Any) -> tuple[Any, Any]:
        """The inner env's mirror may be untrue of what a wrapper shows and takes, so a subclass declares its own."""
        may_be_untrue = {"observation", "action"}.intersection(self._changes)
        return super().mirror(obs, action) if may_be_untrue else self.env.mirror(obs, action)

    def staggered(self) -> Env:
        inner = self.env.staggered()
        if inner is self.env:
            return self
        wrapper = copy.copy(self)  # a subclass's constructor may take other arguments than its fields
        set_fields(wrapper, env=inner)
        return wrapper

    def describe(self) -> dict[str, Any]:
        """The inner env's description, less the layout, the actions' meaning and the rate, which may have changed."""
        return {key: value for key, value in self.env.describe().items() if key not in self._changes}

    def close(self) -> None:
        self.env.close()


class StatefulWrapper(Wrapper):
    """One of fenv's own, whose state holds the wrapped env's as `inner`."""

    _changes = ()

    def inner_state(self, state: Any) -> Any:
        return state.inner


def layers(env: Env) -> list[Env]:
    """From the outermost wrapper to the task."""
    return [env, *layers(env.env)] if isinstance(env, Wrapper) else [env]
