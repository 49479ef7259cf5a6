"""The shapes that cross the bridge."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from .. import spaces
from ..spaces import Box, Space
from .arrays import narrow_dtype

Operation = Literal["reset", "step", "render"]
# The `time_used` of a reset that is not staggered.
NOT_STAGGERED = -1.0


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that a compiled program knows of a simulator. Equal specs share their compilations.

    `slot` finds a simulator that names its CUDA stream, without reading its handle's number from the GPU.
    """

    num_envs: int
    observation_space: Space
    action_space: Space
    info_space: Space
    snapshot_space: Space | None
    torch_device: str | None
    render_fps: float
    sparse_info: tuple[str, ...] = ()
    device: str = "cpu"
    has_time_limit: bool = False
    max_episode_steps: int | None = dataclasses.field(default=None, compare=False)  # no program depends on it
    has_curriculum: bool = False
    slot: int | None = None

    def inputs(self, operation: Operation) -> dict[str, Any]:
        """The nested shapes and dtypes that one env passes in."""
        if operation == "reset":
            return {"seed": scalar(np.int32), "time_used": scalar(np.float32)}
        if operation == "render":
            return {"snapshot": shapes(self.snapshot_space)}
        return {"snapshot": shapes(self.snapshot_space), "action": shapes(self.action_space)}

    def outputs(self, operation: Operation) -> dict[str, Any]:
        """The nested shapes and dtypes that one env gets back. Only the simulator knows a frame's."""
        if operation == "render":
            return {}
        start = {"snapshot": shapes(self.snapshot_space), "obs": shapes(self.observation_space)}
        if operation == "reset":
            return start
        flags = {"terminated": scalar(np.bool_), "truncated": scalar(np.bool_)}
        report = {"final_obs": start["obs"], "reward": scalar(np.float32), "info": shapes(self.info_space)}
        return start | flags | report


def scalar(dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)


def shapes(space: Space | None) -> Any:
    if space is None:
        return {}
    return jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), space.tree())


def allocate(shapes: Any, num_envs: int) -> Any:
    return jax.tree.map(lambda leaf: np.zeros((num_envs, *leaf.shape), leaf.dtype.name), shapes)


def narrow(space: Space) -> Space:
    """`space` in 32 bits, so that nothing depends on JAX's x64 setting."""

    def narrow_part(part: Space) -> Space:
        return Box(part.low, part.high, part.shape, narrow_dtype(part.dtype)) if isinstance(part, Box) else part

    return space.map(narrow_part)


def space_of_rows(batch: Any) -> Space:
    """The widest space that holds the rows of some nested, batched arrays."""
    rows = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], narrow_dtype(leaf.dtype)), batch)
    return spaces.unbounded_like(rows)
