"""Recording episodes as one tiled video."""

import base64
import contextlib
import dataclasses
import itertools
import math
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from .bridge.arrays import as_rgb
from .bridge.callback.main_thread import run
from .checks import check_count, import_extra
from .env import Env
from .policy import Policy
from .rollouts import start_rollout, step_batch

MAX_TILES = 256
MAX_SIDE = 4096
_GAP = 2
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
    tile_size: int = 256,
    fps: float | None = None,
    max_steps: int = 1000,
) -> Video:
    """Play episodes side by side, and stream them to an .mp4 or .gif file as a grid.

    There may be 256 tiles, and 4,096 pixels in a row of them. A dimmed tile keeps the picture from before the last
    action, since the env has restarted by then. An existing file is replaced only by a whole new one.

    Args:
        num_episodes: The number of tiles: 16, or a simulator's `num_envs` if that is fewer.
        tile_size: The longer side of a tile, in pixels.
        fps: Frames per second; by default real time.
        max_steps: Where the video stops if some episode is still going. A tile dims when its own ends.
    """
    path = Path(path).expanduser().absolute()
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"Cannot write {path.name}: the name must end in {' or '.join(_FORMATS)}.")
    fixed_batch = env.unwrapped.num_envs
    tiles = min(16, fixed_batch or 16) if num_episodes is None else num_episodes
    tiles = check_count("num_episodes", tiles, most=MAX_TILES)
    if fixed_batch and tiles > fixed_batch:
        raise ValueError(f"{tiles} episodes side by side need num_envs={tiles}, but the env has {fixed_batch}.")
    columns = math.ceil(math.sqrt(tiles))
    check_count("tile_size", tile_size, least=16, most=MAX_SIDE // columns)
    check_count("max_steps", max_steps)
    fps = float(env.render_fps if fps is None else fps)
    if not 0 < fps <= 1000:
        raise ValueError(f"fps is {fps:g}, but must be above 0 and at most 1000.")
    ffmpeg = import_extra("imageio_ffmpeg", "video").get_ffmpeg_exe()

    views = _play(env, policy, key, fixed_batch or tiles, tiles, tile_size)
    frames = (_tile(view, columns) for view in itertools.islice(views, max_steps + 1))
    return Video(path, run(_encode, ffmpeg, frames, path, fps))


def _play(env: Env, policy: Policy, key: jax.Array, batch: int, tiles: int, size: int) -> Iterator[np.ndarray]:
    """Yield every env's picture, step by step, until each has ended its first episode."""
    start_key, key = jax.random.split(key)
    state = jax.jit(start_rollout, static_argnums=3)(env, policy, start_key, batch)
    draw = jax.jit(jax.vmap(env.render))
    ended = np.zeros(tiles, bool)
    view = _resize(np.asarray(draw(state.env_state)[:tiles]), size)
    yield view
    while not ended.all():
        state, step, key = jax.jit(step_batch)(env, policy, state, key)
        just_ended = np.asarray(step.done)[:tiles] & ~ended
        ended |= just_ended
        # An ended env already shows its next episode, so its tile keeps the picture before.
        view[just_ended] //= 2
        if not ended.all():
            view[~ended] = _resize(np.asarray(draw(state.env_state)[:tiles])[~ended], size)
        yield view


def _resize(pictures: np.ndarray, size: int) -> np.ndarray:
    if pictures.dtype != np.uint8:
        raise ValueError(f"render gave {pictures.dtype}{list(pictures.shape[1:])}, but must give uint8 [H, W, 3].")
    pictures = as_rgb(pictures)
    image = import_extra("PIL.Image", "video")
    height, width = pictures.shape[1:3]
    scale = size / max(height, width)
    shape = [max(2, 2 * round(side * scale / 2)) for side in (width, height)]  # H.264 needs even sides
    method = image.Resampling.LANCZOS if scale < 1 else image.Resampling.NEAREST
    return np.stack([image.fromarray(picture).resize(shape, method) for picture in pictures])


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
