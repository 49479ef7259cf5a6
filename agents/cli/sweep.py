"""`fenv sweep`, and the text of its lists and ranges."""

import dataclasses
import itertools
import re
from typing import Any

from .. import sweeps
from ..agent import Agent
from ..settings import settings_of, to_json
from ..storage.runs import Run
from ..sweeps.plan import Plan
from . import stored
from .flags import Count, OptionalCount, Pairs, Table, parse_value, split_pair
from .jax_setup import use_cpu_devices, use_every_core
from .train import Training

_PASSED_ON = "samples sampler search_seed pbt_every metric stochastic eval_episodes max_members resume"
_PASSED_ON += " confirm_seeds checkpoint_seconds"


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
        pairs = [split_pair("--vary", pair, "gamma=0.9,0.99") for pair in self.vary]
        if twice := [name for name, _ in pairs if [other for other, _ in pairs].count(name) > 1]:
            raise ValueError(f"--vary names {twice[0]} twice. Give all its values once, as in gamma=0.9,0.99.")
        space = {name: _values(values) for name, values in (_dotted(self.space or {}) | dict(pairs)).items()}
        plan = Plan.read(self.out.expanduser()) if self.resume and self.out else None
        metadata: dict[str, Any] = {}
        env = self.env
        if plan and not env and "env" not in space:
            env = stored.env_id_of(plan.runs[0], None, "as the first argument")

        def preset(env_id: str, agent: str | None = None) -> tuple[Agent, dict[str, Any]]:
            """What `fenv train` would use with these flags, or what the stored sweep did."""
            own = dataclasses.replace(
                self, env=env_id, agent=agent or self.agent, default_agent=agent or self.default_agent
            )
            runs = [
                run for run in (plan.runs if plan else ()) if env_id in ("", run.env_id) and agent in (None, run.agent)
            ]
            base, _, keywords = own.starting_point(
                _before_any_point(runs[0], own.starting_point(None)[0], space) if runs else None
            )
            metadata.update(keywords["metadata"] | metadata)
            return base, keywords["env_options"]

        keywords: Any = {name: getattr(self, name) for name in _PASSED_ON.split()} | {"metadata": metadata}
        with stored.hinting_imports(plan and plan.runs[0], self.modules):
            print(result := sweeps.sweep(preset, env, space, self.seeds, out=self.out or True, **keywords))
        if result.best is None:
            raise FloatingPointError("Every member diverged. Try lower learning rates, or fenv.check_env on the env.")
        print(f"The best policy is in {result.folder}/best")


def _before_any_point(run: Run, fresh: Agent, space: dict[str, Any]) -> Run:
    """A stored member's run, without what the search varies and what followed from that."""
    fixed = [name for name, one in settings_of(type(fresh)).items() if not (one.may_change or one.is_code)]
    automatic = {name: None for name in fixed if getattr(fresh, name) is None}  # each member inherits its own
    varied = {name: to_json(getattr(fresh, name)) for name in space if name in run.settings}
    options = {name: value for name, value in run.env_options.items() if f"env.{name}" not in space}
    return run._replace(settings=run.settings | automatic | varied, env_options=options)


def varied_agents(arguments: list[str], entries: dict[str, Any]) -> list[str]:
    """Their settings are flags too."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    pairs = [pair.partition("=") for flag, pair in itertools.pairwise(words) if flag == "--vary"]
    given = [values for name, _, values in pairs if name.strip() == "agent"]
    from_file = entries["vary"].get("agent") if isinstance(entries.get("vary"), dict) else None
    if not isinstance(names := _values(given[-1] if given else from_file or []), list):
        raise ValueError("Agents are varied by a list of names, as in agent=ppo,sac.")
    return names


def _dotted(space: dict[str, Any]) -> dict[str, Any]:
    """TOML reads `env.gravity = ...` as a table."""
    nested = space["env"] if isinstance(space.get("env"), dict) else {}
    flat = {name: values for name, values in space.items() if values is not nested}
    return flat | {f"env.{name}": values for name, values in nested.items()}


def _values(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if ends := re.fullmatch(r"\s*(log:)?(.+?)\.\.(.+)", given):
        return sweeps.Range(_number_or_text(ends[2]), _number_or_text(ends[3]), log=bool(ends[1]))
    # A comma within brackets belongs to one value, as in hidden_sizes=[64,64],[256].
    words = re.findall(r"\s*\[[^\]]*\]|[^,]+", given)
    return [_number_or_text(word) for word in words if word.strip()]


def _number_or_text(word: str) -> Any:
    value = parse_value(word.strip())
    try:
        return float(value) if isinstance(value, str) else value  # .5 and inf, which JSON lacks
    except ValueError:
        return value
