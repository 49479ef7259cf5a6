"""What a stateful simulator implements to join fenv."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from . import own_code, packages, tasks
from .arrays import StepResult


class Simulator(abc.ABC):
    """A batch of `num_envs` envs that never reset on their own.

    Every array has the batch as its first axis, and is nested as its space is. Results are copied
    before the next call, so buffers may be reused. The action is the simulator's own to keep or change.

    Attributes:
        observation_space: Of one env, as a space of fenv, Gymnasium or Gym. 64-bit values reach JAX as 32-bit ones.
        action_space: Of one env.
        info_space: A Dict space of the `info` keys that reach JAX, if any do.
        last_info: The `info` keys whose flags keep their last value under `frame_skip`, and do not mean "ever".
        sparse_info: The `info` keys that are NaN on steps with nothing to report, and so after a reset.
        max_episode_steps: The task's time limit, if the bridge is to apply it.
        torch_device: None to exchange NumPy arrays, or the device of the torch tensors to exchange.
        render_device: A second GPU that some of those tensors come from, such as camera images.
        physics_device: Where it computes, if that is not `torch_device`: a GPU behind NumPy arrays, say.
        cuda_stream: The `torch.cuda.Stream` on which all its results are ordered, and which is current during
            its methods. With None, it may use any stream, and the bridge waits for whole GPUs.
        has_curriculum: Whether stepping or resetting changes what later episodes are like.
        needs_main_thread: Whether every call must come from the main thread. See `fenv.run`.
        render_fps: Steps per second of real time.
    """

    num_envs: int
    observation_space: Any
    action_space: Any
    info_space: Any = None
    last_info: tuple[str, ...] = ()
    sparse_info: tuple[str, ...] = ()
    max_episode_steps: int | None = None
    torch_device: str | None = None
    render_device: str | None = None
    physics_device: str | None = None
    cuda_stream: Any = None
    has_curriculum: bool = False
    needs_main_thread: bool = False
    render_fps: float = 30.0
    _is_borrowed = False

    @abc.abstractmethod
    def step(self, action: Any) -> StepResult:
        """Return `obs, reward, terminated, truncated, info`. An env that ended gives its last observation."""

    @abc.abstractmethod
    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        """Start new episodes where `mask` is true. Return a full batch of `obs`; only those rows are read."""

    def reset(self, seeds: np.ndarray) -> Any:
        """Start over, so that all that follows depends on `seeds` alone."""
        return self.reset_rows(np.ones(self.num_envs, bool), seeds)

    def reset_rows_on_device(self, device_mask: Any, mask: np.ndarray, seeds: np.ndarray) -> Any:
        """Called in place of `reset_rows` when the bridge has `mask` as a tensor too, which saves a copy."""
        return self.reset_rows(mask, seeds)

    def stagger(self, fractions: np.ndarray) -> None:  # noqa: B027
        """Count these fractions, in [0, 1), of the simulator's own time limit as already used.

        `env.staggered()` calls it right after `reset`. The bridge does the same for `max_episode_steps`.
        """

    def step_rows(self, mask: np.ndarray, action: Any) -> StepResult:
        """Step during `frame_skip`, when the rows outside `mask` have ended. Their results are ignored.

        Override this if those rows must not be stepped.
        """
        return self.step(action)

    def render(self) -> Any:
        """Return uint8 `[num_envs, height, width, 3]`. Grey and RGBA frames are converted."""
        raise NotImplementedError(f"{type(self).__name__} cannot be drawn: it has no render method.")

    def snapshot(self) -> Any:
        """Return a nested dict of batched arrays from which `restore` continues. Needed for `rewind=True`."""
        raise NotImplementedError("this simulator cannot save and restore its state")

    def restore(self, snapshot: Any) -> None:
        """Put every env in the state of its row of `snapshot`, which may have come from another row."""
        raise NotImplementedError("this simulator cannot save and restore its state")

    def task_copies(self) -> Sequence[Any]:
        """The objects that `env.call`, `env.get_attr` and `env.set_attr` reach. By default, the simulator itself."""
        return [self]

    def describe(self) -> dict[str, Any]:
        """What `env.describe` says of the task. `control_hz` counts simulator steps."""
        return {}

    def _identify(self) -> dict[str, Any]:
        task = self.task_copies()[0]
        return {"layers": [type(task).__name__], **own_code.identify(task)}

    def _reach(self, operation: str, *request: Any) -> list[Any]:
        """Requests are plain data, since no function can travel to another Python."""
        if operation == "describe":
            return [self.describe()]
        if operation == "identify":
            return [self._identify()]
        if operation == "versions":
            return [packages.imported_versions()]
        return self._reach_tasks(operation, *request)

    def _reach_tasks(self, operation: str, name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return tasks.answer(self.task_copies(), operation, name, args, kwargs)

    def close(self) -> None:  # noqa: B027
        """Release whatever the simulator holds."""


@contextlib.contextmanager
def closed_on_error(resource: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        resource.close()
        raise
