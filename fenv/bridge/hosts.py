"""Where the envs live: in this process, or in a `Pool` of workers. Each has `Episodes` for its share."""

from typing import Any

import jax
import numpy as np

from .episodes import NOT_STAGGERED, EpisodeOptions, Episodes, next_seeds
from .simulator import closed_on_error
from .spec import Operation, agree, nearest_actions
from .workers.pool import Pool


class InProcess(Episodes):
    """`run` fills every array of its outputs, or returns frames. `reach` gives each task's answer to a request.

    Attributes:
        is_borrowed: Whether the user built what it steps, and may go on using that.
        task_ids: Of the objects in this process that it steps.
    """

    def __init__(self, factory: Any, num_envs: int, options: EpisodeOptions):
        super().__init__(factory, num_envs, options)
        with closed_on_error(self):
            self.needs_main_thread = self.simulator.needs_main_thread
            self.is_borrowed = self.simulator._is_borrowed
            self.task_ids = frozenset(id(getattr(task, "unwrapped", task)) for task in self.simulator.task_copies())
            self.spec, plan = agree([self.facts], num_envs, options)
            self.prepare(**plan)


Host = InProcess | Pool


def check_rewind(host: Host) -> None:
    """Refuse a simulator whose snapshots visibly miss something, by replaying one step."""
    num_envs = host.spec.num_envs

    def call(operation: Operation, **inputs: Any) -> dict[str, Any]:
        outputs = jax.tree.map(lambda leaf: np.zeros((num_envs, *leaf.shape), leaf.dtype), host.spec.outputs(operation))
        host.run(operation, inputs | {"time_used": np.full(num_envs, NOT_STAGGERED)}, outputs)
        return outputs

    seeds = np.arange(num_envs, dtype=np.int64)
    action = nearest_actions(1, host.spec.action_space, num_envs)  # an idle one might change nothing
    start = call("reset", seed=seeds)["snapshot"]
    first = call("step", snapshot=start, action=action)
    call("step", snapshot=call("reset", seed=next_seeds(seeds))["snapshot"], action=action)
    again = call("step", snapshot=start, action=action)
    for (path, one), other in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(again), strict=True):
        is_image = one.dtype.kind in "iu" and one.ndim >= 4  # renderers need not repeat to the pixel
        if not is_image and not np.allclose(one, other, atol=1e-3, equal_nan=True):
            raise ValueError(
                f"rewind=True is not available: a replayed step gave another {jax.tree_util.keystr(path)}, "
                "so this task keeps state outside its snapshots. Leave rewind out."
            )
