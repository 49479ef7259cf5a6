"""Small batched torch simulators, the same on the CPU and on CUDA."""

import contextlib

import numpy as np
import torch

import fenv
from fenv.spaces import Box


class Particles(fenv.bridge.Simulator):
    """Each env is 64 numbers that its action nudges, for 50 steps. It reuses its buffers."""

    observation_space = Box(-np.inf, np.inf, (64,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, num_envs, device):
        self.num_envs, self.torch_device = num_envs, device
        self.position = torch.zeros(num_envs, 64, device=device)
        self.count = torch.zeros(num_envs, dtype=torch.int32, device=device)

    def reset_rows(self, mask, seeds):
        rows = torch.as_tensor(np.flatnonzero(mask), device=self.torch_device)
        self.position[rows], self.count[rows] = 0, 0
        return self.position

    def step(self, action):
        self.position += action
        self.count += 1
        return self.position, -self.position[:, 0].abs(), self.position[:, 0] > 1e3, self.count >= 50, {}


class SideStream(fenv.bridge.Simulator):
    """Observes its step count and its action. On CUDA it works late, on a stream that waits for no other."""

    observation_space = Box(0, np.inf, (2,))
    action_space = Box(0, np.inf, ())

    def __init__(self, num_envs, device):
        self.num_envs, self.torch_device = num_envs, device
        self.stream = None if device == "cpu" else torch.cuda.Stream(device)
        self.obs = torch.zeros(num_envs, 2, device=device)
        self.never = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def on_own_stream(self):
        return contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def dawdle(self):
        if self.stream is not None:
            torch.cuda._sleep(200_000)

    def reset_rows(self, mask, seeds):
        assert mask.all()
        with self.on_own_stream():
            self.dawdle()
            return self.obs.zero_()

    def step(self, action):
        with self.on_own_stream():
            self.action = action  # keeps its memory from being reused
            seen = action.clone()  # at once, to overtake a slow producer
            self.dawdle()
            self.obs[:, 0] += 1
            self.obs[:, 1] = seen
        return self.obs, self.obs[:, 0], self.never, self.never, {}
