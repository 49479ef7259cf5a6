"""The named parts of an observation: who sees which, and how each becomes a network's input."""

import dataclasses
import functools
import math
import operator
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
_CALIBRATION = ("sensor_param",)  # ManiSkill's camera matrices
_MASKS = {"action_mask", "action_masks"}

Parts = dict[str, jax.Array]
Keys = Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class Part:
    """One array of an observation. Its name is its path with slashes, or "obs" if it is the whole.

    An image has a `layout`, such as "CHW".
    """

    name: str
    path: tuple[Any, ...]
    space: Any
    layout: str = ""

    @property
    def is_image(self) -> bool:
        return bool(self.layout)

    def within(self, tree: Any) -> Any:
        """Its leaf of an observation. That of a space's `tree()` has the bounds that `space` leaves out."""
        return functools.reduce(operator.getitem, self.path, tree)

    def read(self, obs: Any) -> jax.Array:
        try:
            value = jnp.asarray(self.within(obs))
        except (KeyError, IndexError, TypeError, ValueError):
            wanted = f"{self.name!r}, an array" if self.path else "one array"
            raise ValueError(
                f"The policy reads {wanted} of shape {self.space.shape}, but the observation's shapes are "
                f"{jax.tree.map(np.shape, obs)}. Make the env as in training, or pick the policy's parts with "
                "fenv.wrappers.SelectObservation."
            ) from None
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
        rows = self.layout.index("H")
        image = jnp.moveaxis(value, (rows, rows + 1), (0, 1)).reshape(*value.shape[rows : rows + 2], -1)
        return image.astype(jnp.float32) / (255 if self.space.dtype == np.uint8 else 1)

    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.space.shape, jax.dtypes.canonicalize_dtype(self.space.dtype))

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return jax.eval_shape(self.encode, self.example()).shape

    @property
    def num_statistics(self) -> int:
        """A vector is normalised per element, and an image per channel."""
        return self.encoded_shape[-1]

    def observe(
        self, normalizer: Normalizer, values: jax.Array, where: jax.Array, axis_name: AxisName
    ) -> tuple[Normalizer, jax.Array]:
        """Merge `[T, N, ...]` values into the statistics, and count the outliers among them."""

        def merge(normalizer: Normalizer, batch: jax.Array, where: jax.Array) -> tuple[Normalizer, jax.Array]:
            outliers = jnp.int32(0)
            if isinstance(self.space, Box) and self.space.dtype.itemsize > 1:
                batch, outliers = normalizer.limit_outliers(batch, where, normalizer.mean, axis_name)
            return normalizer.updated(batch, where, axis_name), outliers

        encode = jax.vmap(self.encode)
        if not self.is_image:
            return merge(normalizer, jax.vmap(encode)(values), where)
        # One step at a time, so that a rollout's images are never held as floats.
        normalizer, outliers = jax.lax.scan(
            lambda n, step: merge(n, encode(step[0]), step[1]), normalizer, (values, where)
        )
        return normalizer, outliers.sum(dtype=jnp.int32)


def _row_axis(shape: tuple[int, ...]) -> int:
    """An image's rows and columns are its two largest neighbouring axes, and a square pair wins a tie."""
    return max(range(len(shape) - 1), key=lambda axis: (min(shape[axis : axis + 2]), shape[axis] == shape[axis + 1]))


def _looks_like_image(space: Any) -> bool:
    if not isinstance(space, Box) or len(space.shape) < (2 if space.dtype == np.uint8 else 3):
        return False
    return min(space.shape[_row_axis(space.shape) :][:2]) >= _MIN_IMAGE_SIDE


def layout_of(num_axes: int, row_axis: int) -> str:
    return ("C" * row_axis + "HW").ljust(num_axes, "C")


def _layout(part: Part, entries: Sequence[str]) -> str:
    """The last of `entries` that applies, as in "CHW" or "camera=HWC", or else the layout that the shape suggests."""
    shape = part.space.shape
    for key, _, layout in (entry.rpartition("=") for entry in reversed(entries)):
        if not key or _under([part], [key]):
            if layout not in (allowed := [layout_of(len(shape), axis) for axis in range(len(shape) - 1)]):
                raise ValueError(f"image_layout is {layout!r}, but {part.name!r} of shape {shape} takes {allowed}.")
            return layout
    rows = _row_axis(shape)
    (height, width), channels = shape[rows : rows + 2], max(shape[:rows] + shape[rows + 2 :], default=1)
    if channels > 4 and (channels == height if height == width else 2 * channels >= min(height, width)):
        raise ValueError(
            f"{part.name!r} has shape {shape}, which does not tell its channels from its rows and columns. "
            f"Set image_layout to one of {[layout_of(len(shape), axis) for axis in range(len(shape) - 1)]}."
        )
    return layout_of(len(shape), rows)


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


def in_order(parts: list[Part], setting: str, keys: Sequence[str]) -> list[Part]:
    """The parts that `keys` name, in the order of the keys."""
    by_name = {part.name: part for part in parts}
    return list({name: by_name[name] for key in keys for name in _select(parts, setting, [key])}.values())


@dataclasses.dataclass(frozen=True)
class ObservationGroups:
    """The parts that the agent reads, and the names of those in each role."""

    parts: tuple[Part, ...]
    actor: tuple[str, ...]
    critic: tuple[str, ...]
    mask: tuple[str, ...]
    raw: tuple[str, ...]

    @classmethod
    def assign(
        cls,
        space: Space,
        num_choices: int,
        *,
        actor_keys: Keys = None,
        critic_keys: Keys = (),
        image_keys: Keys = None,
        image_layout: Keys = None,
        mask_keys: Keys = None,
        raw_keys: Sequence[str] = (),
    ) -> Self:
        """Each keyword lists keys as PPO's setting of that name does. None picks by the parts' names and shapes."""
        parts = parts_of(space)
        privileged, left_out = _under(parts, _CRITIC_GROUPS), _under(parts, _CRITIC_GROUPS + _CALIBRATION)
        everything = tuple(part.name for part in parts)
        ordinary = _under(parts, _ACTOR_GROUPS) or tuple(n for n in everything if n not in left_out) or everything
        actor = ordinary if actor_keys is None else _select(parts, "actor_keys", actor_keys)
        critic = (privileged or ordinary) if critic_keys is None else _select(parts, "critic_keys", critic_keys)
        if not actor:
            raise ValueError(f"actor_keys is empty, but the actor must see some of these parts: {list(everything)}.")
        mask, images = _mask_names(parts, mask_keys, num_choices), image_names(parts, image_keys)
        _select(parts, "image_layout", [entry.rpartition("=")[0] for entry in image_layout or () if "=" in entry])
        kept = tuple(
            dataclasses.replace(part, layout=_layout(part, image_layout or ())) if part.name in images else part
            for part in parts
            if part.name in {*actor, *critic, *mask}
        )
        return cls(kept, actor, critic, mask, _select(parts, "raw_keys", raw_keys))

    def keys(self) -> dict[str, tuple[str, ...]]:
        """The keywords of `assign` that give these roles, with nothing left to guess."""
        images = [part for part in self.parts if part.is_image]
        return {
            "actor_keys": self.actor,
            "critic_keys": self.critic,
            "image_keys": tuple(part.name for part in images),
            "image_layout": tuple(f"{part.name}={part.layout}" for part in images),
            "mask_keys": self.mask,
        }

    def named(self, names: Iterable[str]) -> list[Part]:
        wanted = set(names)
        return [part for part in self.parts if part.name in wanted]

    def read(self, obs: Any, names: Iterable[str] | None = None) -> Parts:
        return {part.name: part.read(obs) for part in (self.parts if names is None else self.named(names))}


def image_names(parts: list[Part], keys: Keys) -> tuple[str, ...]:
    if keys is None:
        return tuple(part.name for part in parts if _looks_like_image(part.space))
    names = _select(parts, "image_keys", keys)
    for part in parts:
        if part.name in names and not (isinstance(part.space, Box) and len(part.space.shape) >= 2):
            raise ValueError(f"image_keys takes in {part.name!r}, {part.space}, but an image is a Box of 2+ axes.")
    return names


def _mask_names(parts: list[Part], keys: Keys, num_choices: int) -> tuple[str, ...]:
    names = tuple(part.name for part in parts if _MASKS & set(part.path))
    if keys is not None:  # their order is that of the choices
        names = tuple(part.name for part in in_order(parts, "mask_keys", keys))
    size = sum(math.prod(part.space.shape) for part in parts if part.name in names)
    if not names or size == num_choices:
        return names
    raise ValueError(
        f"{list(names)} holds {size} flags, but a mask needs one for each of the action's {num_choices} choices. "
        "Change mask_keys, or set mask_keys=() if there is no mask."
    )
