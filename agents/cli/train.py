"""`fenv train`, and the flags that `fenv sweep` shares with it."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from typing import Any

import jax
import tyro

from ..training.fitting import fit
from . import flags
from .flags import Id, Imports, Name, OptionalCount, OptionalPath, Pairs, Seconds, Table
from .jax_setup import join_processes, use_cpu_devices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    env: Id = ""
    """An id such as CartPole-v1 or maniskill/PushCube-v1. See `fenv list`."""
    agent: Name = None
    """ppo (the default), sac, distill, or your own as MODULE:CLASS. Its settings are flags too."""
    preset: Name = None
    """Start from the settings of this other task."""
    config: OptionalPath = None
    """A TOML file with any of these flags as keys. Flags win over it."""
    out: OptionalPath = None
    """A new or empty folder. By default, a new one under runs/."""
    resume: bool = False
    """Resume the run in --out, or without --out the newest run with these settings. If there is none, start it."""
    num_workers: int = 0
    """Processes that host a simulator's envs; 0 is this one."""
    env_option: Pairs = ()
    """A keyword for fenv.make, such as gravity=3.7 or frame_skip=4. May be repeated."""
    env_options: Table = None
    modules: Imports = ()
    """A module that registers your env. May be repeated."""
    cpu_devices: OptionalCount = None
    """Make JAX treat the CPU as this many devices."""
    settings: tyro.conf.Suppress[Any] = None

    def keywords(self, function: Callable) -> dict[str, Any]:
        """For `fit` or `sweep`. Each flag is the keyword of its name."""
        given = {name: value for name, value in vars(self).items() if name in inspect.signature(function).parameters}
        return given | {
            "imports": flags.imported(self.modules),
            "agent": self.agent and flags.agent_named(self.agent),
            "settings": flags.given_settings(self.settings),
            "env_options": flags.parse_env_options(self.env_option, self.env_options, self.num_workers),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(Training):
    seed: OptionalCount = None
    """Random seed. By default 0."""
    init_from: OptionalPath = None
    """A run whose weights, normalisers and network sizes this one starts from."""
    eval_every: OptionalCount = None
    """Env steps between evaluations, or 0 for none. The policy with the best score is kept."""
    eval_episodes: OptionalCount = None
    """Episodes of each evaluation, the final one included. By default 100."""
    eval_env: Name = None
    """Another id to evaluate in, such as the task without its noise and penalties."""
    eval_env_option: Pairs = ()
    """A keyword for making the env to evaluate in. May be repeated."""
    eval_env_options: Table = None
    checkpoint_seconds: Seconds = None
    """The time between checkpoints. By default 60."""
    tensorboard: bool = False
    """Also log for TensorBoard."""
    data_parallel: bool = False
    """Split the envs over all devices."""
    distributed: bool = False
    """Train data-parallel with the other processes of this SLURM or MPI job."""
    coordinator: Name = None
    """Without SLURM or MPI: the HOST:PORT where process 0 listens."""
    num_processes: OptionalCount = None
    """Without SLURM or MPI: the number of processes."""
    process_id: OptionalCount = None
    """Without SLURM or MPI: this process's number, from 0."""

    def run(self) -> None:
        use_cpu_devices(self.cpu_devices)
        job = self.coordinator, self.num_processes, self.process_id
        if distributed := self.distributed or job != (None, None, None):
            join_processes(*job)
        given = self.keywords(fit)
        given["data_parallel"] |= distributed
        given["tensorboard"] = self.tensorboard or None
        given["eval_env_options"] = flags.parse_env_options(
            self.eval_env_option, self.eval_env_options, flag="--eval-env-option"
        )
        result = fit(**given)
        if jax.process_index() == 0:
            print(json.dumps(result.summary, indent=2))
