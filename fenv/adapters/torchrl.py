"""A batched TorchRL `EnvBase`. TorchRL restarts episodes itself, by asking for masked resets."""

from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import EnvBase

from ..env import Env, TimeStep
from ..spaces import Discrete, MultiDiscrete, unbounded_like
from .batch import Batch, refuse_options
from .layouts import ZeroBased
from .tensors import to_jax, to_torch, trainer_device


class TorchRLEnv(EnvBase):
    def __init__(self, env: Env, num_envs: int | None, device: Any, from_pixels: bool):
        batch = Batch(ZeroBased(env), num_envs)
        super().__init__(device=trainer_device(device, batch.device), batch_size=[batch.num_envs])
        self._batch = batch
        self._from_pixels = from_pixels
        self._next_seeds: list[int] | None = None
        self._action_parts = batch.env.action_space.tree()

        info = unbounded_like(jax.eval_shape(env.reset, jax.random.key(0))[1].info)
        observed = {"observation": batch.env.observation_space.tree(), "info": info.tree()}
        self.observation_spec = self._spec_of(_named(observed))
        if from_pixels:
            batch.reset()  # only a picture tells its size
            shape = batch.render(endings=False).shape
            self.observation_spec["pixels"] = Bounded(0, 255, shape, self.device, torch.uint8)
        self.full_action_spec = self._spec_of(_named({"action": self._action_parts}))
        column = (batch.num_envs, 1)
        self.reward_spec = Unbounded(column, device=self.device, dtype=torch.float32)
        flags = {name: Categorical(2, column, self.device, torch.bool) for name in ("done", "terminated", "truncated")}
        self.full_done_spec = Composite(flags, shape=self.batch_size, device=self.device)

    def _reset(self, tensordict: Any, **options: Any) -> TensorDict:
        refuse_options(options)
        rows = self._rows(tensordict, "_reset")
        seeds = None
        if rows.all():
            seeds, self._next_seeds = self._next_seeds, None
        return self._report(self._batch.reset(seeds, rows), {})

    def _step(self, tensordict: Any) -> TensorDict:
        rows = self._rows(tensordict, "_step")
        self._batch.require_reset_after_end(rows)

        def read(path: tuple, _: Any) -> jax.Array:
            names = (jax.tree_util.keystr((key,), simple=True) for key in path)
            return to_jax(tensordict[("action", *names)], self._batch.device)

        timestep = self._batch.step(jax.tree.map_with_path(read, self._action_parts), rows)
        return self._report(timestep, {"reward": timestep.reward})

    def _set_seed(self, seed: int | None) -> None:
        self._next_seeds = None if seed is None else self._batch.spread(seed)

    def render(self) -> torch.Tensor:
        """uint8 `[num_envs, height, width, 3]`."""
        return torch.from_numpy(self._batch.render(endings=True)).to(self.device)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._batch.env.close()
        super().close(raise_if_closed=raise_if_closed)

    def __del__(self) -> None:
        """TorchRL closes here, but the caller may still be using the env."""

    def _rows(self, tensordict: Any, key: str) -> np.ndarray:
        mask = None if tensordict is None else tensordict.get(key, None)
        if mask is None:
            return np.ones(self._batch.num_envs, bool)
        return mask.reshape(self.batch_size).cpu().numpy().copy()

    def _report(self, timestep: TimeStep, columns: dict[str, jax.Array]) -> TensorDict:
        columns = columns | {"terminated": timestep.terminated, "truncated": timestep.truncated}
        observed = _named({"observation": timestep.final_obs, "info": timestep.info})
        observed, tensors = to_torch((observed, columns), self.device)
        tensors["done"] = tensors["terminated"] | tensors["truncated"]
        entries = {name: tensor[:, None] for name, tensor in tensors.items()}
        for path, tensor in jax.tree.leaves_with_path(observed):
            key = tuple(step.key for step in path)
            entries[key] = tensor.to(self.observation_spec[key].dtype)
        if self._from_pixels:
            entries["pixels"] = self.render()
        return TensorDict(entries, self.batch_size, self.device)

    def _spec_of(self, space: Any) -> Any:
        if isinstance(space, dict):
            parts = {name: self._spec_of(part) for name, part in space.items()}
            return Composite(parts, shape=self.batch_size, device=self.device)
        shape = (*self.batch_size, *space.shape)
        if isinstance(space, Discrete):
            return Categorical(space.n, shape, self.device)
        if isinstance(space, MultiDiscrete):
            return MultiCategorical(space.nvec.tolist(), shape, self.device)
        held_as = jax.dtypes.canonicalize_dtype(space.dtype)
        if held_as == np.bool_:
            return Categorical(2, shape, self.device, torch.bool)
        low, high = to_torch(space._jax_bounds(), self.device)
        if low.isfinite().all() and high.isfinite().all():
            return Bounded(low.expand(shape), high.expand(shape), shape, self.device, low.dtype)
        return Unbounded(shape, device=self.device, dtype=low.dtype)


def _named(tree: Any) -> Any:
    """Nested dicts, which a TensorDict can hold: a tuple's places become keys, and empty parts are left out."""
    if not isinstance(tree, dict | tuple | list):
        return tree
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {str(name): _named(part) for name, part in parts if jax.tree.leaves(part)}
