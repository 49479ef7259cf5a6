"""What the bridge makes of a simulator's steps: `info` under frame skip, and envs that blow up."""

import jax
import numpy as np
import pytest
from toys import IDLE, KEY, CounterSimulator, bridged_counter, first_env, rollout

from fenv.spaces import Box, Dict

NUMBER = Box(-np.inf, np.inf, ())


@pytest.fixture(params=["arrays", "tensors"])
def on_each_path(request):
    """A subclass that exchanges NumPy arrays, or tensors as a simulator on a GPU does."""
    if request.param == "arrays":
        return lambda kind: kind
    pytest.importorskip("torch")
    request.getfixturevalue("as_on_cuda")
    return lambda kind: type("OnTorch", (kind,), {"torch_device": "cpu"})


class Reporting(CounterSimulator):
    """`rare` is reported on odd steps alone."""

    info_space = Dict(x=NUMBER, hit=Box(0, 1, (), bool), log=Dict(height=NUMBER, energy=NUMBER), rare=Dict(n=NUMBER))
    sparse_info = ("rare",)

    def step(self, action):
        *result, _ = super().step(action)
        count = self.obs[:, 0]
        log, rare = {"height": 0 * count + 1.5, "energy": count}, {"n": np.where(count % 2, count, np.nan)}
        return *result, {"x": count, "hit": count == 1, "log": log, "rare": rare}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"x": 4, "hit": True, "log": {"height": 1.5, "energy": 4}, "rare": {"n": 3}}),
        (
            {"sum_info": ["x", "log/energy", "rare"], "last_info": "hit"},
            {"x": 10, "hit": False, "log": {"height": 1.5, "energy": 10}, "rare": {"n": 4}},
        ),
    ],
)
def test_frame_skip_keeps_the_last_value_and_sums_by_name(on_each_path, options, expected):
    with bridged_counter(kind=on_each_path(Reporting), frame_skip=4, **options) as (env, _):
        assert jax.tree.map(first_env, rollout(env, IDLE, KEY, num_steps=1).info) == expected


def test_an_env_that_blows_up_restarts_and_a_missing_reading_does_not(on_each_path):
    class Fragile(CounterSimulator):
        """On their second step, envs 1 to 4 blow up, each in its own way, and env 5 sees nothing in range."""

        observation_space = Dict(body=Box(-9, 9, (1,)), range=Box(0, np.inf, (1,)), absent=Box(0, 1, (1,)))

        def reset_rows(self, mask, seeds):
            super().reset_rows(mask, seeds)
            return self.report()[0]

        def step(self, action):
            _, _, *rest = super().step(action)
            return *self.report(), *rest

        def report(self):
            body, seen, reward = np.zeros((3, 6, 1))
            body[1], body[2], reward[3], reward[4], seen[5] = np.nan, -1e30, np.nan, 1e20, np.inf
            body, seen, reward = (np.where(self.obs[:, :1] >= 2, x, 0) for x in (body, seen, reward))
            return {"body": body, "range": seen, "absent": np.full((6, 1), np.nan)}, reward[:, 0]

    with bridged_counter(6, kind=on_each_path(Fragile)) as (env, _):
        truncated = rollout(env, IDLE, KEY, num_steps=4).truncated
    assert truncated.tolist() == [[False] * 6, [False, True, True, True, True, False]] * 2


@pytest.mark.simulator("gymnasium")
def test_a_part_that_is_dropped_from_a_tuple_is_left_out_of_every_observation():
    from gymnasium import spaces

    class Talking(CounterSimulator):
        observation_space = spaces.Tuple([spaces.Text(5), spaces.Box(0, 99, ())])

        def reset_rows(self, mask, seeds):
            return ["hello"] * self.num_envs, super().reset_rows(mask, seeds)[:, 0]

        def step(self, action):
            obs, *rest = super().step(action)
            return (["again"] * self.num_envs, obs[:, 0]), *rest

    with pytest.warns(UserWarning, match=r"Dropped obs\[0\]"), bridged_counter(kind=Talking, ends_at=2) as (env, _):
        steps = rollout(env, IDLE, KEY, num_steps=3)
    assert (first_env(steps.obs[0]), first_env(steps.final_obs[0])) == ([0, 1, 0], [1, 2, 1])


def test_an_episodes_seed_follows_from_the_one_before_wherever_the_seeds_are_kept(on_each_path):
    seen = []

    class Seeded(CounterSimulator):
        def reset_rows(self, mask, seeds):
            seen.append(int(seeds[0]))
            return super().reset_rows(mask, seeds)

    with bridged_counter(kind=on_each_path(Seeded), ends_at=1) as (env, _):
        jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=3))
    assert len(seen) == 4
    assert seen[1:] == [(1103515245 * seed + 12345) % 2**31 for seed in seen[:-1]]  # as docs/maniskill.md promises
