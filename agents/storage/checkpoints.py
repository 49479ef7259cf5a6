"""Pytrees on disk, as Orbax checkpoints of named arrays. Each is a folder, named by its env steps."""

import contextlib
import io
import math
import os
import re
import shutil
import urllib.parse
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..keys import as_integers, is_typed

Arrays = dict[str, Any]  # NumPy's, but a replay buffer stays where it is: on the device, or in its files
_CHECKSUM, _FILE_CHECKSUM = "checksum", "checksum_of."
# A replay buffer is too large to copy, so it is streamed to and from plain .npy files.
_BUFFER = re.compile(r"(population\.)?state\.buffer\b")
_PIECE_BYTES = 2**23
_BYTES_PER_ARRAY, _BYTES_PER_CHECKPOINT = 2**13, 2**17  # more than Orbax's own records take


class Checkpoint(NamedTuple):
    path: Path
    arrays: Arrays

    @property
    def env_steps(self) -> int:
        return int(self.path.name)

    def read(self, item: str, template: Any) -> Any:
        """A pytree like `template`, which may hold shapes alone, with the values that are stored under `item`."""
        nodes = [self._node(name, node) for name, node in by_name({item: template}, _is_resizable).items()]
        return jax.tree.unflatten(jax.tree.structure(template, _is_resizable), nodes)

    def _node(self, name: str, node: Any) -> Any:
        """One with a method `resized_like`, as a replay buffer has, may be stored in another size."""
        if not _is_resizable(node):
            return self._leaf(name, node)
        leaves = [
            self._leaf(path, jax.ShapeDtypeStruct(self.arrays.get(path, leaf).shape, leaf.dtype))
            for path, leaf in by_name({name: node}).items()
        ]
        return jax.tree.unflatten(jax.tree.structure(node), leaves).resized_like(node)

    def _leaf(self, name: str, leaf: Any) -> Any:
        if is_typed(leaf):
            words = self._leaf(name, jax.eval_shape(jax.random.key_data, leaf))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(jnp.zeros((), leaf.dtype)))
        array = self.arrays.get(name) if _is_stored(name, leaf) else np.zeros(leaf.shape)
        if array is None or np.shape(array) != leaf.shape:
            found = "is missing" if array is None else f"has shape {np.shape(array)}"
            raise ValueError(
                f"In {self.path}, {name} {found}, but config.json implies {leaf.shape}. "
                "Use the env and the networks that the run was trained with."
            )
        if isinstance(array, np.memmap) and array.nbytes > _PIECE_BYTES:
            return _load_in_pieces(array)
        return jax.device_put(np.array(array, leaf.dtype))


def under(prefix: str, arrays: Arrays) -> Arrays:
    """Those whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def by_name(tree: Any, is_leaf: Any = None, separator: str = ".") -> dict[str, Any]:
    """A flat dict of a pytree's leaves, under names such as `policy.params.log_std`."""
    named = jax.tree.leaves_with_path(tree, is_leaf)
    return {jax.tree_util.keystr(path, simple=True, separator=separator): leaf for path, leaf in named}


def _is_stored(name: str, leaf: Any) -> bool:
    """Orbax refuses empty arrays. `AutoReset`'s next start is a cache, which zeros mark as empty."""
    return leaf.size > 0 and ".next_start." not in name


def _is_resizable(node: Any) -> bool:
    return hasattr(type(node), "resized_like")


def to_arrays(tree: Any) -> Arrays:
    arrays = {name: as_integers(leaf) for name, leaf in by_name(tree).items() if _is_stored(name, leaf)}
    return {name: array if _BUFFER.match(name) else np.asarray(array) for name, array in arrays.items()}


def _pieces(array: Any) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The start and the shape of each block of at most `_PIECE_BYTES`, in the order of a file."""
    shape, most = array.shape, _PIECE_BYTES // array.dtype.itemsize
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    inner = shape[axis + 1 :]
    step = most // math.prod(inner)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, start, *[0] * len(inner)), (*[1] * axis, min(step, shape[axis] - start), *inner)


_read_piece = jax.jit(jax.lax.dynamic_slice, static_argnums=2)
_write_piece = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


def _load_in_pieces(array: Any) -> jax.Array:
    """A file's array on the device, without ever being in memory twice."""
    whole = jnp.zeros(array.shape, array.dtype)
    with open(array.filename, "rb") as file:
        file.seek(array.offset)
        for start, shape in _pieces(array):
            piece = np.fromfile(file, array.dtype, math.prod(shape)).reshape(shape)
            whole = _write_piece(whole, piece, start).block_until_ready()
    return whole


def _npy_blocks(array: Any) -> Iterator[bytes]:
    """The content of an array's .npy file. Devices hold whole rows of it, and hand over one piece at a time."""
    header = {"descr": np.lib.format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    yield stream.getvalue()
    if not isinstance(array, jax.Array) or array.nbytes <= _PIECE_BYTES:
        yield np.asarray(array).tobytes()
        return
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    for _, shard in sorted(shards.items()):
        yield from (np.asarray(_read_piece(shard, start, shape)).tobytes() for start, shape in _pieces(shard))


def _write_npy(path: Path, array: Any) -> int:
    """Returns the file's checksum."""
    total = 0
    with path.open("wb") as file:
        for block in _npy_blocks(array):
            file.write(block)
            total = zlib.crc32(block, total)
        file.flush()
        os.fsync(file.fileno())
    return total


def _file_checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_PIECE_BYTES):
            total = zlib.crc32(block, total)
    return total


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


def _reason(error: Exception) -> str:
    """Orbax's messages end in pages of options."""
    return getattr(error, "strerror", None) or str(error).partition(" [")[0][:200] or type(error).__name__


def finished(folder: Path) -> list[Path]:
    """The finished checkpoints, oldest first. One that is still being written has a longer name."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def remove(folder: Path) -> None:
    """Delete a folder, if it exists. Its files are emptied first, since Google Drive keeps them in its trash."""
    for path in () if folder.is_symlink() else folder.rglob("*"):
        with contextlib.suppress(OSError):
            if not path.is_symlink() and path.stat().st_nlink == 1:  # other links must keep their content
                os.truncate(path, 0)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_drafts(folder: Path) -> None:
    for unfinished in [*folder.glob("*.draft*"), *folder.glob("*.orbax-checkpoint-tmp*")]:
        remove(unfinished)


def _check_room(probe: Path, arrays: Arrays) -> None:
    """Write as many bytes as Orbax will. Were it to meet a full disk, each of its threads would print a traceback."""
    with probe.open("wb") as file:
        for array in arrays.values():
            file.write(bytes(array.nbytes + _BYTES_PER_ARRAY))
        file.write(bytes(_BYTES_PER_CHECKPOINT))
        file.truncate(0)


def _write(draft: Path, arrays: Arrays) -> None:
    # Keys of observations and states may hold slashes, which would be taken for folders.
    small = {urllib.parse.quote(name, safe=""): array for name, array in arrays.items()}
    # Orbax makes its own folder, and stores the files' checksums, so they wait beside it.
    (files := draft.with_suffix(".draft-buffer")).mkdir(parents=True)
    for name in [name for name in small if _BUFFER.match(name)]:
        small[_FILE_CHECKSUM + name] = np.array(_write_npy(files / f"{name}.npy", small.pop(name)), np.uint32)
    small = {name: np.asarray(array) for name, array in small.items()}  # Orbax gives a scalar back in another type
    _check_room(files / "probe", small)
    with _checkpointer() as checkpointer:
        checkpointer.save(draft.absolute(), small | {_CHECKSUM: np.array(_checksum(small), np.uint32)})
    for file in list(files.glob("*.npy")):
        file.rename(draft / file.name)


def save(folder: Path, env_steps: int, arrays: Arrays, keep: int | None = 2) -> None:
    """Write under another name, rename, and only then drop all but this and the `keep - 1` before it, if given."""
    path, draft = folder / str(env_steps), folder / f"{env_steps}.draft"
    _remove_drafts(folder)
    try:
        _write(draft, arrays)
        if keep == 1:  # there will be none to fall back on
            _read(draft, with_buffer=False)
        draft.rename(path)
    except Exception as error:
        raise OSError(f"Cannot write {path} ({_reason(error)}). Earlier checkpoints are whole.") from None
    finally:
        _remove_drafts(folder)
    if keep:
        kept = [other for other in finished(folder) if int(other.name) <= env_steps][-keep:]
        for other in set(finished(folder)) - set(kept):
            remove(other)


def _read(path: Path, with_buffer: bool) -> Checkpoint:
    with _checkpointer() as checkpointer:
        arrays = dict(checkpointer.restore(path.absolute()))
    if _CHECKSUM in arrays and int(arrays.pop(_CHECKSUM)) != _checksum(arrays):
        raise ValueError("its checksum differs")
    for name in [name for name in arrays if name.startswith(_FILE_CHECKSUM)]:
        file, checksum = path / f"{name.removeprefix(_FILE_CHECKSUM)}.npy", int(arrays.pop(name))
        if with_buffer and not (file.is_file() and _file_checksum(file) == checksum):
            raise ValueError(f"{file.name} {'has changed' if file.exists() else 'is missing'}")
    if with_buffer:
        arrays |= {file.stem: np.load(file, "r", allow_pickle=False) for file in path.glob("*.npy")}
    return Checkpoint(path, {urllib.parse.unquote(name): array for name, array in arrays.items()})


def read(path: Path, with_buffer: bool = False) -> Checkpoint:
    try:
        return _read(path, with_buffer)
    except Exception as error:
        raise ValueError(f"{path} is damaged or incomplete ({_reason(error)})") from None


def newest(folder: Path, with_buffer: bool = True) -> Checkpoint | None:
    """The newest checkpoint that can be read, or None if none was ever finished. Only resuming needs the buffer."""
    problems: list[str] = []
    for path in reversed(finished(folder)):
        try:
            checkpoint = read(path, with_buffer)
        except ValueError as error:
            problems.append(str(error))
            continue
        if problems:
            warnings.warn(f"{'; '.join(problems)}. Using {path} instead.", stacklevel=2)
        return checkpoint
    if problems:
        cure = " If only replay files are lost, init_from starts a new run from the weights." * (".npy" in problems[0])
        raise ValueError(f"No checkpoint can be read: {'; '.join(problems)}.{cure}")
    return None


def set_aside_after(folder: Path, env_steps: int, suffix: str = ".damaged") -> None:
    """Rename later checkpoints, such as the damaged ones that `newest` passed over, so that they displace none."""
    for path in finished(folder):
        if int(path.name) > env_steps:
            remove(aside := path.with_suffix(suffix))
            path.rename(aside)
