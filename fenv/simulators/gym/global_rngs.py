"""A private stream of the global random generators for each env that draws from them."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import numpy as np


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def global_generators() -> dict[str, _Generator]:
    generators = {
        "numpy": _Generator(np.random.seed, np.random.get_state, np.random.set_state),
        "random": _Generator(random.seed, random.getstate, random.setstate),
    }
    if (torch := sys.modules.get("torch")) is not None:
        cpu = torch.default_generator
        generators["torch"] = _Generator(
            cpu.manual_seed, lambda: cpu.get_state().numpy(), lambda state: cpu.set_state(torch.from_numpy(state))
        )
    return generators


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Undo whatever the block draws from the global generators, or seeds them with."""
    states = [(generator, generator.get_state()) for generator in global_generators().values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def used_by(work: Callable[[], Any]) -> list[str]:
    """Run `work` on seeded generators, and name those that it drew from."""
    generators = global_generators()
    with restored():
        for generator in generators.values():
            generator.seed(2**31)  # no env's own seed is this large, so seeding counts as a use too
        before = {name: pickle.dumps(generator.get_state()) for name, generator in generators.items()}
        work()
        return [name for name, generator in generators.items() if pickle.dumps(generator.get_state()) != before[name]]


class PrivateStreams:
    """Swaps the named generators' states around each call. That takes microseconds, so other envs do without."""

    def __init__(self, names: Iterable[str]):
        self._generators = [global_generators()[name] for name in names]
        self.seed(0)

    def seed(self, seed: int) -> None:
        self._pending_seed: int | None = seed

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def isolated(*arguments: Any, **keywords: Any) -> Any:
            outer = self._get_states()
            if self._pending_seed is None:
                self._set_states(self._states)
            else:
                for generator in self._generators:
                    generator.seed(self._pending_seed)
                self._pending_seed = None
            try:
                return function(*arguments, **keywords)
            finally:
                self._states: list[Any] = self._get_states()
                self._set_states(outer)

        return isolated if self._generators else function

    def _get_states(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators]

    def _set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states):
            generator.set_state(state)
