"""Workers under this interpreter. Each keeps the episode contract for its share of the batch."""

import dataclasses
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import write
from ..episodes import EpisodeOptions
from ..instances import notify
from ..simulator import Simulator
from ..spec import Operation
from ..streams import Readback
from .group import WorkerGroup
from .worker import COMMANDS

# A fresh interpreter: forking is unsafe under JAX's threads, and multiprocessing's spawn would run the
# user's script again.
_BOOT = (
    "import json, sys; descriptors, sys.path[:] = json.loads(sys.argv.pop()), json.loads(sys.argv.pop()); "
    "from fenv.bridge.workers import guest, worker; guest.link.serve(worker.Job(), *descriptors)"
)


class Pool:
    needs_main_thread = False  # each worker drives its simulator from its own
    names_stream = False  # and orders its streams itself
    is_borrowed, task_ids = False, frozenset[int]()

    def __init__(
        self,
        factory: Callable[[int], Simulator],
        num_envs: int,
        num_workers: int,
        options: EpisodeOptions,
        timeout: float | None,
    ):
        self.readback = Readback()
        self._workers = WorkerGroup(num_envs, num_workers, timeout)
        try:
            self._start(functools.partial(_pickle_job, factory, options), num_envs)
        except BaseException:
            self.close()
            raise

    def _start(self, job: Callable[[int], bytes], num_envs: int) -> None:
        command = [sys.executable, "-u", "-P", "-c", _BOOT, json.dumps(list(map(str, sys.path)))]
        specs, notices = zip(*self._workers.start(command, os.environ, job), strict=True)
        whole = {dataclasses.replace(spec, num_envs=num_envs, torch_device=None) for spec in specs}
        if len(whole) > 1:
            raise ValueError(f"Every env must have the same spaces and info, but the workers differ: {whole}")
        self.spec = spec = whole.pop()
        self.devices = tuple(share.torch_device for share in specs)
        self._workers.share(spec.inputs("reset") | spec.inputs("step"), spec.outputs("step"))
        notify(dict.fromkeys(itertools.chain(*notices)))

    def run(self, operation: Operation, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        results = self._workers.request(COMMANDS.index((operation, bool(inputs.get("snapshot")))), inputs)
        if operation == "render":
            return np.concatenate(results)
        for name, result in self._workers.shared["outputs"].items():
            if name in outputs:
                write(outputs[name], result, name)

    def reach(self, *request: Any) -> list[Any]:
        import cloudpickle

        return self._workers.reach(cloudpickle, *request)

    def close(self) -> None:
        self._workers.close()


def _pickle_job(factory: Any, options: EpisodeOptions, num_envs: int) -> bytes:
    import cloudpickle  # late, so that fenv imports on a machine that has JAX alone

    try:
        return cloudpickle.dumps((factory, num_envs, options))
    except Exception as error:
        raise TypeError(
            f"The env factory cannot be sent to a worker: {error}. Create locks, files and connections "
            "inside the factory, or use num_workers=0."
        ) from error
