"""An env whose mask, success flag and randomness show only in play. It runs under Gym 0.23 and Python 3.8 too."""

import importlib.util
import random

import numpy as np

IS_OLD = importlib.util.find_spec("gymnasium") is None
gym = importlib.import_module("gym" if IS_OLD else "gymnasium")


class Undeclared(gym.Env):
    """Observes its step index, its start, and a draw made in the step. An episode has 3 steps, and each pays 10.

    Action `index % 3` is forbidden, and pays nothing. With `bound`, actions are floats, and pay if in their space.
    """

    def __init__(self, mask=None, success=None, rng=None, bound=None, dtype="float64"):
        self.mask, self.success, self.rng, self.bound = mask, success, rng, bound
        self.observation_space = gym.spaces.Box(0, 9, (3,), np.float32)
        self.action_space = gym.spaces.Box(-bound, bound, (2,), np.dtype(dtype)) if bound else gym.spaces.Discrete(3)
        if mask == "method":
            self.action_masks = self.allowed
        if rng:
            np.random.seed(7)
            random.seed(7)

    def allowed(self):
        return np.arange(3) != self.index % 3

    def draw(self):
        return {"numpy": np.random.random, "random": random.random, None: float}[self.rng]()

    def report(self):
        info = {"action_mask": self.allowed().astype(np.int8)} if self.mask == "info" else {}
        return np.array([self.index, self.start, self.draw()], np.float32), info

    def reset(self, *, seed=None, options=None):
        self.index, self.start = 0, options["start"] if options else self.draw()
        return self.report()[0] if IS_OLD else self.report()

    def step(self, action):
        is_allowed = self.action_space.contains(action) if self.bound else self.allowed()[action]
        self.index += 1
        (obs, info), ended = self.report(), self.index == 3
        if ended and self.success:
            info[self.success] = 1.0
        return (obs, 10.0 * is_allowed, ended, info) if IS_OLD else (obs, 10.0 * is_allowed, ended, False, info)


gym.register("Undeclared-v0", entry_point=Undeclared)
