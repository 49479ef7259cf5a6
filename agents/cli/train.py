"""`fenv train`, and the flags that `fenv sweep` shares with it."""

import dataclasses
import json
from typing import Any

import jax
import tyro

import fenv

from ..agent import Agent
from ..registry import default_env_options, preset_of
from ..settings import from_json, settings_of
from ..storage import runs
from ..storage.policies import load_policy, stored_agent
from ..storage.transfer import CRITIC_SHAPE, POLICY_SHAPE
from ..training.fitting import fit
from . import flags, stored
from .flags import Id, Imports, Name, OptionalCount, OptionalPath, Pairs, Seconds, Table
from .jax_setup import join_processes, use_cpu_devices

_NATIVE = fenv.registered()  # before any of the user's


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
    default_agent: tyro.conf.Suppress[str] = "ppo"  # `agent`, or else what a stored run implies

    def starting_point(self, run: runs.Run | None, source: runs.Run | None = None) -> tuple[Agent, str, dict[str, Any]]:
        """The agent, the env's id and more keywords of `fit`: from the flags, over a stored run or else the preset."""
        for name in self.modules:
            flags.import_module(name)
        agent_class = stored_agent(run) if run and not self.agent else flags.agent_named(self.default_agent)
        policies = (run.metadata.get("policies", {}) if run else {}) | flags.given_policies(self.settings, agent_class)
        given = flags.given_settings(self.settings, agent_class) | {k: load_policy(v) for k, v in policies.items()}
        options = flags.parse_env_options(self.env_option, self.env_options) | {"num_workers": self.num_workers}
        metadata = {name: value for name, value in {"imports": self.modules, "policies": policies}.items() if value}
        if run:
            env = stored.env_id_of(run, self.env or None, "as the first argument")
            known = {name: value for name, value in run.settings.items() if name in vars(self.settings)}
            settings, options = from_json(known, given), stored.env_options_of(run, env, options)
        elif env := self.env:
            if source and (unused := [name for name in given if name.startswith("initial_")]):
                raise ValueError(f"{unused[0]} has no effect with --init-from, which brings the run's. Leave it out.")
            preset = preset_of(agent_class, self.preset or env, None, options | {"num_envs": given.get("num_envs")})
            settings = preset.settings | (_shapes_of(source, agent_class) if source else {}) | given
            is_suited = not self.preset or _takes_options_of(env, self.preset)
            options = default_env_options(env) | (preset.env_options if is_suited else {}) | options
            metadata |= {"preset": preset.source, "not_carried_over": preset.not_carried_over}
        else:
            raise ValueError("No env was given, and no run to resume. Name one, such as CartPole-v1; see `fenv list`.")
        return agent_class(**settings), env, {"env_options": options, "metadata": metadata}


def _shapes_of(source: runs.Run, agent_class: type[Agent]) -> dict[str, Any]:
    """The settings that the networks of a run to start from were built with."""
    names = {*POLICY_SHAPE, "image_keys", "image_layout", "raw_keys", "normalize_observations", *CRITIC_SHAPE}
    return {name: source.settings[name] for name in names & source.settings.keys() & settings_of(agent_class).keys()}


def _takes_options_of(env: str, other: str) -> bool:
    """A borrowed preset's env options suit the same simulator, or your own wrapper of it."""
    prefix = env.rpartition("/")[0]
    return other.startswith(f"{prefix}/") or not (prefix or env in _NATIVE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(Training):
    seed: OptionalCount = None
    """Decides the networks, the episodes and the actions. By default 0."""
    init_from: OptionalPath = None
    """A run whose weights, normalisers and network sizes this one starts from."""
    eval_every: OptionalCount = None
    """Env steps between evaluations. The policy with the best score is kept."""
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
        out = self.out and self.out.expanduser()
        run = runs.read(out) if self.resume and out and runs.exists(out) else None
        source = runs.read(self.init_from.expanduser()) if self.init_from and not run else None
        agent, env, keywords = self.starting_point(run, source)
        own: dict[str, Any] = vars(self) | {"tensorboard": self.tensorboard or None}
        given = {name: own[name] for name in (*runs.REPORTING, "seed", "init_from") if own[name] is not None}
        options = flags.parse_env_options(self.eval_env_option, self.eval_env_options, "--eval-env-option")
        given["eval_env_options"] = options
        if run:
            given = {"seed": run.seed, **run.reporting, **given, **stored.evaluation_of(run, self.eval_env, options)}
        with stored.hinting_imports(run, self.modules):
            keywords |= given | {"resume": self.resume, "data_parallel": self.data_parallel or distributed}
            result = fit(agent, env, out, **keywords)
        if jax.process_index() == 0:
            print(json.dumps(result.summary, indent=2))
