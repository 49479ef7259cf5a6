"""The flags that set up JAX's devices and processes. They act before JAX first computes."""

from typing import Annotated

import jax
import tyro

from .flags import check_range

_HEARTBEAT_SECONDS = 60
Address = Annotated[str | None, tyro.conf.arg(metavar="HOST:PORT", help_behavior_hint="")]


def use_cpu_devices(count: int | None) -> None:
    if count is not None:
        check_range("--cpu-devices", count, 1, 1024)
        jax.config.update("jax_num_cpu_devices", count)


def join_processes(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Connect to the other processes. JAX takes whatever is not given from SLURM, Open MPI or the cloud."""
    host, colon, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and colon and port.isdecimal()):
        raise ValueError(f"--coordinator is {coordinator!r}, but must be HOST:PORT, such as node1:7000.")
    if num_processes is not None:
        check_range("--num-processes", num_processes, 1, 2**16)
        check_range("--process-id", process_id or 0, 0, num_processes - 1)
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            # JAX listens on every interface, which a run on one machine has no need of.
            coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1") else None,
        )
    except ValueError as error:
        raise ValueError(
            f"Cannot find the other processes ({error}). Outside SLURM or Open MPI, give --coordinator, "
            "--num-processes and --process-id."
        ) from None
