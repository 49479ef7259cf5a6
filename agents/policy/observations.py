"""The named parts of an observation: who sees which, and how each becomes a network's input."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fenv.spaces import Box, Space

from ..checks import suggest
from ..reductions import AxisName
from .actions import without_bounds
from .normalization import Normalizer

_MIN_IMAGE_SIDE = 16
# As Isaac Lab and MuJoCo Playground name their groups.
_ACTOR_GROUPS, _CRITIC_GROUPS = ("policy",), ("critic", "privileged_state")
_MASK = "action_mask"

Parts = dict[str, jax.Array]
Keys = Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class Part:
    """One array of an observation. Its name is its path with slashes, or "obs" if it is the whole."""

    name: str
    path: tuple[Any, ...]
    space: Any
    is_image: bool = False

    def read(self, obs: Any) -> jax.Array:
        try:
            value = jnp.asarray(functools.reduce(lambda inner, key: inner[key], self.path, obs))
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"The observation lacks {self.name!r}, an array for {self.space}.") from None
        if value.shape != self.space.shape:
            raise ValueError(
                f"The observation's {self.name!r} has shape {value.shape}, but must have {self.space.shape}. "
                "If it is a batch, map over it with jax.vmap."
            )
        return value

    def encode(self, value: jax.Array) -> jax.Array:
        """A float32 vector, one-hot for choices, or an image as `[height, width, channels]`."""
        if not self.is_image:
            return self.space.flatten(value)
        rows = _row_axis(value.shape)
        image = jnp.moveaxis(value, (rows, rows + 1), (0, 1)).reshape(*value.shape[rows : rows + 2], -1)
        return image.astype(jnp.float32) / (255 if self.space.dtype == np.uint8 else 1)

    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.space.shape, jax.dtypes.canonicalize_dtype(self.space.dtype))

    @property
    def num_statistics(self) -> int:
        """A vector is normalised per element, and an image per channel."""
        return jax.eval_shape(self.encode, self.example()).shape[-1]

    def observe(self, normalizer: Normalizer, values: jax.Array, where: jax.Array, axis_name: AxisName) -> Normalizer:
        """Merge `[T, N, ...]` values into the statistics."""
        if not self.is_image:
            return normalizer.updated(jax.vmap(jax.vmap(self.encode))(values), where, axis_name)

        # One step at a time, so that a rollout's are never held as floats.
        def merge(normalizer: Normalizer, sample: tuple) -> tuple[Normalizer, None]:
            return normalizer.updated(jax.vmap(self.encode)(sample[0]), sample[1], axis_name), None

        return jax.lax.scan(merge, normalizer, (values, where))[0]


def _row_axis(shape: tuple[int, ...]) -> int:
    """An image's rows and columns are its two largest neighbouring axes. All others are channels."""
    return max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))


def _looks_like_image(space: Any) -> bool:
    if not isinstance(space, Box) or len(space.shape) < (2 if space.dtype == np.uint8 else 3):
        return False
    rows = _row_axis(space.shape)
    return min(space.shape[rows : rows + 2]) >= _MIN_IMAGE_SIDE


def parts_of(space: Space) -> list[Part]:
    parts = []
    for keys, leaf in jax.tree.leaves_with_path(without_bounds(space).tree()):
        path = tuple(key.key if hasattr(key, "key") else key.idx for key in keys)
        parts.append(Part("/".join(map(str, path)) or "obs", path, leaf))
    return parts


def _under(parts: Iterable[Part], keys: Sequence[str]) -> tuple[str, ...]:
    """The names that are among `keys`, or nested within one."""
    return tuple(part.name for part in parts if any(f"{part.name}/".startswith(f"{key}/") for key in keys))


def _select(parts: list[Part], setting: str, keys: Sequence[str]) -> tuple[str, ...]:
    names = [part.name for part in parts]
    for key in keys:
        if not _under(parts, [key]):
            groups = {name.rsplit("/", depth)[0] for name in names for depth in range(name.count("/") + 1)}
            raise ValueError(f"{setting} names {key!r}, but the observation's parts are {names}.{suggest(key, groups)}")
    return _under(parts, keys)


@dataclasses.dataclass(frozen=True)
class Roles:
    """The parts that the agent reads, and the names of those in each role."""

    parts: tuple[Part, ...]
    actor: tuple[str, ...]
    critic: tuple[str, ...]
    mask: tuple[str, ...]
    raw: tuple[str, ...]

    @classmethod
    def assign(
        cls, space: Space, num_choices: int, *, actor: Keys, critic: Keys, images: Keys, mask: Keys, raw: Sequence[str]
    ) -> Self:
        """Each argument lists keys as the settings do. None picks by the parts' names and shapes."""
        parts = parts_of(space)
        privileged = _under(parts, _CRITIC_GROUPS)
        everything = tuple(part.name for part in parts)
        ordinary = _under(parts, _ACTOR_GROUPS) or tuple(n for n in everything if n not in privileged) or everything
        actor = ordinary if actor is None else _select(parts, "actor_keys", actor)
        critic = (privileged or ordinary) if critic is None else _select(parts, "critic_keys", critic)
        if not (actor and critic):
            raise ValueError(f"The actor and the critic must each see some of the observation: {list(everything)}.")
        mask = _mask_names(parts, mask, num_choices)
        images = _image_names(parts, images)
        used = {*actor, *critic, *mask}
        kept = tuple(dataclasses.replace(part, is_image=part.name in images) for part in parts if part.name in used)
        return cls(kept, actor, critic, mask, _select(parts, "raw_keys", raw))

    def named(self, names: Iterable[str]) -> list[Part]:
        wanted = set(names)
        return [part for part in self.parts if part.name in wanted]

    def read(self, obs: Any, names: Iterable[str] | None = None) -> Parts:
        return {part.name: part.read(obs) for part in (self.parts if names is None else self.named(names))}


def _image_names(parts: list[Part], keys: Keys) -> tuple[str, ...]:
    if keys is None:
        return tuple(part.name for part in parts if _looks_like_image(part.space))
    names = _select(parts, "image_keys", keys)
    for part in parts:
        if part.name in names and not (isinstance(part.space, Box) and len(part.space.shape) >= 2):
            raise ValueError(f"image_keys takes in {part.name!r}, {part.space}, but an image is a Box of 2+ axes.")
    return names


def _mask_names(parts: list[Part], keys: Keys, num_choices: int) -> tuple[str, ...]:
    names = _under(parts, [_MASK])
    if keys is not None:  # their order is that of the choices
        names = tuple(dict.fromkeys(name for key in keys for name in _select(parts, "mask_keys", [key])))
    size = sum(math.prod(part.space.shape) for part in parts if part.name in names)
    if not names or size == num_choices:
        return names
    mismatch = f"{list(names)} holds {size} flags, but a mask needs one for each of the action's {num_choices} choices"
    if keys is not None:
        raise ValueError(f"{mismatch}. Change mask_keys.")
    warnings.warn(f"{mismatch}, so it masks nothing. To say that this is meant, set mask_keys=().", stacklevel=2)
    return ()
