"""The shapes that cross the bridge, and what follows from them."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from ..spaces import Box, Dict, Space, from_json
from ..wrappers.info import LAST_SUCCESS, summed_entries
from .arrays import narrow_dtype
from .episodes import EpisodeOptions
from .health import HUGE

Operation = Literal["reset", "step", "render"]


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
    frame_skip: int
    last_info: tuple[str, ...]
    sparse_info: tuple[str, ...]
    device: str
    has_time_limit: bool
    has_curriculum: bool
    max_episode_steps: int | None = dataclasses.field(compare=False)  # no program depends on it
    slot: int | None = None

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


def agree(shares: list[dict[str, Any]], num_envs: int, options: EpisodeOptions) -> tuple[Spec, dict[str, Any]]:
    """The spec of a batch, from the `Episodes.facts` of its shares, and the plain keywords of `Episodes.prepare`."""
    specs = {
        Spec(num_envs, **{name: as_space(fact) if name.endswith("_space") else fact for name, fact in facts.items()})
        for facts in shares
    }
    if len(specs) > 1:
        raise ValueError(f"Every env must have the same spaces and info, but the workers differ: {specs}")
    spec: Any = specs.pop()
    info = spec.info_space.spaces
    last_success = LAST_SUCCESS if options.frame_skip > 1 and "success" in info else None
    if last_success:
        spec = dataclasses.replace(spec, info_space=Dict(info | {last_success: info["success"]}))
    keeps_last = (info.keys() & spec.last_info) - set(options.sum_info)
    is_summed = summed_entries(shapes(spec.info_space), options.sum_info, (*options.last_info, *keeps_last))
    return spec, {"limits": _sane_limits(spec.observation_space), "is_summed": is_summed, "last_success": last_success}


def _sane_limits(space: Space) -> dict[int, tuple]:
    """A huge or infinite value is sane only within a part's own bounds, as for a range sensor with nothing in sight."""
    limits = {}
    for place, part in enumerate(jax.tree.leaves(space.tree())):
        if isinstance(part, Box) and part.dtype.kind == "f":
            huge = min(HUGE, float(np.finfo(part.dtype).max))
            limits[place] = np.minimum(part.low, -huge).tolist(), np.maximum(part.high, huge).tolist(), part.dtype.name
    return limits


def as_space(space: Any) -> Any:
    """A plain space or one of fenv's, as one of fenv's. It has 32 bits, so nothing depends on JAX's x64 setting."""

    def narrow(part: Space) -> Space:
        return Box(part.low, part.high, part.shape, narrow_dtype(part.dtype)) if isinstance(part, Box) else part

    space = from_json(space) if isinstance(space, dict) else space
    return space and space.map(narrow)


def scalar(dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)


def shapes(space: Space | None) -> Any:
    if space is None:
        return {}
    return jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), space.tree())


def nearest_actions(value: float, space: Space, num_envs: int) -> Any:
    """A batch of the valid action that is nearest to `value` everywhere."""

    def repeated(part: Any) -> np.ndarray:
        return np.repeat(np.clip(value, part.low, part.high).astype(part.dtype)[None], num_envs, axis=0)

    return jax.tree.map(repeated, space.tree())
