"""`fenv train` and `fenv sweep`, and the text of a sweep's lists and ranges."""

import dataclasses
import functools
import inspect
import json
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import jax
import tyro

from ..sweeps.config_file import CONFIG
from ..sweeps.space import Range
from ..sweeps.sweeping import sweep
from ..training.fitting import fit
from . import flags
from .devices import has_started, is_cpu_chosen, join_processes, use_cpu_devices, use_every_core
from .flags import Count, Id, Imports, Name, OptionalCount, OptionalPath, Pairs, Seconds, Table, parse_value, split_pair
from .threads import suit_cpu_to


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    env: Id = ""
    """An id such as CartPole-v1 or maniskill/PushCube-v1. See `fenv list`."""
    agent: Name = None
    """ppo (the default), sac, distill, or your own as MODULE:CLASS. Its settings are flags too."""
    preset: Name = None
    """Start from the settings of this other task, or with none from the agent's defaults."""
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
    wandb: Name = None
    """Also log to this Weights & Biases project, which may be ENTITY/PROJECT."""
    cpu_devices: OptionalCount = None
    """Make JAX treat the CPU as this many devices. By default, as many as suit the work."""
    settings: tyro.conf.Suppress[Any] = None

    def keywords(self, function: Callable) -> dict[str, Any]:
        """For `fit` or `sweep`. Each flag is the keyword of its name."""
        parameters = inspect.signature(function).parameters
        given = {name: value for name, value in vars(self).items() if name in parameters}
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
    """A run whose weights, normalisers and network sizes this one starts from: a folder, RUN@STEP or RUN@best."""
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
    keep_every: OptionalCount = None
    """Env steps between the policies that are kept, which RUN@STEP then names."""
    record_every: OptionalCount = None
    """Env steps between videos."""
    tensorboard: bool = False
    """Also log for TensorBoard."""
    data_parallel: bool = False
    """Split the envs over all GPUs, or over --cpu-devices. Otherwise a CPU's run is split where that is faster."""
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
        is_own_process = not (distributed or has_started())  # asked before the user's modules can start JAX
        given = self.keywords(fit)
        given["data_parallel"] |= distributed
        if is_own_process and not is_cpu_chosen():
            given["data_parallel"] = functools.partial(suit_cpu_to, on_accelerator=self.data_parallel)
        given["tensorboard"] = self.tensorboard or None
        given["eval_env_options"] = flags.parse_env_options(
            self.eval_env_option, self.eval_env_options, flag="--eval-env-option"
        )
        result = fit(**given)
        if jax.process_index() == 0:
            print(json.dumps(result.summary, indent=2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep(Training):
    vary: Pairs = ()
    """A list, gamma=0.9,0.99, or a range, gamma=0.9..0.99 or learning_rate=log:1e-4..1e-2. Write the env's settings
    as env.gravity=5,10, and compare as in agent=ppo,sac or env=CartPole-v1,Acrobot-v1. May be
    repeated. In a --config file, these go under [vary]."""
    space: Table = None
    seeds: OptionalCount = None
    """How many seeds to train at each point. By default 3, or up to 5 with --halving."""
    samples: OptionalCount = None
    """How many points to draw from the ranges. With no --vary, those are the agent's own, around the preset."""
    halving: bool = False
    """Train every point on one seed, and give the other seeds only to those that lead."""
    sampler: str = "sobol"
    """sobol, which is quasi-random, or random."""
    search_seed: Count = 0
    """Decides the points that are drawn, and the choices of population-based training."""
    pbt_every: OptionalCount = None
    """Train as one population, whose worst are replaced after every so many env steps."""
    metric: str = "eval_return_mean"
    """What to rank by: eval_return_mean, success_once, success_at_end, or auc (the area under the curve)."""
    stochastic: bool = False
    """Sample the actions of the final evaluation."""
    confirm_seeds: OptionalCount = None
    """How many fresh seeds the winner trains on again, for the score to report. By default up to 8. Given a count,
    the base settings train beside it. 0 skips this."""
    eval_episodes: Count = 100
    """Episodes of each member's evaluation."""
    max_members: OptionalCount = None
    """The most members to train at a time. By default, as many as fit in memory."""
    checkpoint_seconds: float = 60.0
    """The time between checkpoints."""

    def run(self) -> None:
        use_every_core() if self.cpu_devices is None else use_cpu_devices(self.cpu_devices)
        given, space = self.keywords(sweep), space_of(self.vary, self.space)
        if "agent" in space:
            space["agent"] = [flags.agent_named(str(name)) for name in space["agent"]]
        given["space"] = space
        given["out"] = self.out or True
        print(result := sweep(**given))
        if result.best is None:
            raise FloatingPointError("Every member diverged. Try lower learning rates, or fenv.check_env on the env.")
        print(f"The best policy is in {result.folder}/best")
        if result.folder and (config := result.folder / CONFIG).exists():
            print(f"To train with the winner's settings: fenv train --config {shlex.quote(str(config))}")


def space_of(pairs: Sequence[str], from_file: Any) -> dict[str, Any]:
    space = dict(from_file) if isinstance(from_file, dict) else {}
    if isinstance(space.get("env"), dict):  # TOML reads `env.gravity = ...` as a table
        space |= {f"env.{name}": values for name, values in space.pop("env").items()}
    given: dict[str, str] = {}
    for name, text in (split_pair("--vary", pair, "gamma=0.9,0.99") for pair in pairs):
        if name in given:
            raise ValueError(f"--vary names {name} twice. Give all its values once, as in gamma=0.9,0.99.")
        given[name] = text
    space = {name: _values(values) for name, values in (space | given).items()}
    if "agent" in space and not (isinstance(space["agent"], list) and space["agent"]):
        raise ValueError("Agents are varied by a list of names, as in agent=ppo,sac.")
    return space


def _values(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if ends := re.fullmatch(r"\s*(log:)?(.+?)\.\.(.+)", given):
        return Range(_number_or_text(ends[2]), _number_or_text(ends[3]), log=bool(ends[1]))
    # A comma within brackets belongs to one value, as in hidden_sizes=[64,64],[256].
    words = re.findall(r"\s*\[[^\]]*\]|[^,]+", given)
    return [_number_or_text(word) for word in words if word.strip()]


def _number_or_text(word: str) -> Any:
    value = parse_value(word.strip())
    try:
        return float(value) if isinstance(value, str) else value  # .5 and inf, which JSON lacks
    except ValueError:
        return value
