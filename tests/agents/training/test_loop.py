"""When the loop of runs and sweeps saves, by a clock that only its chunks and checkpoints move."""

import types

import numpy as np
import pytest
from agent_toys import Drift

import fenv
from fenv_agents.training import loop
from fenv_agents.training.trainer import Trainer


class Timed(loop.Loop):
    """An update takes a second."""

    now, saves, population = 0.0, 0, None

    def report(self, log):
        pass

    def save(self):
        self.now, self.saves = self.now + self.save_seconds, self.saves + 1


@pytest.mark.parametrize(
    ("checkpoint_seconds", "save_seconds", "saves"), [(60, 1, 60), (60, 40, 11), (1, 40, 11), (0, 40, 3600)]
)
def test_saving_takes_at_most_a_tenth_of_an_hour_unless_every_chunk_is_asked_for(
    monkeypatch, checkpoint_seconds, save_seconds, saves
):
    def advance(trainer, population, count):
        timed.now += count
        return population, {"episodes": np.zeros(count)}

    timed = object.__new__(Timed)
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(monotonic=lambda: timed.now))
    monkeypatch.setattr(Trainer, "advance", advance)
    timed.__init__(Trainer(Drift(total_steps=3600 * 16), fenv.make("CartPole-v1")), checkpoint_seconds)
    timed.save_seconds = save_seconds
    timed.train()
    assert timed.saves == saves
