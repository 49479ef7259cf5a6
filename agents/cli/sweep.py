"""`fenv sweep`, and the text of its lists and ranges."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from ..sweeps.space import Range
from ..sweeps.sweeping import sweep
from . import flags
from .flags import Count, OptionalCount, Pairs, Table, parse_value, split_pair
from .jax_setup import use_cpu_devices, use_every_core
from .train import Training


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep(Training):
    vary: Pairs = ()
    """A list, gamma=0.9,0.99, or a range, gamma=0.9..0.99 or learning_rate=log:1e-4..1e-2. Write the env's settings
    as env.gravity=5,10, and compare as in agent=ppo,sac or env=CartPole-v1,Acrobot-v1. May be
    repeated. In a --config file, these go under [vary]."""
    space: Table = None
    seeds: OptionalCount = None
    """How many seeds to train at each point. By default 3."""
    samples: OptionalCount = None
    """How many points to draw from the ranges."""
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
        print(result := sweep(**given | {"space": space, "out": self.out or True}))
        if result.best is None:
            raise FloatingPointError("Every member diverged. Try lower learning rates, or fenv.check_env on the env.")
        print(f"The best policy is in {result.folder}/best")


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
