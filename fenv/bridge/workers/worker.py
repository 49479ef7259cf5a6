"""The job of each worker process of a pool."""

import itertools
import pickle
import warnings
from typing import Any, get_args

from ..episodes import start_episodes
from ..instances import Instances, Notice
from ..spec import Operation, Spec

# A step is one byte each way. A command names the operation, and whether it starts from a snapshot.
COMMANDS = list(itertools.product(get_args(Operation), (False, True)))


class Job:
    """One worker's share of the batch."""

    def start(self, pickled: bytes) -> tuple[Spec, list[str]]:
        """Build the envs. Their warnings go to the pool, which shows each once."""
        factory, num_envs, options = pickle.loads(pickled)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            self._episodes = start_episodes(factory, num_envs, options)
        return self._episodes.spec, [str(warning.message) for warning in caught]

    def attach(self, shared: dict[str, Any], first_row: int) -> None:
        self._shared = shared
        if isinstance(self._episodes.simulator, Instances):
            self._episodes.simulator.share_progress(first_row, shared["busy"])

    def run(self, command: int) -> Any:
        operation, restores = COMMANDS[command]
        inputs = self._shared["inputs"] if restores else {**self._shared["inputs"], "snapshot": {}}
        return self._episodes.run(operation, inputs, self._shared["outputs"])

    def reach(self, message: bytes) -> bytes:
        import cloudpickle  # late, so that fenv imports on a machine that has JAX alone

        request = pickle.loads(message)
        results = self._episodes.reach(*request)
        try:
            return cloudpickle.dumps(results)
        except Exception as error:
            raise TypeError(f"The result of {request[1]} cannot leave its worker: {error}") from None

    def close(self) -> None:
        self._episodes.close()
