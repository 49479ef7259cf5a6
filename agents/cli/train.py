"""`fenv train`, and the flags that `fenv sweep` shares with it."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

import jax
import tyro

from ..agent import Agent
from ..registry import preset_of
from ..settings import from_json
from ..storage import runs
from ..storage.policies import stored_agent
from ..training.fitting import fit
from . import stored
from .flags import (
    Imports,
    Name,
    OptionalCount,
    Pairs,
    Seconds,
    Table,
    agent_named,
    given_settings,
    import_module,
    parse_env_options,
)
from .jax_setup import join_processes, use_cpu_devices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    env: tyro.conf.Positional[str] = ""  # An id such as CartPole-v1 or maniskill/PushCube-v1. See `fenv list`.
    agent: Name = None  # ppo, which is the default, or your own as MODULE:CLASS. Its settings are flags too.
    preset: Name = None  # Start from the settings of this other task.
    config: Path | None = None  # A TOML file with any of these flags as keys. Flags win over it.
    out: Path | None = None  # A new or empty folder. By default, a new one under runs/.
    resume: bool = False  # Resume --out from its own settings, or else what this same command began.
    num_workers: int = 0  # Processes that host a simulator's envs; 0 is this one.
    env_option: Pairs = ()  # A keyword for fenv.make, such as gravity=3.7 or frame_skip=4. May be repeated.
    env_options: Table = None
    modules: Imports = ()  # A module that registers your env. May be repeated.
    cpu_devices: OptionalCount = None  # Make JAX treat the CPU as this many devices.
    settings: tyro.conf.Suppress[Any] = None

    def starting_point(self, run: runs.Run | None) -> tuple[Agent, str, dict[str, Any]]:
        """The agent, the env's id and more keywords of `fit`: from the flags, over a stored run or else the preset."""
        for name in self.modules:
            import_module(name)
        agent_class = stored_agent(run) if run and not self.agent else agent_named(self.agent or "ppo")
        given, options = (
            given_settings(self.settings, agent_class),
            parse_env_options(self.env_option, self.env_options),
        )
        workers, imports = {"num_workers": self.num_workers}, {"imports": list(self.modules)} if self.modules else {}
        if run:
            env = stored.env_id_of(run, self.env or None, "as the first argument")
            known = {name: value for name, value in run.settings.items() if name in vars(self.settings)}
            options = stored.env_options_of(run, env, options) | workers
            return agent_class(**from_json(known, given)), env, {"env_options": options, "metadata": imports}
        if not self.env:
            raise ValueError("No env was given, and no run to resume. Name one, such as CartPole-v1; see `fenv list`.")
        preset = preset_of(
            agent_class, self.preset or self.env, None, options | workers | {"num_envs": given.get("num_envs")}
        )
        if self.preset and preset.source.startswith("a guess"):
            warnings.warn(f"--preset {self.preset} is {preset.source}.", stacklevel=1)
        masks = {"action_mask": "auto"} if self.env.startswith(("gymnasium/", "gym/")) else {}
        metadata = {"preset": preset.source, "not_carried_over": preset.not_carried_over, **imports}
        keywords = {"env_options": masks | preset.env_options | options | workers, "metadata": metadata}
        return agent_class(**preset.settings | given), self.env, keywords


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(Training):
    seed: OptionalCount = None  # Decides the networks, the episodes and the actions. By default 0.
    eval_every: OptionalCount = None  # Env steps between evaluations, of which the best policy is kept.
    eval_episodes: OptionalCount = None  # Episodes of each evaluation, the final one included. By default 100.
    eval_env: Name = None  # Another id to evaluate in, such as the task without its noise and penalties.
    eval_env_option: Pairs = ()  # A keyword for making the env to evaluate in. May be repeated.
    eval_env_options: Table = None
    checkpoint_seconds: Seconds = None  # The time between checkpoints. By default 60.
    tensorboard: bool = False  # Also log for TensorBoard.
    data_parallel: bool = False  # Split the envs over all devices.
    distributed: bool = False  # Train data-parallel with the other processes of this SLURM or MPI job.
    coordinator: Name = None  # Without such a job: the HOST:PORT where process 0 listens.
    num_processes: OptionalCount = None  # Without such a job: how many take part.
    process_id: OptionalCount = None  # Without such a job: which one this is, from 0.

    def run(self) -> None:
        use_cpu_devices(self.cpu_devices)
        job = self.coordinator, self.num_processes, self.process_id
        if distributed := self.distributed or job != (None, None, None):
            join_processes(*job)
        out = self.out and self.out.expanduser()
        run = runs.read(out) if self.resume and out and runs.exists(out) else None
        agent, env, keywords = self.starting_point(run)
        flags = vars(self) | {"tensorboard": self.tensorboard or None}
        given = {name: flags[name] for name in (*runs.REPORTING, "seed") if flags[name] is not None}
        given["eval_env_options"] = parse_env_options(self.eval_env_option, self.eval_env_options)
        if run:
            given = (
                {"seed": run.seed}
                | run.reporting
                | given
                | stored.evaluation_of(run, self.eval_env, given["eval_env_options"])
            )
        with stored.hinting_imports(run, self.modules):
            result = fit(
                agent, env, out, resume=self.resume, data_parallel=self.data_parallel or distributed, **keywords | given
            )
        if jax.process_index() == 0:
            print(json.dumps(result.summary, indent=2))
