"""What tells one env or agent from another, and from itself after an edit."""

import ast
import functools
import importlib.metadata
import inspect
import json
import platform
import sysconfig
import textwrap
import warnings
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fenv
from fenv.bridge import own_code
from fenv.spaces import Space

from ..agent import Agent, first_timestep, without_envs
from ..networks.actions import ActionHead
from ..networks.actor import Actor
from ..networks.observations import Part, parts_of
from ..registry import BUILT_IN, name_of
from ..settings import settings_of
from . import checkpoints, dataflow
from .credentials import without_credentials
from .env_values import as_stored, checksum, fields_of, is_close, layers_of, leaves_of

Differences = dict[str, tuple[Any, Any]]
EDITED = "as it was", "edited"  # the two sides of a difference in code
SIMULATOR_CODE = "the simulator's code"  # its digest is among the values, under a name that has Python's version
_LIBRARIES = (
    "jax jaxlib flax optax orbax-checkpoint numpy torch "
    "gymnasium envpool mani_skill mujoco brax gymnax jumanji playground"
)
_PLAYED_STEPS = 32
_SCORED = ("success", "last_success", "raw_reward", "game_over")  # of `info`
_NOT_TRAINED_ON = ("render", "describe", "close")
_MODEL_PARTS = ("body_", "jnt_", "dof_", "geom_", "site_", "tendon_", "eq_", "actuator_", "key_", "hfield_", "sensor_")
_LAST_TRACED: dict[Any, dict[str, str]] = {}


class Identity(NamedTuple):
    """Runs of formats 1 to 3 have an empty one, which differs from none.

    Attributes:
        values: An env's fields, or those of an agent's networks.
        outputs: What the code computes: digests of its trace, and checksums of a simulator's first steps.
        setup: The libraries and the device. Only under the same `setup` can `outputs` be compared.
        source: A digest of each of the user's own classes and functions, which is compared otherwise.
    """

    values: dict[str, Any]
    outputs: dict[str, Any]
    setup: str
    source: dict[str, str]

    def differences(self, other: "Identity") -> Differences:
        values = differing(self.values, other.values)
        data = {name: pair for name, pair in values.items() if not name.startswith("simulator.code ")}
        return data | ({} if data == values else {SIMULATOR_CODE: EDITED}) | self.edits(other)

    def with_values(self, values: dict[str, Any]) -> "Identity":
        """Of the same code. What a simulator played no longer holds."""
        return self._replace(values=values, outputs={k: v for k, v in self.outputs.items() if isinstance(v, str)})

    def edits(self, other: "Identity") -> Differences:
        pair = (self.outputs, other.outputs) if self.setup == other.setup else (self.source, other.source)
        return {name: EDITED for name, sides in differing(*pair).items() if all(sides)}


UNKNOWN = Identity({}, {}, "", {})


def differing(one: dict[str, Any], other: dict[str, Any]) -> Differences:
    return {name: (one[name], other[name]) for name in one if name in other and not is_close(one[name], other[name])}


@functools.cache
def _versions() -> dict[str, str]:
    installed = {
        name: one.version for name in _LIBRARIES.split() for one in importlib.metadata.distributions(name=name)
    }
    return {"fenv": fenv.__version__, "python": platform.python_version(), **installed}


def of_env(env: fenv.Env, policy: dict[str, Any] | None = None) -> Identity:
    """A simulator is reset and stepped, within `policy`'s masks, unless that would move its own curriculum."""
    fields, layers, mask_keys = fields_of(env), layers_of(env), (policy or {}).get("mask_keys", ["action_mask"])
    robots = [one for layer in layers for one in vars(layer).values() if isinstance(one, fenv.physics.MuJoCo)]
    outputs: dict[str, Any] = _traced(_first_step, env, jax.random.key(0))
    outputs |= {"the env's MuJoCo model": dataflow.digest(*map(_model_digest, robots))} if robots else {}
    runs_on: list[Any] = [robot.engine for robot in robots]
    if env.device is not None:
        runs_on += [env.device, env.unwrapped.num_envs, *mask_keys, *_processors()]
        outputs |= {} if env.has_curriculum else _played(env, mask_keys)
    code = [*map(type, layers), *fields.values()]
    return Identity(values_of(env), outputs, _setup(*runs_on), source_of(code))


def values_of(env: fenv.Env) -> dict[str, Any]:
    """Its fields, and the names of what it is made of."""
    task, *wrappers = (type(one).__name__ for one in layers_of(env) if not isinstance(one, fenv.wrappers.AutoReset))
    if env.device is None:
        return without_credentials({"task": task, "wrappers": wrappers} | as_stored(fields_of(env)))
    simulator: Any = env.unwrapped
    facts = json.loads(json.dumps(fenv.run(simulator.identify))) | {"max_episode_steps": simulator.max_episode_steps}
    of_simulator = {f"simulator.{name}": fact for name, fact in facts.items()}
    return without_credentials(of_simulator | {"wrappers": wrappers} | as_stored(fields_of(env)))


def of_agent(agent: Agent, env: fenv.Env, policy: fenv.Policy | None = None) -> Identity:
    """fenv's own agents are known by their settings. Code that may change on resuming has an output of its own."""
    declared = settings_of(type(agent))
    code = {name: getattr(agent, name) for name, one in declared.items() if one.is_code and getattr(agent, name)}
    weights = [name for name, value in code.items() if isinstance(value, Actor)]
    if name_of(type(agent)) in BUILT_IN and len(weights) == len(code):
        return UNKNOWN
    changeable = [name for name in code if declared[name].may_change and declared[name].static]
    plain = agent.replace(**{name: declared[name].default for name in changeable})
    key = jax.random.key(0)

    def updates(env: fenv.Env) -> dict[str, str]:
        outputs = _traced(_first_update, plain, env, key)
        for name in changeable:
            (outputs[name],) = _traced(_first_update, plain.replace(**{name: code[name]}), env, key).values()
        return outputs

    try:
        outputs, setup = updates(Blank.like(env)), _setup()
    except Exception:  # it reads more of its env, so its traces can be compared only in envs that compute the same
        outputs, setup = updates(env), _setup(*_traced(_first_step, env, key).values())
    outputs |= of_policy(policy, env.observation_space).outputs if policy else {}
    fixed = {name: value for name, value in code.items() if name not in changeable + weights}
    fields = {path: leaf for name, value in fixed.items() for path, leaf in leaves_of(value, name)}
    source = source_of([type(agent), *fixed.values(), *fields.values()])
    return Identity(as_stored({path: fields[path] for path in fields.keys() - fixed}), outputs, setup, source)


def of_policy(policy: fenv.Policy, observation_space: Space, code: Iterable[Any] = ()) -> Identity:
    """The part of an agent's identity that can be checked where only its policy is loaded, with that `code`."""

    def act(policy: fenv.Policy, key: jax.Array) -> dict[str, Any]:
        return {"the policy": policy(policy.init(), key, observation_space.sample(key))[:2]}

    return Identity({}, _traced(act, policy, jax.random.key(0)), _setup(), source_of(code))


def weights_of(policy: Any) -> int:
    """The same for a policy and for the copy of it in a checkpoint."""
    return weights_in(checkpoints.to_arrays(jax.tree.map(jnp.asarray, getattr(policy, "params", policy))))


def weights_in(arrays: checkpoints.Arrays, prefix: str = "") -> int:
    names = sorted(name for name in arrays if name.startswith(prefix))
    return zlib.crc32(b"".join(np.asarray(arrays[name], np.float32).tobytes() for name in names))


class Blank(fenv.Env):
    """An env that has another's spaces and `info`, and does nothing. An agent can work out its shapes from it."""

    observed: Space = fenv.static()
    acted: Space = fenv.static()
    first: Any = None
    observation_space = property(lambda self: self.observed)
    action_space = property(lambda self: self.acted)

    @classmethod
    def like(cls, env: fenv.Env) -> fenv.Env:
        first = first_timestep(env)
        first = first.replace(info={name: value for name, value in first.info.items() if name != "log"})
        return fenv.wrappers.AutoReset(cls(env.observation_space, env.action_space, first))

    def reset(self, key: jax.Array) -> tuple[Any, fenv.TimeStep]:
        return key, self.first or fenv.TimeStep.of(self.observed.sample(key))

    def step(self, state: Any, action: Any) -> tuple[Any, fenv.TimeStep]:
        return self.reset(state)


def _has_cache(state: Any) -> bool:
    return hasattr(state, "next_start")


def _first_step(env: fenv.Env, key: jax.Array) -> dict[str, Any]:
    state, first = env.reset(key)
    # AutoReset's cache of the next start is keyed by the whole env, colours included.
    state = jax.tree.map(lambda x: x.replace(next_start=None) if _has_cache(x) else x, state, is_leaf=_has_cache)
    state, step = env.step(state, env.action_space.sample(key))
    parts = {"reward": step.reward, "ends": (step.terminated, step.truncated), "dynamics": state}
    parts |= {"success or score": [step.info.get(name) for name in _SCORED]}
    return {f"the env's {name}": x for name, x in (parts | {"observations": (first.obs, step.final_obs)}).items()}


def _first_update(agent: Agent, env: fenv.Env, key: jax.Array) -> dict[str, Any]:
    state, _ = agent.update(env, agent.init(env, key))
    return {"the agent's update": without_envs(state)}


def _traced(function: Any, *arguments: Any) -> dict[str, str]:
    """JAX's caches know a class, but not the globals and helpers that it uses. So an edit of those clears them."""
    with warnings.catch_warnings(action="ignore"):  # training gives them
        outputs = dataflow.digests(function, *arguments)
    leaves, structure = jax.tree.flatten(arguments)
    program = function.__name__, structure, tuple(map(np.shape, leaves)), tuple(map(jnp.result_type, leaves))
    if _LAST_TRACED.get(program, outputs) != outputs:
        jax.clear_caches()
    _LAST_TRACED[program] = outputs
    return dict(outputs)


def _model_digest(robot: Any) -> str:
    model = robot.model.mj
    names = [name for name in dir(model) if name.startswith(_MODEL_PARTS) and not name.endswith(("rgba", "matid"))]
    values = [getattr(model, name) for name in names] + [getattr(model.opt, name) for name in dir(model.opt)]
    numbers = [np.asarray(value, float) for value in values if isinstance(value, np.ndarray | int | float)]
    return dataflow.digest(*(f"{checksum(array)['sum']:.6g}" for array in numbers), *robot.contacts.rows)


class _Random(fenv.Policy):
    """Moderate actions, among those that the mask allows."""

    head: ActionHead
    mask: tuple[Part, ...] = fenv.static()

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, Any]:
        outputs = self.head.masked(jnp.zeros(self.head.num_outputs), [part.read(obs) for part in self.mask])
        return carry, self.head.to_env(self.head.distribution(outputs, jnp.full_like(self.head.low, -1)).sample(key))


@jax.jit
def _play(env: fenv.Env, policy: _Random) -> dict[str, jax.Array]:
    def weighted(part: jax.Array) -> jax.Array:
        return jnp.nan_to_num(part.ravel().astype(jnp.float32), posinf=1, neginf=-1) @ jnp.cos(jnp.arange(part.size))

    def keep(step: fenv.Steps) -> dict[str, Any]:
        seen = sum(map(weighted, jax.tree.leaves(step.final_obs)))
        return {"reward": step.reward, "ends": step.terminated + 2 * step.truncated, "observations": seen}

    return fenv.rollout(env, policy, jax.random.key(0), env.unwrapped.num_envs, _PLAYED_STEPS, keep=keep)


def _played(env: fenv.Env, mask_keys: Sequence[str]) -> dict[str, Any]:
    """A simulator's code cannot be traced, so it is played. One that does not repeat itself tells nothing."""
    with warnings.catch_warnings(action="ignore"):
        mask = tuple(part for part in parts_of(env.observation_space) if part.name in mask_keys)
        policy = _Random(ActionHead.for_space(env.action_space), mask)
    first, again = (jax.device_get(fenv.run(_play, env, policy)) for _ in range(2))
    if not all(np.array_equal(first[name], again[name], equal_nan=True) for name in first):
        return {}
    return {f"the simulator's {name}": checksum(values) for name, values in first.items()}


def _setup(*runs_on: Any) -> str:
    numerics = [jax.config.values.get(f"jax_{name}") for name in ("enable_x64", "default_prng_impl")]
    numerics += [jax.config.values.get("jax_threefry_partitionable"), jax.default_backend(), platform.machine()]
    return dataflow.digest(_own_source(), *_versions().items(), *numerics, *runs_on)


def _processors() -> list[str]:
    """Others round differently, and a simulator's contacts can amplify that within its first steps."""
    build: Any = np.show_config("dicts")
    return [jax.local_devices()[0].device_kind, *build.get("SIMD Extensions", {}).get("found", ())]


@functools.cache
def _own_source() -> str:
    """Installs from git differ without a new version number."""
    roots = Path(inspect.getfile(fenv)).parent, Path(__file__).parents[1]
    return dataflow.digest(*(zlib.crc32(path.read_bytes()) for root in roots for path in sorted(root.rglob("*.py"))))


def source_of(objects: Iterable[Any]) -> dict[str, str]:
    """Of the classes and functions that no installed package defines. That of code typed at a prompt is empty."""
    found: dict[str, str] = {}
    for one in objects:
        while isinstance(one, functools.partial):
            one = one.func
        owners: Any = [one] if inspect.isfunction(one) else (one if isinstance(one, type) else type(one)).__mro__
        for owner in filter(_is_users, owners):
            members = vars(owner) if isinstance(owner, type) else {"": owner}
            names = [
                name for name in members if name not in _NOT_TRAINED_ON and (name[:2] != "__" or name == "__call__")
            ]
            functions = [getattr(members[name], "fget", members[name]) for name in sorted(names)]
            functions = [*filter(inspect.isfunction, (getattr(each, "__func__", each) for each in functions))]
            words = [word for function in functions for word in _words(function)]
            if isinstance(owner, type) and (words or all(each.__name__ == "<lambda>" for each in functions)):
                words += own_code.class_constants(owner)
            found |= {f"the code of {owner.__name__}": dataflow.digest(*words) if words else ""}
    return found


def _is_users(code: Any) -> bool:
    file = getattr(inspect.getmodule(code), "__file__", None) or ""
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file
    return not is_installed and code.__module__.partition(".")[0] not in ("fenv", "fenv_agents", "builtins")


def _words(function: Any) -> list[Any]:
    """Its syntax, without its docstring and its layout. Empty for a lambda, or if its file does not hold it."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError, IndexError):
        return []
    if not isinstance(definition, ast.FunctionDef):
        return []
    defaults = filter(None, definition.args.defaults + definition.args.kw_defaults)
    nodes = [node for line in (*defaults, *definition.body[bool(function.__doc__) :]) for node in ast.walk(line)]
    named = [getattr(node, "id", getattr(node, "attr", type(node).__name__)) for node in nodes]
    named += [node.arg for node in nodes if isinstance(node, ast.keyword)]
    return named + [node.value for node in nodes if isinstance(node, ast.Constant) and node.value != ""]
