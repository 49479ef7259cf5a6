"""Pytrees on disk, as Orbax checkpoints of named arrays. Each is a folder, named by its env steps."""

import os
import re
import shutil
import urllib.parse
import warnings
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..keys import is_typed

Arrays = dict[str, np.ndarray]
_CHECKSUM = "checksum"
# A replay buffer is too large to copy or to checksum, so it is streamed to and from plain .npy files.
_BUFFER = re.compile(r"(population\.)?state\.buffer\b")
_PIECE_BYTES = 2**23


class Checkpoint(NamedTuple):
    path: Path
    arrays: Arrays

    @property
    def env_steps(self) -> int:
        return int(self.path.name)


def _by_name(tree: Any) -> dict[str, Any]:
    """A flat dict of a pytree's leaves, under names such as `policy.params.log_std`."""
    named = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in named}


def to_arrays(tree: Any) -> Arrays:
    leaves = {name: leaf for name, leaf in _by_name(tree).items() if leaf.size}  # Orbax refuses empty arrays
    return {name: np.asarray(jax.random.key_data(leaf) if is_typed(leaf) else leaf) for name, leaf in leaves.items()}


def from_arrays(checkpoint: Checkpoint, template: Any) -> Any:
    """A pytree like `template`, which may hold shapes alone, with the checkpoint's values."""

    def restore(name: str, leaf: Any) -> Any:
        held_as = jax.eval_shape(jax.random.key_data, leaf) if is_typed(leaf) else leaf
        array = checkpoint.arrays.get(name) if leaf.size else np.zeros(held_as.shape)
        if array is None or np.shape(array) != held_as.shape:
            found = "is missing" if array is None else f"has shape {np.shape(array)}"
            raise ValueError(
                f"In {checkpoint.path}, {name} {found}, but config.json implies "
                f"{held_as.shape}. Use the env and the networks that the run was trained with."
            )
        is_streamed = isinstance(array, np.memmap) and array.nbytes > _PIECE_BYTES
        value = _streamed(array) if is_streamed else jax.device_put(np.array(array, held_as.dtype))
        if not is_typed(leaf):
            return value
        return jax.random.wrap_key_data(value, impl=jax.random.key_impl(jnp.zeros((), leaf.dtype)))

    return jax.tree.unflatten(jax.tree.structure(template), [restore(*pair) for pair in _by_name(template).items()])


def _streamed(array: Any) -> jax.Array:
    """A file's array on the device, a piece at a time, so that it is never in memory twice."""
    leading = next(axis for axis in range(array.ndim + 1) if array[(0,) * axis].nbytes <= _PIECE_BYTES)
    unit, whole = array[(0,) * leading], jnp.zeros(array.shape, array.dtype)
    length, step = array.shape[leading - 1], _PIECE_BYTES // unit.nbytes
    with open(array.filename, "rb") as file:
        file.seek(array.offset)
        for *outer, index in np.ndindex(*array.shape[: leading - 1], -(-length // step)):
            piece = np.fromfile(file, array.dtype, unit.size * min(step, length - index * step))
            piece = piece.reshape(*[1] * len(outer), -1, *unit.shape)
            whole = _with_piece(whole, piece, (*outer, index * step, *[0] * unit.ndim)).block_until_ready()
    return whole


_with_piece = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


def _checksum(arrays: Arrays) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name]).view(np.uint8).data, zlib.crc32(name.encode(), total))
    return total


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import

    # Each process of a distributed run acts alone here, rather than waiting for the others.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def finished(folder: Path) -> list[Path]:
    """The finished checkpoints, oldest first. One that is still being written has a longer name."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def save(folder: Path, env_steps: int, arrays: Arrays, keep: int = 2) -> None:
    """Write under another name, rename, and only then drop all but this and the `keep - 1` before it."""
    path, draft = folder / str(env_steps), folder / f"{env_steps}.draft"
    # Keys of observations and states may hold slashes, which would be taken for folders.
    small = {urllib.parse.quote(name, safe=""): array for name, array in arrays.items()}
    large = {name: small.pop(name) for name in list(small) if _BUFFER.match(name)}
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(draft.absolute(), small | {_CHECKSUM: np.array(_checksum(small), np.uint32)}, force=True)
        for name, array in large.items():
            with (draft / f"{name}.npy").open("wb") as file:
                np.save(file, array, allow_pickle=False)
                file.flush()
                os.fsync(file.fileno())
        draft.rename(path)
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(' [')[0]}"
        raise OSError(f"Cannot write {path} ({reason}). Earlier checkpoints are whole.") from error
    finally:
        for unfinished in [*folder.glob("*.draft*"), *folder.glob("*.orbax-checkpoint-tmp*")]:
            shutil.rmtree(unfinished, ignore_errors=True)
    kept = [other for other in finished(folder) if int(other.name) <= env_steps][-keep:]
    for other in set(finished(folder)) - set(kept):
        shutil.rmtree(other)


def _read(path: Path) -> Checkpoint:
    with _checkpointer() as checkpointer:
        arrays = dict(checkpointer.restore(path.absolute()))
    if _CHECKSUM in arrays and int(arrays.pop(_CHECKSUM)) != _checksum(arrays):
        raise ValueError("its checksum differs")
    arrays |= {file.stem: np.load(file, "r", allow_pickle=False) for file in path.glob("*.npy")}
    return Checkpoint(path, {urllib.parse.unquote(name): array for name, array in arrays.items()})


def newest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that can be read, or None if none was ever finished."""
    problems: list[str] = []
    for path in reversed(finished(folder)):
        try:
            checkpoint = _read(path)
        except Exception as error:
            problems.append(f"{path} is damaged or incomplete ({str(error).partition(' [')[0][:200]})")
            continue
        if problems:
            warnings.warn(f"{'; '.join(problems)}. Using {path} instead.", stacklevel=2)
        return checkpoint
    if problems:
        raise ValueError(f"No checkpoint can be read: {'; '.join(problems)}.")
    return None


def set_aside_after(folder: Path, env_steps: int) -> None:
    """Rename the damaged checkpoints that `newest` passed over, so that they displace no whole one."""
    for path in finished(folder):
        if int(path.name) > env_steps:
            shutil.rmtree(aside := path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(aside)
