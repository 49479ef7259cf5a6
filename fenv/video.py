"""Recording episodes as one tiled video."""

import base64
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from .bridge.arrays import as_rgb
from .bridge.callback.main_thread import run
from .checks import check_count, import_extra
from .env import Env
from .physics.data import load
from .physics.scenes import Scene, scene_of, scene_shapes
from .policy import Policy
from .rollouts import start_rollout, step_batch

Draw = Callable[[Any, np.ndarray], np.ndarray]  # some rows of a batch of states, as tiles

MAX_TILES = 256
MAX_SIDE = 4096
_GAP = 2
_MOST_FPS = 30  # of a MuJoCo model, whose pictures are slow without a GPU
_FORMATS = {
    ".mp4": ["-c:v", "libx264", "-pix_fmt", "yuv420p", "-crf", "20", "-movflags", "+faststart"],
    # A palette per frame, since one for the whole video would hold every frame in memory.
    ".gif": ["-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=bayer"],
}


@dataclasses.dataclass(frozen=True)
class Video:
    """A recording on disk. As the last expression of a notebook cell, it plays inline."""

    path: Path
    num_frames: int
    timed_out: bool = False

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        data = base64.b64encode(self.path.read_bytes()).decode()
        if self.path.suffix.lower() == ".gif":
            return f'<img style="max-width:100%" src="data:image/gif;base64,{data}">'
        return f'<video style="max-width:100%" controls autoplay loop muted src="data:video/mp4;base64,{data}"></video>'


def record(
    env: Env,
    policy: Policy,
    key: jax.Array,
    path: str | os.PathLike,
    num_episodes: int | None = None,
    *,
    tile_size: int | None = None,
    camera: str | None = None,
    fps: float | None = None,
    max_steps: int = 1000,
    max_seconds: float = math.inf,
    progress: bool = False,
) -> Video:
    """Play episodes side by side, and stream them to an .mp4 or .gif file as a grid.

    There may be 256 tiles, and 4,096 pixels in a row of them. A dimmed tile keeps the picture from before the last
    action, since the env has restarted by then. An existing file is replaced only by a whole new one.

    Args:
        num_episodes: The number of tiles. By default 1 of a MuJoCo model, and otherwise up to 4.
        tile_size: The longer side of a tile, in pixels. By default 256, or 480 for a single tile.
        camera: One of a MuJoCo model's cameras, in place of the env's choice.
        fps: Steps per second of video. By default real time, where a MuJoCo model gets at most 30 frames a second.
        max_steps: Where the video stops if some episode is still going. A tile dims when its own ends.
        max_seconds: It also stops after drawing for this long, and has then `timed_out`.
        progress: Show a progress bar.
    """
    path = Path(path).expanduser().absolute()
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"Cannot write {path.name}: the name must end in {' or '.join(_FORMATS)}.")
    scene = _plain_scene(env, camera)
    fixed_batch = env.unwrapped.num_envs
    usual = 1 if scene else min(4, fixed_batch or 4)
    tiles = check_count("num_episodes", usual if num_episodes is None else num_episodes, most=MAX_TILES)
    if fixed_batch and tiles > fixed_batch:
        raise ValueError(f"{tiles} episodes side by side need num_envs={tiles}, but the env has {fixed_batch}.")
    columns = math.ceil(math.sqrt(tiles))
    size = (480 if tiles == 1 else 256) if tile_size is None else tile_size
    check_count("tile_size", size, least=16, most=MAX_SIDE // columns)
    check_count("max_steps", max_steps)
    every = math.ceil(env.render_fps / _MOST_FPS) if scene and fps is None else 1
    fps = float(env.render_fps / every if fps is None else fps)
    if not 0 < fps <= 1000:
        raise ValueError(f"fps is {fps:g}, but must be above 0 and at most 1000.")
    ffmpeg = import_extra("imageio_ffmpeg", "video").get_ffmpeg_exe()

    draw = _scene_drawer(env, size, camera) if scene else _picture_drawer(env, size)
    steps = _Steps(max_steps, max_seconds, progress)
    views = _play(env, policy, key, fixed_batch or tiles, tiles, draw, steps, every)
    with contextlib.closing(views):
        count = run(_encode, ffmpeg, (_tile(view, columns) for view in views), path, fps)
    return Video(path, count, steps.timed_out)


@dataclasses.dataclass
class _Steps:
    """Their numbers, from 1. The first one compiles, so the clock starts after it."""

    max_steps: int
    max_seconds: float
    progress: bool
    timed_out: bool = False

    def __iter__(self) -> Iterator[int]:
        yield 1
        deadline = time.monotonic() + self.max_seconds
        later = range(2, self.max_steps + 1)
        pause = 0.2 if sys.stderr.isatty() else 5
        for step in tqdm(
            later, "Drawing", self.max_steps, initial=1, unit=" steps", mininterval=pause, disable=not self.progress
        ):
            if time.monotonic() > deadline:
                self.timed_out = True
                return
            yield step


def _play(
    env: Env, policy: Policy, key: jax.Array, batch: int, tiles: int, draw: Draw, steps: Iterable[int], every: int
) -> Generator[np.ndarray, None, None]:
    """Yield the tiles' pictures after `every` so many steps, until each env has ended its first episode."""
    start_key, key = jax.random.split(key)
    state = jax.jit(start_rollout, static_argnums=3)(env, policy, start_key, batch)
    ended = np.zeros(tiles, bool)
    view = draw(state.env_state, np.arange(tiles))
    yield view
    for step in steps:
        state, transition, key = jax.jit(step_batch)(env, policy, state, key)
        just_ended = np.asarray(transition.done)[:tiles] & ~ended
        ended |= just_ended
        # An ended env already shows its next episode, so its tile keeps the picture before.
        view[just_ended] //= 2
        if ended.all():
            yield view
            return
        if step % every == 0:
            view[~ended] = draw(state.env_state, np.flatnonzero(~ended))
            yield view


def _plain_scene(env: Env, camera: str | None) -> Scene | None:
    """Its shapes, if the env's picture is just that of a MuJoCo model."""
    scene = scene_shapes(env)
    if scene and scene.is_whole_picture:
        return scene
    if camera is not None:
        raise ValueError(
            f"camera is {camera!r}, but this env's render does not just return a picture from fenv's MuJoCo. "
            "Leave it out, and choose the camera in render, or with the simulator's own option, such as camera_name."
        )
    return None


def _scene_drawer(env: Env, size: int, camera: str | None) -> Draw:
    """It draws at the tile's own size, and only the rows that are asked for."""

    def draw(states: Any, rows: np.ndarray) -> np.ndarray:
        scenes = jax.device_get(_scenes_of(env, states))
        height, width = scenes.size
        scenes = scenes.replace(camera=scenes.camera if camera is None else camera, size=_scaled(height, width, size))
        return np.stack([load("camera").draw_scene(jax.tree.map(operator.itemgetter(row), scenes)) for row in rows])

    return draw


@jax.jit
def _scenes_of(env: Env, states: Any) -> Any:
    return jax.vmap(functools.partial(scene_of, env))(states)


def _picture_drawer(env: Env, size: int) -> Draw:
    # A simulator cannot be an argument, since only it knows the size of its pictures.
    render = functools.partial(_pictures_of, env) if env.device is None else jax.jit(jax.vmap(env.render))
    return lambda states, rows: _resize(np.asarray(render(states))[rows], size)


@jax.jit
def _pictures_of(env: Env, states: Any) -> jax.Array:
    return jax.vmap(env.render)(states)


def _scaled(height: int, width: int, size: int) -> tuple[int, int]:
    """H.264 needs even sides."""
    scale = size / max(height, width)
    return max(2, 2 * round(height * scale / 2)), max(2, 2 * round(width * scale / 2))


def _resize(pictures: np.ndarray, size: int) -> np.ndarray:
    if pictures.dtype != np.uint8:
        raise ValueError(f"render gave {pictures.dtype}{list(pictures.shape[1:])}, but must give uint8 [H, W, 3].")
    pictures = as_rgb(pictures)
    image = import_extra("PIL.Image", "video")
    height, width = _scaled(pictures.shape[1], pictures.shape[2], size)
    method = image.Resampling.LANCZOS if size < max(pictures.shape[1:3]) else image.Resampling.NEAREST
    return np.stack([image.fromarray(picture).resize((width, height), method) for picture in pictures])


def _tile(pictures: np.ndarray, columns: int) -> np.ndarray:
    spare = -len(pictures) % columns
    padded = np.pad(pictures, ((0, spare), (0, _GAP), (0, _GAP), (0, 0)), constant_values=40)
    _, height, width, _ = padded.shape
    grid = padded.reshape(-1, columns, height, width, 3).swapaxes(1, 2).reshape(-1, columns * width, 3)
    return grid[:-_GAP, :-_GAP]


def _encode(ffmpeg: str, frames: Iterator[np.ndarray], path: Path, fps: float) -> int:
    """Pipe frames to ffmpeg, and count them. An earlier file is replaced only by a whole new one.

    `imageio_ffmpeg.write_frames` would not notice that ffmpeg has failed, as on a full disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    first = next(frames)
    source = f"-f rawvideo -pix_fmt rgb24 -s {first.shape[1]}x{first.shape[0]} -r {fps} -i -".split()
    suffix = path.suffix.lower()
    count = 0
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, tempfile.TemporaryFile() as log:
        command = [ffmpeg, "-v", "error", *source, *_FORMATS[suffix], f"video{suffix}"]
        encoder = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, cwd=folder)
        with contextlib.suppress(BrokenPipeError), encoder:  # if ffmpeg stops, its log says why
            for frame in itertools.chain([first], frames):
                encoder.stdin.write(frame.tobytes())  # type: ignore[union-attr]
                count += 1
        if encoder.wait():
            log.seek(0)
            raise RuntimeError(f"ffmpeg could not write {path}: {log.read().decode(errors='replace')}")
        Path(folder, f"video{suffix}").replace(path)
    return count
