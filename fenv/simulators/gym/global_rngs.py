"""A private stream of the global random generators for each env that draws from them."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np


class Generator(NamedTuple):
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def global_generators() -> list[Generator]:
    generators = [
        Generator(np.random.seed, np.random.get_state, np.random.set_state),
        Generator(random.seed, random.getstate, random.setstate),
    ]
    if (torch := sys.modules.get("torch")) is not None:
        cpu = torch.default_generator
        generators.append(
            Generator(
                cpu.manual_seed, lambda: cpu.get_state().numpy(), lambda state: cpu.set_state(torch.from_numpy(state))
            )
        )
    return generators


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Undo whatever the block draws from the global generators, or seeds them with."""
    with contextlib.ExitStack() as stack:
        for generator in global_generators():
            stack.callback(generator.set_state, generator.get_state())
        yield


def used_by(work: Callable[[], Any]) -> list[Generator]:
    """Run `work` on seeded generators, and list those that it drew from."""
    before = {}
    with restored():
        for generator in global_generators():
            generator.seed(2**31)  # no env's own seed is this large, so seeding counts as a use too
            before[generator] = pickle.dumps(generator.get_state())
        work()
        return [generator for generator, state in before.items() if pickle.dumps(generator.get_state()) != state]


class PrivateStreams:
    """Swaps the generators' states around each call. That takes microseconds, so other envs do without."""

    def __init__(self, generators: list[Generator]):
        self._generators = generators
        self.seed(0)

    def seed(self, seed: int) -> None:
        self._spare_states = [generator.get_state() for generator in self._generators]
        for generator in self._generators:
            generator.seed(seed)
        self._swap()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def isolated(*arguments: Any, **keywords: Any) -> Any:
            self._swap()
            try:
                return function(*arguments, **keywords)
            finally:
                self._swap()

        return isolated if self._generators else function

    def _swap(self) -> None:
        for place, generator in enumerate(self._generators):
            state = generator.get_state()
            generator.set_state(self._spare_states[place])
            self._spare_states[place] = state
