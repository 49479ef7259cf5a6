"""Starting a new run from another's weights and normalisers."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..agent import Agent, TrainState
from ..networks.actions import without_bounds
from ..networks.actor import Actor
from ..networks.growing import grown, predecessor
from ..networks.normalization import Normalizer
from ..networks.observations import ObservationGroups, Part, image_names, parts_of
from . import checkpoints, runs
from .checkpoints import Checkpoint
from .config import RunConfig
from .history import RunAt
from .identity import weights_in

# What must be equal for the same weights to mean the same, beyond their shapes and their inputs.
POLICY_SHAPE = ("hidden_sizes", "activation", "layer_norm", "squash", "memory_size", "mask_keys")
CRITIC_SHAPE = ("critic_hidden_sizes", "share_encoder", "normalize_rewards")
_INPUTS = ("actor_keys", "critic_keys", "image_keys", "image_layout", "raw_keys", "normalize_observations")
_ACTOR_CODE, _CRITIC_CODE = ("actor_encoder", "actor_network"), ("critic_encoder", "critic_network")
_MAY_GROW = "An observation may only gain parts, or elements at the end of a vector"
_SHARE_OF_HISTORY = 0.1  # the source's statistics count as at most this share of the new run's steps


def inherited_settings(source: RunConfig) -> dict[str, Any]:
    """Those that its networks were built with. Keys that were automatic stay so, and take in new parts."""
    settings = {name: x for name, x in source.settings.items() if name in POLICY_SHAPE + CRITIC_SHAPE + _INPUTS}
    usual = ObservationGroups.assign(source.observation_space, 0, critic_keys=None, image_keys=(), mask_keys=())
    images = image_names(_parts(source, "actor_keys", "critic_keys"), None)
    automatic = {"actor_keys": usual.actor, "critic_keys": usual.critic, "image_keys": images, "mask_keys": ()}
    return settings | {name: None for name, keys in automatic.items() if settings.get(name) == list(keys)}


def _parts(run: RunConfig, *roles: str) -> list[Part]:
    """Those that a run's policy has in any of `roles`."""
    policy = run.policy or {}
    layouts = dict(entry.rsplit("=", 1) for entry in policy.get("image_layout", ()))
    names = {name for role in roles for name in policy.get(role, ())}
    parts = [part for part in parts_of(run.observation_space) if part.name in names]
    return [dataclasses.replace(part, layout=layouts.get(part.name, "")) for part in parts]


def _described(parts: list[Part]) -> str:
    return ", ".join(f"{part.name!r} of shape {part.space.shape} {part.layout}".strip() for part in parts)


def _keeps_bounds(old: Any, new: Any) -> bool:
    """In a longer vector, they are what tells that the old elements are still the first."""
    if old.shape == new.shape:
        return True
    return np.allclose(old.low, new.low[: len(old.low)]) and np.allclose(old.high, new.high[: len(old.high)])


def _elements(run: RunConfig, part: Part) -> list[str]:
    """The name of each, if the env describes them."""
    layouts = run.env_description.get("observation")
    layout = layouts.get(part.name, ()) if isinstance(layouts, dict) else ()
    return [name for name, size in layout for _ in range(size)]


def _has_moved(former: list[str], present: list[str]) -> bool:
    """In a vector of the same length, another name alone moves nothing."""
    pairs = [(old, new) for old, new in zip(former, present, strict=False) if old != new]
    return any(len(former) != len(present) or old in present for old, _ in pairs)


def _is_normalizer(node: Any) -> bool:
    return isinstance(node, Normalizer)


class Source(NamedTuple):
    named: RunAt
    run: RunConfig
    checkpoint: Checkpoint

    @classmethod
    def read(cls, named: RunAt) -> Self:
        run = runs.read(named.folder)
        return cls(named, run, named.checkpoint(run))

    @property
    def record(self) -> dict[str, Any]:
        """What `RunConfig` holds of it."""
        weights = weights_in(self.checkpoint.arrays, "policy.params.")
        return {"run": str(self.named), "env_steps": self.checkpoint.env_steps, "weights": weights}

    def has(self, field: str) -> bool:
        return any(f"{name}.".startswith(f"state.{field}.") for name in self.checkpoint.arrays)

    def check_fits(self, run: RunConfig) -> None:
        def facts(run: RunConfig) -> dict[str, Any]:
            shape = {
                name: (run.policy or {}).get(name) or None for name in (*POLICY_SHAPE, *_ACTOR_CODE, "distribution")
            }
            return {"action_space": without_bounds(run.action_space), **shape}

        before, after = facts(self.run), facts(run)
        for name in self.run.settings.keys() & run.settings.keys() & set(CRITIC_SHAPE):
            before[name], after[name] = self.run.settings[name], run.settings[name]
        if not before["mask_keys"]:  # a new mask only forbids actions
            del before["mask_keys"]
        changed = [f"{name} was {x}, and is {after[name]}" for name, x in before.items() if x != after[name]]
        former, present = _parts(self.run, "actor_keys"), _parts(run, "actor_keys")
        inputs = f"its actor reads {_described(former)}, and this one {_described(present)}"
        if any(map(before.get, _ACTOR_CODE)) and former != present:
            changed.append(f"{inputs}, but a module of your own takes the same inputs. Set actor_keys")
        elif not set(former) <= {predecessor(part, former, present) for part in present}:
            changed.append(f"{inputs}. {_MAY_GROW}")
        former_spaces, spaces = self.run.observation_space.tree(), run.observation_space.tree()
        for part in present:
            old = predecessor(part, former, present)
            if old and not _keeps_bounds(old.within(former_spaces), part.within(spaces)):
                changed.append(f"{inputs}, which begins with other bounds. {_MAY_GROW}")
            elif old and _has_moved(first := _elements(self.run, old), second := _elements(run, part)):
                names = (list(dict.fromkeys(elements)) for elements in (first, second))
                changed.append(f"{part.name!r} held {next(names)}, and holds {next(names)}. {_MAY_GROW}")
        if before["squash"] != after["squash"]:
            changed.append("SAC's policy is of another kind than other agents', so distil it with --agent distill")
        if changed:
            raise ValueError(f"Cannot start from {self.named}: {'; '.join(changed)}.")

    def transferred(self, agent: Agent, state: Any) -> Any:
        """`state` with the source's policy, and whatever else of it the source has learnt."""
        skipped = {field.name for field in dataclasses.fields(TrainState)} | set(agent.not_transferred)
        changes = {}
        for name, value in vars(state).items():
            if isinstance(value, Actor) and name not in skipped:
                changes[name] = self._actor(value)
            elif name in agent.critic_fields and name not in skipped and self.has(name):
                changes[name] = self._critic(f"state.{name}", value, state.actor.roles)
            elif name not in skipped and self.has(name):
                changes[name] = self.checkpoint.read(f"state.{name}", value)
        factor = min(1, _SHARE_OF_HISTORY * agent.total_steps / self.checkpoint.env_steps)

        def loosened(node: Any) -> Any:
            return node.in_any_unit().replace(count=node.count * np.float32(factor)) if _is_normalizer(node) else node

        return state.replace(**jax.tree.map(loosened, changes, is_leaf=_is_normalizer))

    def _network(self, name: str, fresh: Any, former: list[Part], present: list[Part]) -> Any:
        if former == present:
            return self.checkpoint.read(name, fresh)
        arrays = grown(self.checkpoint.arrays, checkpoints.to_arrays({name: fresh}), former, present)
        return self.checkpoint._replace(arrays=arrays).read(name, fresh)

    def _critic(self, name: str, fresh: Any, roles: ObservationGroups) -> Any:
        """A critic may also lose inputs, since it only has to learn again. A user's module then starts afresh."""
        is_shared = self.run.settings.get("share_encoder")

        def inputs(own: list[Part], actors: list[Part]) -> list[Part]:
            return [part for part in own if part not in actors] + actors if is_shared else own

        former = inputs(_parts(self.run, "critic_keys"), _parts(self.run, "actor_keys"))
        present = inputs(roles.named(roles.critic), roles.named(roles.actor))
        if former != present and any(map(self.run.settings.get, _CRITIC_CODE + _ACTOR_CODE * bool(is_shared))):
            return fresh
        return self._network(name, fresh, former, present)

    def _actor(self, fresh: Actor) -> Actor:
        former, present = _parts(self.run, "actor_keys"), fresh.roles.named(fresh.roles.actor)
        every, normalizers = _parts(self.run, "actor_keys", "critic_keys", "mask_keys"), dict(fresh.normalizers)
        for part in fresh.roles.parts:
            of_actor = predecessor(part, former, present) if part in present else None
            if old := of_actor or predecessor(part, every, fresh.roles.parts):
                normalizers[part.name] = self._normalizer(old, normalizers[part.name])
        try:
            head = fresh.head.acting_as(self.checkpoint.read("policy.head", fresh.head))
        except ValueError as error:
            raise ValueError(f"Cannot start from {self.named}. {error}") from None
        network = self._network("policy.params.network", fresh.params["network"], former, present)
        params = self.checkpoint.read("policy.params", fresh.params | {"network": None}) | {"network": network}
        return fresh.replace(params=params, normalizers=normalizers, head=head)

    def _normalizer(self, part: Part, fresh: Normalizer) -> Normalizer:
        """A new element starts at its first value, as one that has not varied yet."""
        size = part.num_statistics
        old = self.checkpoint.read(f"policy.normalizers.{part.name}", Normalizer.create((size,), True)).in_any_unit()
        if old.enabled != fresh.enabled:
            raise ValueError(
                f"Cannot start from {self.named}: normalize_observations or raw_keys differs for {part.name!r}."
            )
        added = fresh.mean[size:]
        return old.replace(mean=jnp.append(old.mean, added), variance=jnp.pad(old.variance, (0, len(added))))
