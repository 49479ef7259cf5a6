"""JAX's devices and processes. The command line sets them up; importing the library does not."""

import os

import jax
from jax._src import xla_bridge

from ..checks import check_count

_HEARTBEAT_SECONDS = 60
_MOST_CORES = 64


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_started() -> bool:
    """JAX has, in a program that calls `main`, whose devices must stay as they are."""
    return bool(xla_bridge.backends_are_initialized())


def is_cpu_chosen() -> bool:
    """Whether the user has set its devices or its threads."""
    is_flagged = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return is_flagged or "PJRT_NPROC" in os.environ or jax.config.values["jax_num_cpu_devices"] > 0


def use_every_core() -> None:
    """One CPU device for each. Small programs keep only one of a device's threads busy."""
    if not (has_started() or is_cpu_chosen()):
        use_cpu_devices(min(num_cores(), _MOST_CORES))


def use_cpu_devices(count: int | None) -> None:
    if count is not None:
        jax.config.update("jax_num_cpu_devices", check_count("--cpu-devices", count, most=1024))


def join_processes(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Connect to the other processes. JAX takes whatever is not given from SLURM, Open MPI or the cloud."""
    host, colon, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and colon and port.isdecimal()):
        raise ValueError(f"--coordinator is {coordinator!r}, but must be HOST:PORT, such as node1:7000.")
    if num_processes is not None:
        check_count("--num-processes", num_processes, most=2**16)
        check_count("--process-id", process_id or 0, least=0, most=num_processes - 1)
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
