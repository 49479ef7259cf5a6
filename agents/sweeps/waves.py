"""Dividing a sweep's members into waves: those that train together, in one program."""

import dataclasses
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import fenv

from .. import memory
from ..agent import Agent
from ..grouping import group_by
from ..keys import as_integers
from ..training.merging import Start
from .space import Point

# The estimate leaves out the env's own working memory, and a state exists twice while it is updated.
_SHARE_OF_MEMORY = 0.4
# A CPU gains nothing from a wider wave than this, and confirming the winner costs a whole wave.
_CPU_MEMBERS, _MOST_CPU_WAVES = 16, 8


class Member(NamedTuple):
    number: int
    point: Point
    seed: int
    agent: Agent
    env: fenv.Env
    start: Start  # what `fit` would start from, before the point's own settings apply


@dataclasses.dataclass(frozen=True)
class Wave:
    """`size` is the vmap's. Copies of the first member fill it, so that a group's waves share a compilation."""

    members: list[Member]
    size: int
    num_devices: int
    swept_env_leaves: frozenset[int]

    @property
    def slots(self) -> list[Member]:
        return self.members + self.members[:1] * (self.size - len(self.members))


def grouped(members: Sequence[Member]) -> list[list[Member]]:
    """Members whose settings and envs differ only in the values of leaves, and that share any simulator."""
    return group_by(members, _program)


def _program(member: Member) -> Any:
    leaves, structure = jax.tree.flatten((member.agent, member.env))
    return structure, tuple(map(np.shape, leaves)), id(member.env.unwrapped) if member.env.unwrapped.num_envs else None


def wave_like(member: Member, waves: Sequence[Wave]) -> Wave | None:
    """The first whose program could train this member."""
    program = _program(member)
    return next((wave for wave in waves if _program(wave.members[0]) == program), None)


def share_of_simulator(num_envs: int, divisor: int, who: str, advice: str) -> int:
    if left_over := num_envs % divisor:
        below = num_envs - left_over
        sizes = f"{below} or {below + divisor}" if below else divisor
        raise ValueError(f"{who} cannot split a simulator of {num_envs} envs. Make it with num_envs={sizes}, {advice}.")
    return num_envs // divisor


def wave_size(group: list[Member], max_members: int | None, may_pad: bool, is_confirmed: bool = False) -> int:
    """As many members as fit, spread evenly over the fewest waves. With `may_pad`, a multiple of the devices."""
    agent, env = group[0].agent, group[0].env
    _, num_envs = agent.batch_shape(env)
    needs = agent.memory_needed(env, jax.eval_shape(jax.random.key, 0))
    if simulated := env.unwrapped.num_envs:
        advice = "or leave the agent's num_envs out"
        size = share_of_simulator(simulated, num_envs, f"Members of {num_envs} envs", advice)
        together = {purpose: size * one for purpose, one in needs.items()}
        memory.check_fits(together, " Or train fewer members at a time: lower max_members, or the simulator's envs.")
        return size
    memory.check_fits(needs)
    # CPU devices share one memory.
    memories = 1 if jax.default_backend() == "cpu" else jax.local_device_count()
    fitting = memories * max(1, int(min(2**31, _SHARE_OF_MEMORY * memory.capacity() / sum(needs.values()))))
    if is_confirmed and max_members is None and jax.default_backend() == "cpu":
        max_members = max(_CPU_MEMBERS, jax.local_device_count(), math.ceil(len(group) / _MOST_CPU_WAVES))
    most = min(fitting, max_members or fitting)
    if not may_pad:
        return evenly(len(group), most)
    devices = _most_devices(group, min(len(group), most))
    return devices * evenly(math.ceil(len(group) / devices), most // devices)


def evenly(members: int, most: int) -> int:
    return math.ceil(members / math.ceil(members / most))


def _most_devices(group: list[Member], size: int) -> int:
    return 1 if group[0].env.unwrapped.num_envs else min(size, jax.local_device_count())


def waves_of(group: list[Member], size: int, earlier: Sequence[Wave], among: Container[int]) -> list[Wave]:
    """For the members whose numbers are `among` these. The program suits the whole group."""
    devices = max(count for count in range(1, _most_devices(group, size) + 1) if size % count == 0)
    columns = zip(*(jax.tree.leaves(member.env) for member in group), strict=True)
    swept = frozenset(index for index, column in enumerate(columns) if _differ(column))
    if like := wave_like(group[0], earlier):
        swept |= like.swept_env_leaves
    chosen = [member for member in group if member.number in among]
    return [Wave(chosen[start : start + size], size, devices, swept) for start in range(0, len(chosen), size)]


def _differ(leaves: Sequence[Any]) -> bool:
    distinct = {id(leaf): leaf for leaf in leaves}.values()
    return len({np.asarray(as_integers(leaf)).tobytes() for leaf in distinct}) > 1


def check_curricula(waves: Sequence[Wave]) -> None:
    """A later wave would start at the level that the one before it reached."""
    simulators = [id(wave.members[0].env.unwrapped) for wave in waves if wave.members[0].env.has_curriculum]
    if len(set(simulators)) < len(simulators):
        raise ValueError(
            f"This task has a curriculum, which each of {len(simulators)} waves would inherit from the one before. "
            "Train all members in one wave (the same shapes, and enough envs and max_members), or sweep in parts."
        )
