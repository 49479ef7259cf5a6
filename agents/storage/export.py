"""A policy as an ONNX model, checked against onnxruntime before it is written."""

import json
import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

import fenv
from fenv.spaces import Box, Space

from ..checks import import_extra
from ..networks.actor import Actor, actor_in
from ..networks.observations import Part, parts_of
from . import runs
from .checkpoints import by_name
from .files import replace_file
from .history import RunAt
from .policies import load_policy

# Of an action's or a memory's size, or of 1 if that is smaller.
_TOLERANCE = 1e-4
# Two choices can tie within rounding, and the runtimes may then pick differently.
_TIES = 0.002


def export_onnx(
    policy: fenv.Policy | str | os.PathLike,
    path: str | os.PathLike,
    observation_space: Space | None = None,
    *,
    description: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write a deterministic policy, from raw observations to env-ready actions.

    Inputs and outputs are in the order of their sorted keys, and 64-bit spaces become 32-bit. The check runs 1,000
    random observations, or 32 with images. Numbers must agree to 1e-4 of their size, and all but 0.2% of the choices.

    The model has the policy's normalisers, mask and action scaling, in opset 18 and IR version 8. It is translated from
    the policy's jaxpr, and a primitive without a translation is refused by name. Nothing is written unless onnxruntime
    agrees with JAX.

    The inputs are the raw parts that the actor reads, by path, with a leading batch axis. The outputs are `action` or
    `action/<path>`. A memory adds the input `memory`, which is zeros at an episode's start, and the output
    `next_memory`. The model's metadata holds this interface and the description, as JSON under `fenv`.

    Args:
        policy: A policy, or a run, which gives the other two arguments as well: a folder, "RUN@STEP" or "RUN@best".
        path: An .onnx file.
        observation_space: Needed for a policy that is no `Actor`.
        description: What the model's metadata says about the task, such as `env.describe()`.

    Returns:
        The model's metadata, with its inputs and outputs in order, and the largest difference that the check saw.
    """
    if isinstance(policy, str | os.PathLike):
        run = runs.read(RunAt.parse(policy).folder)
        description = run.description() | dict(description or {})
        policy, observation_space = load_policy(policy), run.observation_space
    if isinstance(policy, Actor):
        policy, parts = policy.replace(deterministic=True), policy.roles.named(policy.roles.actor + policy.roles.mask)
    elif isinstance(policy, fenv.Policy) and observation_space is not None:
        parts = parts_of(observation_space)
    else:
        raise TypeError(
            f"Expected an Actor, or a fenv.Policy and its observation_space, got a {type(policy).__name__}."
        )
    path = Path(path).expanduser()
    if path.suffix != ".onnx" or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: give a name that ends in .onnx, in a folder that exists.")
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnx", "onnx")
    from .onnx import to_onnx

    key, (memories, carry) = jax.random.key(0), jax.tree.flatten(policy.init())

    def step(*arrays: jax.Array) -> dict[str, jax.Array]:
        if isinstance(policy, Actor) and parts[0].path:  # it indexes only the parts that it reads
            obs = unflatten_dict({part.path: array for part, array in zip(parts, arrays, strict=False)})
        else:
            layout = jax.tree.structure(observation_space.tree() if observation_space else 0)
            obs = jax.tree.unflatten(layout, arrays[: len(parts)])
        memory, action, *_ = policy(jax.tree.unflatten(carry, arrays[len(parts) :]), key, obs)
        return OrderedDict(by_name({"action": action, "next_memory": memory}, separator="/"))

    def act(*arrays: jax.Array) -> list[jax.Array]:
        return list(step(*arrays).values())

    examples = _examples(policy, parts, memories, observation_space)
    inputs = [*(part.name for part in parts), *by_name({"memory": policy.init()}, separator="/")]
    outputs = list(jax.eval_shape(jax.vmap(step), *examples))
    if len({*inputs, *outputs}) < len(inputs + outputs):
        raise ValueError(f"The inputs {inputs} and outputs {outputs} need different names. Rename the observation's.")
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(jax.jit(jax.vmap(act))(*examples))
    model = to_onnx(act, {name: batch[0] for name, batch in zip(inputs, examples, strict=True)}, outputs)
    interface: dict[str, Any] = dict(description or {}) | {
        "inputs": _describe(inputs, examples),
        "outputs": _describe(outputs, expected),
    }
    if memories:
        starts = [np.asarray(leaf).tolist() if np.any(leaf) else "zeros" for leaf in memories]
        sources = zip(inputs[len(parts) :], starts, outputs[-len(memories) :], strict=True)
        interface["memory"] = {name: {"episode_start": start, "then": output} for name, start, output in sources}
    if layout := interface.pop("observation", None):  # a robot need not measure what only the critic saw
        interface["observation"] = {name: entries for name, entries in layout.items() if name in inputs}
    model.metadata_props.add(key="fenv", value=json.dumps(interface))
    serialized = model.SerializeToString()

    try:
        session = runtime.InferenceSession(serialized, providers=["CPUExecutionProvider"])
        actual = session.run(outputs, dict(zip(inputs, examples, strict=True)))
    except Exception as error:  # its errors share no class
        raise ValueError(f"Nothing was written: onnxruntime cannot run this policy. {error}") from error
    difference = max(map(_checked_difference, outputs, expected, actual))
    replace_file(path, serialized)
    return interface | {"checked_observations": len(examples[0]), "largest_difference": difference}


def _examples(policy: fenv.Policy, parts: list[Part], memories: list[Any], whole: Space | None) -> list[np.ndarray]:
    """Observations spread as the normalisers have seen them, and memories."""
    rng, count = np.random.default_rng(0), 32 if any(np.prod(part.space.shape) > 1000 for part in parts) else 1000
    actor = actor_in(policy)

    def draw(part: Part) -> np.ndarray:
        shape, dtype, space = (count, *part.space.shape), part.example().dtype, part.space
        if not isinstance(space, Box):
            return rng.integers(space.low, space.high, shape, dtype, endpoint=True)
        if (actor and part.name in actor.roles.mask) or dtype == np.bool_:
            return (rng.random(shape) < 0.5).astype(dtype)
        if dtype == np.uint8:
            return rng.integers(0, 256, shape, dtype)
        if not (seen := actor and actor.normalizers.get(part.name)):
            return rng.standard_normal(shape).astype(dtype)
        mean, variance = (x.mean() if part.is_image else x.reshape(shape[1:]) for x in (seen.mean, seen.variance))
        return rng.normal(mean, np.sqrt(variance), shape).astype(dtype)

    carries = [rng.uniform(-1, 1, (count, *np.shape(leaf))).astype(jnp.result_type(leaf)) for leaf in memories]
    return [*(_within(whole and part.within(whole.tree()), draw(part), rng) for part in parts), *carries]


def _within(space: Space | None, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Beyond the bounds, a policy that looks a token up or takes a root gives NaN. Such values are drawn again."""
    if not isinstance(space, Box) or values.dtype == np.bool_:
        return values
    low, high = np.float64(space.low), np.float64(space.high)
    depth = np.minimum(high - low, np.maximum(np.ptp(np.float64(values), axis=0), 1)) * rng.random(values.shape)
    return np.select([values < low, values > high], [low + depth, high - depth], values).astype(values.dtype)


def _describe(names: list[str], arrays: list[np.ndarray]) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": ["batch", *array.shape[1:]], "dtype": array.dtype.name}
        for name, array in zip(names, arrays, strict=True)
    ]


def _checked_difference(name: str, expected: np.ndarray, actual: np.ndarray) -> float:
    is_float = jnp.issubdtype(expected.dtype, jnp.floating)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        problem = f"is {actual.dtype}{list(actual.shape)} rather than {expected.dtype}{list(expected.shape)}"
    elif not is_float and (share := np.mean(actual != expected)) > _TIES:
        problem = f"differs in {share:.1%} of the choices"
    elif is_float and not np.all(np.abs(actual - expected) <= _TOLERANCE * max(1, np.abs(expected).max())):
        problem = f"differs by up to {np.abs(actual - expected).max():.2g}"
    else:
        return float(np.abs(actual - expected).max()) if is_float else 0.0
    raise ValueError(f"Nothing was written: under onnxruntime, {name} {problem}.")
