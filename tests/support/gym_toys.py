"""Python envs as people really write them."""

import ctypes
import os

import gymnasium
import numpy as np
from gymnasium import spaces


class GymCounter(gymnasium.Env):
    """Observes its step index and a number drawn at reset, in one reused float64 buffer."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, ends_at=10**6, marked=1, reuse=True):
        self.ends_at, self.marked, self.reuse, self.buffer = ends_at, marked, reuse, np.zeros(2)

    def observe(self):
        return self.buffer if self.reuse else self.buffer.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0, self.np_random.random()
        return self.observe(), {}

    def step(self, action):
        assert self.buffer[0] < self.ends_at, "stepped past the end"
        self.buffer[0] += 1
        count = int(self.buffer[0])
        info = {"success": count == self.marked, "metric": float(count == self.marked)}
        return self.observe(), 1, count >= self.ends_at, False, info


class Messy(gymnasium.Env):
    """Nested spaces, offsets, text, 64-bit numbers and Python scalars. It observes its last action."""

    def __init__(self):
        arm = spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.MultiBinary(2)])
        self.action_space = spaces.Dict(gear=spaces.Discrete(3, start=-1), arm=arm)
        self.observation_space = spaces.Dict(
            last=self.action_space,
            note=spaces.Text(9),
            pair=spaces.Tuple([spaces.Text(9), spaces.Discrete(100, start=5)]),
            ticks=spaces.Box(0, 2**62, (1,), np.int64),
            noise=spaces.Box(0, 1, (), np.float64),
        )

    def observe(self, action):
        noise = float(self.np_random.random())
        return {"ticks": [self.t], "last": action, "note": "hi", "pair": ["yo", self.t + 5], "noise": noise}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe({"gear": 0, "arm": (np.zeros(2), [0, 0])}), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action["arm"][0].dtype == np.float64
        assert {action["gear"]: "a discrete action is hashable"}
        self.t += 1
        return self.observe(action), np.array([0.5 * self.t]), int(self.np_random.random() < 0.2), np.False_, {}


class Faulty(GymCounter):
    """Misbehaves when it is given action 1."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def step(self, action):
        if action == 1:
            self.misbehave()
        return super().step(action)

    def misbehave(self):
        match self.fault:
            case "raise":
                raise ZeroDivisionError("the gearbox jammed")
            case "exit":
                os._exit(3)
            case "crash":
                ctypes.string_at(0)
            case "hang holding the GIL":
                os.write(1, b"stuck\n")
                ctypes.PyDLL(None).sleep(600)


class Canvas(GymCounter):
    """Sets up drawing as it is built."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None, shape=(32, 48)):
        super().__init__()
        self.render_mode = render_mode
        if render_mode == "rgb_array":
            self.canvas = np.full(shape, 90, np.uint8)

    def render(self):
        return self.canvas


gymnasium.register("Messy-v0", Messy)
gymnasium.register("Faulty-v0", Faulty)
