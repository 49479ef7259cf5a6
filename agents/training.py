"""Training into a run folder, in chunks of about a second, since nothing can interrupt a running XLA loop."""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import fenv

from . import runs
from .plots import plot_learning_curve
from .ppo import PPO, Metrics, TrainState

_MAX_CHUNK = 256
_CHUNK_SECONDS = 0.5
_CHECKPOINT_SECONDS = 60.0
# The leading columns of metrics.csv, after env_steps and seconds.
_FIRST_COLUMNS = ("episodes", "episode_return", "episode_length", "success_once", "success_at_end")


@jax.jit
def _run_chunk(ppo: PPO, env: fenv.Env, state: TrainState, count: int) -> tuple[TrainState, Metrics]:
    """`count` updates. It is traced, so chunks of any length share one compilation."""
    update = jax.jit(PPO.update)  # traced once, for the shapes and for the loop
    shapes = jax.eval_shape(update, ppo, env, state)[1]
    log = jax.tree.map(lambda metric: jnp.zeros(_MAX_CHUNK, metric.dtype), shapes)

    def logged_update(index: jax.Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
        state, metrics = update(ppo, env, carry[0])
        return state, jax.tree.map(lambda column, value: column.at[index].set(value), carry[1], metrics)

    return jax.lax.fori_loop(0, count, logged_update, (state, log))


def _chunks(ppo: PPO, env: fenv.Env, state: TrainState) -> Iterator[tuple[TrainState, list[dict[str, Any]]]]:
    """Yield the state and the rows of metrics.csv after each chunk."""
    batch, total, started = math.prod(ppo.batch_shape(env)), ppo.num_updates(env), time.monotonic()
    done, count = 0, 1
    while done < total:
        count, before = min(count, total - done), time.monotonic() - started
        state, log = _run_chunk(ppo, env, state, count)
        log = jax.device_get(log)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state.actor.params, state.critic))):
            raise FloatingPointError(
                f"The weights became NaN or infinite after step {done * batch:,}; the run folder ends there. "
                "Try fenv.check_env on the env, or a lower --learning-rate."
            )
        each = (time.monotonic() - started - before) / count
        names = [name for name in _FIRST_COLUMNS if name in log] + sorted(set(log) - set(_FIRST_COLUMNS))
        rows = [
            {"env_steps": (done + i + 1) * batch, "seconds": round(before + (i + 1) * each, 3)}
            | {name: log[name][i].item() for name in names}
            for i in range(count)
        ]
        yield state, rows
        done += count
        count = max(1, min(_MAX_CHUNK, int(_CHUNK_SECONDS / max(each, 1e-6))))


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the chunk ends and is saved. A second ends the process."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


def train_into(folder: Path, title: str, ppo: PPO, env: fenv.Env, state: TrainState) -> tuple[TrainState, int]:
    """Train on from `state`, and return the last state and its env steps.

    However training ends, the last finished chunk is saved.
    """
    total = ppo.num_updates(env) * math.prod(ppo.batch_shape(env))
    history: list[dict[str, Any]] = []
    steps, saved_steps, saved_at = 0, 0, time.monotonic()
    bar = tqdm(total=total, unit=" steps", unit_scale=True, mininterval=0.2 if sys.stderr.isatty() else 10)
    with _deferred_interrupt() as interrupted:
        try:
            for state, rows in _chunks(ppo, env, state):  # noqa: B020
                history += rows
                runs.append_metrics(folder, rows)
                steps = rows[-1]["env_steps"]
                _show(bar, rows)
                if interrupted.is_set():
                    raise KeyboardInterrupt
                if time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                    runs.save_checkpoint(folder, state, steps)
                    saved_steps, saved_at = steps, time.monotonic()
        finally:
            bar.close()
            if steps > saved_steps:
                runs.save_checkpoint(folder, state, steps)
            if 0 < steps < total:
                print(f"Stopped early. {folder} holds the first {steps:,} steps.", file=sys.stderr)
            if history:
                plot_learning_curve(history, title, folder / "learning_curve.png")
    return state, steps


def _show(bar: tqdm, rows: list[dict[str, Any]]) -> None:
    if ended := [row for row in rows if row["episodes"]]:
        labels = {"episode_return": "return", "success_once": "success"}
        episodes = sum(row["episodes"] for row in ended)
        means = {
            label: f"{sum(row[name] * row['episodes'] for row in ended) / episodes:.2f}"
            for name, label in labels.items()
            if name in ended[0]
        }
        bar.set_postfix(means, refresh=False)
    bar.update(rows[-1]["env_steps"] - bar.n)
