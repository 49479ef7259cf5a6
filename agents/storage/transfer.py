"""Starting a new run from another's weights and normalisers."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ..agent import Agent, TrainState
from ..networks.actions import without_bounds
from ..networks.actor import Actor
from ..networks.normalization import Normalizer
from ..networks.observations import parts_of
from . import checkpoints, runs
from .checkpoints import Checkpoint

# What must be equal for the same weights to mean the same, beyond their shapes.
POLICY_SHAPE = ("hidden_sizes", "activation", "layer_norm", "squash", "memory_size", "actor_keys", "mask_keys")
CRITIC_SHAPE = ("critic_hidden_sizes", "critic_keys", "share_encoder", "normalize_rewards")
_CODE = ("actor_encoder", "actor_network", "distribution")
_SHARE_OF_HISTORY = 0.1  # the source's statistics count as at most this share of the new run's steps


class Source(NamedTuple):
    folder: Path
    run: runs.Run
    checkpoint: Checkpoint

    @classmethod
    def read(cls, folder: Path) -> Self:
        run = runs.read(folder)
        if checkpoint := runs.newest_checkpoint(folder / runs.CHECKPOINTS, run.observation_space):
            return cls(folder, run, checkpoint)
        raise FileNotFoundError(f"{folder} has no checkpoint to start from.")

    def has(self, field: str) -> bool:
        return any(f"{name}.".startswith(f"state.{field}.") for name in self.checkpoint.arrays)

    def check_fits(self, run: runs.Run) -> None:
        def facts(run: runs.Run) -> dict[str, Any]:
            policy = run.policy or {}
            read = [part for part in parts_of(run.observation_space) if part.name in policy.get("actor_keys", ())]
            layouts = dict(entry.rsplit("=", 1) for entry in policy.get("image_layout", ()))
            parts = {f"the observation's {part.name!r}": (part.space, layouts.get(part.name)) for part in read}
            shape = {name: policy.get(name) or None for name in POLICY_SHAPE + _CODE}
            return {"action_space": without_bounds(run.action_space), **shape, **parts}

        before, after = facts(self.run), facts(run)
        for name in self.run.settings.keys() & run.settings.keys() & set(CRITIC_SHAPE):
            before[name], after[name] = self.run.settings[name], run.settings[name]
        changed = [f"{name} was {x}, and is {after.get(name)}" for name, x in before.items() if x != after.get(name)]
        if before["squash"] != after["squash"]:
            changed.append("SAC's policy is of another kind than other agents', so distil it with --agent distill")
        if changed:
            raise ValueError(f"Cannot start from {self.folder}: {'; '.join(changed)}.")

    def transferred(self, agent: Agent, state: Any) -> Any:
        """`state` with the source's policy, and whatever else of it the source has learnt."""
        skipped = {field.name for field in dataclasses.fields(TrainState)} | set(agent.not_transferred)
        changes = {}
        for name, value in vars(state).items():
            if isinstance(value, Actor) and name not in skipped:
                changes[name] = self._actor(value)
            elif name not in skipped and self.has(name):
                changes[name] = self._read(f"state.{name}", value)
        factor = min(1, _SHARE_OF_HISTORY * agent.total_steps / self.checkpoint.env_steps)

        def loosened(node: Any) -> Any:
            return node.replace(count=node.count * np.float32(factor)) if isinstance(node, Normalizer) else node

        return state.replace(**jax.tree.map(loosened, changes, is_leaf=lambda node: isinstance(node, Normalizer)))

    def _read(self, name: str, template: Any) -> Any:
        return checkpoints.from_arrays(self.checkpoint, {name: template})[name]

    def _actor(self, fresh: Actor) -> Actor:
        known = [name for name in fresh.normalizers if f"policy.normalizers.{name}.mean" in self.checkpoint.arrays]
        normalizers = self._read("policy.normalizers", {name: fresh.normalizers[name] for name in known})
        if changed := [name for name in known if normalizers[name].enabled != fresh.normalizers[name].enabled]:
            raise ValueError(
                f"Cannot start from {self.folder}: normalize_observations or raw_keys differs for {changed}."
            )
        head = self._read("policy.head", fresh.head)  # an older run may scale the same bounds in another way
        has_same_bounds = np.array_equal((head.low, head.high), (fresh.head.low, fresh.head.high))
        params, head = self._read("policy.params", fresh.params), head if has_same_bounds else fresh.head
        return fresh.replace(params=params, normalizers=fresh.normalizers | normalizers, head=head)
