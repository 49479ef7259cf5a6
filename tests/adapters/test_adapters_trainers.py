"""The adapters for Stable-Baselines3, TorchRL and skrl, against those libraries."""

import contextlib
import runpy

import jax
import numpy as np
import pytest
from adapter_toys import KINDS, echo, stopwatch
from paths import ROOT
from toys import Everything, looping

import fenv
from fenv.adapters import to_sb3, to_skrl, to_torchrl
from fenv.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

sb3, torchrl, skrl = map(pytest.mark.simulator, ["stable_baselines3", "torchrl", "skrl"])
# The first env terminates on its second step, and the other times out on its third.
ACTIONS = np.array([[0, 0], [1, 0], [0, 0], [0, 0]])
FINAL, NEXT = [[1, 1], [2, 2], [1, 3], [2, 1]], [[1, 1], [0, 2], [1, 0], [2, 1]]
TERMINATED, TRUNCATED = [[0, 0], [1, 0], [0, 0], [0, 0]], [[0, 0], [0, 0], [0, 1], [0, 0]]
CHOICES = Dict(gear=Discrete(3, start=-1), grip=MultiDiscrete([[2, 2]], start=5))


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@sb3
@pytest.mark.parametrize("kind", ["native", "bridged"])
def test_sb3_episodes(kind):
    with contextlib.closing(to_sb3(stopwatch(kind))) as env:
        env.seed(3)
        first = env.reset()
        obs, rewards, dones, infos = zip(*map(env.step, ACTIONS), strict=True)
        assert np.array(obs)[..., 0].tolist() == NEXT and np.array_equal(dones, np.add(TERMINATED, TRUNCATED))
        assert [[info["TimeLimit.truncated"] for info in step] for step in infos] == TRUNCATED
        ends = [info for step in infos for info in step if "terminal_observation" in info]
        assert [end["terminal_observation"].tolist() for end in ends] == [[2, first[0, 1]], [3, first[1, 1]]]
        assert [(end["episode"]["l"], end["is_success"]) for end in ends] == [(2, True), (3, False)]
        assert all(array.flags.writeable and array.flags.owndata for array in (*obs, *rewards, *dones))
        assert [picture[0, 0, 0] for picture in env.get_images()] == NEXT[-1] and env.render().ndim == 3
        assert not np.array_equal(env.reset(), first)
        env.seed(3)
        np.testing.assert_array_equal(env.reset(), first)


@sb3
def test_sb3_gets_shallow_observations_and_one_action_from_zero():
    env = to_sb3(echo(CHOICES))
    env.reset()
    assert env.action_space.nvec.tolist() == [3, 2, 2] and not env.action_space.start.any()
    obs = env.step(np.array([[2, 0, 1]]))[0]
    assert (obs["now/gear"].tolist(), obs["now/grip"].tolist(), obs["before/gear"][0]) == ([2], [[0, 1]], 1)

    # The env's own values, which the adapter shifts on the way in.
    raw = fenv.wrappers.TransformObservation(echo(CHOICES), lambda obs: obs["now"])
    env = to_sb3(raw)
    env.reset()
    assert {key: part.tolist() for key, part in env.step(np.array([[2, 0, 1]]))[0].items()} == {
        "gear": [[1]],
        "grip": [[[5, 6]]],
    }


@sb3
def test_sb3_trains_on_images_and_unbounded_actions():
    from stable_baselines3 import PPO

    class Sighted(Everything):
        observation_space = Dict(
            level=Discrete(3, start=1), sensors=Tuple([Box(0, 255, (36, 36, 3), np.uint8), Box(0, 1, ())])
        )
        action_space = Tuple([Box([0, -np.inf], [10, np.inf]), Box(0, 5, (), np.int32)])

        def observe(self, key):
            return {"level": 3, "sensors": (jax.numpy.ones((36, 36, 3), np.uint8), 0.5)}

        def step(self, key, action):
            return key, fenv.TimeStep.of(self.observe(key), action[1])

    with pytest.warns(UserWarning, match="action_bound="):
        assert to_sb3(looping(Sighted())).action_space.high.tolist() == [10, 100, 5]
    env = to_sb3(looping(Sighted(), 3), 2, action_bound=2)
    assert env.action_space.low.tolist() == [0, -2, 0] and env.reset()["sensors/0"].dtype == np.uint8
    assert env.step(np.array([[0, 0, 2.7], [0, 0, 0.2]], np.float32))[1].tolist() == [3, 0]
    model = PPO("MultiInputPolicy", env, n_steps=4, batch_size=8, n_epochs=1).learn(8)
    assert [episode["l"] for episode in model.ep_info_buffer] == [3, 3]

    with pytest.raises(ValueError, match="all continuous or all discrete"):
        to_sb3(looping(Everything()))
    with pytest.raises(ValueError, match="action_bound is 0"):
        to_sb3(looping(Sighted()), action_bound=0)
    with pytest.raises(AttributeError, match=r"env\.replace"):
        env.set_attr("gravity", 1)


def scripted(actions):
    import torch

    remaining = iter(actions)
    return lambda td: td.set("action", torch.tensor(next(remaining)))


def by_step(tensor):
    return tensor[..., 0].T.tolist()


@torchrl
@pytest.mark.parametrize("kind", KINDS)
def test_torchrl_episodes(kind):
    from torchrl.envs import check_env_specs

    with contextlib.closing(to_torchrl(stopwatch(kind))) as env:
        check_env_specs(env, break_when_any_done="both")
        env.set_seed(3)
        steps = env.rollout(4, scripted(ACTIONS), break_when_any_done=False)
        after = steps["next"]
        assert by_step(after["observation"]) == FINAL and by_step(steps["observation"])[1:] == NEXT[:-1]
        assert by_step(after["terminated"]) == TERMINATED == after["info", "success"].T.tolist()
        assert by_step(after["truncated"]) == TRUNCATED and not steps["info", "success"].any()
        starts = steps["observation"][..., 1]
        assert (after["observation"][..., 1] == starts).all() and len(starts.unique()) == 4
        env.set_seed(3)
        assert (env.reset()["observation"] == steps["observation"][:, 0]).all()

        # TorchRL holds the first env still while the other finishes.
        steps = env.rollout(9, scripted(ACTIONS), break_when_any_done=False, break_when_all_done=True)
        assert by_step(steps["next", "observation"]) == [[1, 1], [2, 2], [2, 3]]
        assert by_step(env.rollout(2, scripted(ACTIONS))["next", "observation"]) == FINAL[:2]


@torchrl
@pytest.mark.parametrize("kind", KINDS)
def test_torchrl_resets_and_holds_single_rows_or_says_why_not(kind):
    import torch
    from torchrl.envs import StepCounter

    def refused(message):
        return (
            pytest.raises((ValueError, RuntimeError), match=message) if kind == "bridged" else contextlib.nullcontext()
        )

    with contextlib.closing(to_torchrl(stopwatch(kind))) as env:
        td = env.reset().set("action", torch.zeros(2, dtype=torch.long))
        held = env.step(td.clone().set("_step", torch.tensor([False, True])))["next"]
        assert held["observation"][:, 0].tolist() == held["reward"][:, 0].tolist() == [0, 1]
        with refused(r"step envs \[0\].*held still"):
            assert env.step(td)["next", "observation"][:, 0].tolist() == [1, 2]
        with refused(r"reset envs \[1\] alone"):
            steps = env.append_transform(StepCounter(2)).rollout(
                4, scripted(ACTIONS[1:].tolist() * 2), break_when_any_done=False
            )
            assert by_step(steps["observation"]) == [[0, 0], [0, 1], [1, 0], [0, 1]]


@torchrl
def test_torchrl_specs_of_every_kind():
    import torch
    from torchrl.envs import check_env_specs

    env = to_torchrl(looping(Everything()), 3)
    check_env_specs(env, break_when_any_done=False)
    assert env.observation_spec["observation", "sensors", "camera"].dtype == torch.uint8
    assert env.full_action_spec["action", "move"].shape == (3, 2)
    env = to_torchrl(echo(Tuple([CHOICES, Box(0, 9, (), np.uint16)])), 2)
    check_env_specs(env)
    steps = env.rollout(3)
    assert (steps["next", "observation", "now"] == steps["action"]).all()


@torchrl
def test_torchrl_records_video(tmp_path):
    import torch
    from torchrl.envs import check_env_specs
    from torchrl.record import CSVLogger, VideoRecorder

    env = to_torchrl(stopwatch("native"), from_pixels=True)
    check_env_specs(env, break_when_any_done=False)
    recorder = VideoRecorder(CSVLogger("run", str(tmp_path), video_format="pt"), "play")
    steps = env.append_transform(recorder).rollout(4, scripted(ACTIONS), break_when_any_done=False)
    assert by_step(steps["next", "pixels"][:, :, 0, 0]) == FINAL
    recorder.dump()
    video = torch.load(next(tmp_path.glob("run/videos/*.pt")))
    assert video.dtype == torch.uint8 and video.amax((0, 2, 3, 4)).tolist() == [0, 1, 2, 2, 3, 1, 2]


@torchrl
def test_tensors_cross_as_copies():
    import torch

    from fenv.adapters.tensors import to_jax, to_torch

    array = jax.numpy.ones(1024)
    to_torch(array, torch.device("cpu")).zero_()
    tensor = torch.ones(1024, requires_grad=True)
    crossed = to_jax(tensor, array.device)
    tensor.detach().zero_()
    assert array.sum() == crossed.sum() == 1024
    assert to_jax(torch.arange(6.0).bfloat16().reshape(2, 3).T, array.device).tolist() == [[0, 3], [1, 4], [2, 5]]

    env = to_torchrl(echo(Box(0, 9, (1024,))), 2)
    td = env.step(env.reset().set("action", torch.ones(2, 1024)))
    td.apply_(torch.zeros_like)
    assert (env.step(td)["next", "observation", "before"] == 1).all()


def as_actions(framework, values):
    if framework == "jax":
        return jax.numpy.asarray(values)
    import torch

    return torch.tensor(values)


@skrl
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("kind", ["native", "bridged"])
def test_skrl_episodes(kind, framework):
    with contextlib.closing(to_skrl(stopwatch(kind), framework=framework, device="cpu")) as env:
        first = np.array(env.reset()[0].tolist())
        *columns, infos = zip(*(env.step(as_actions(framework, row[:, None])) for row in ACTIONS), strict=True)
        obs, rewards, terminated, truncated = (np.array([step.tolist() for step in column]) for column in columns)
        assert obs[..., 0].tolist() == NEXT and rewards.shape == (4, 2, 1) and env.state() is None
        assert (terminated[..., 0].tolist(), truncated[..., 0].tolist()) == (TERMINATED, TRUNCATED)
        assert [info["final_observations"][:, 0].tolist() for info in infos] == FINAL
        assert [info["episode"]["success_at_end"].item() for info in infos if "episode" in info] == [1, 0]

    # With one env, skrl resets after each episode.
    with contextlib.closing(to_skrl(stopwatch(kind, 1), framework=framework)) as env:
        start = env.reset()[0]
        assert start.tolist() == first[:1].tolist()  # both follow skrl's seed
        assert [env.step(as_actions(framework, [[0]]))[0][0, 0].item() for _ in range(3)] == [1, 2, 3]
        again = env.reset()[0]
        assert again[0, 0] == 0 and again[0, 1] != start[0, 1]
        assert env.step(as_actions(framework, [[0]]))[0].tolist() == [[1, again[0, 1].item()]]


@skrl
def test_skrl_reads_our_vectors_with_its_own_tools():
    import torch
    from skrl.utils.spaces.torch import unflatten_tensorized_space

    env = to_skrl(echo(Dict(CHOICES.spaces, move=Box(-1, 1, (2, 1)))), 1)
    env.reset()
    obs = env.step(torch.tensor([[2, 0, 1, 0.5, -0.5]]))[0]
    now = {key: part.tolist() for key, part in unflatten_tensorized_space(env.observation_space, obs)["now"].items()}
    assert now == {"gear": [[2]], "grip": [[0, 1]], "move": [[[0.5], [-0.5]]]}

    for actor, critic in [("policy", "critic"), ("state", "privileged_state")]:
        split = fenv.wrappers.TransformObservation(stopwatch("native"), lambda o: {actor: o[:1], critic: o + 5})  # noqa: B023
        env = to_skrl(split)
        assert (env.observation_space.shape, env.state_space.shape) == ((1,), (2,))
        env.reset()
        env.state().zero_()
        assert env.state()[:, 0].tolist() == [5, 5]
        obs, *_, info = env.step(torch.tensor([[1], [0]]))
        assert (obs.tolist(), env.state()[:, 0].tolist()) == ([[0], [1]], [5, 6])
        assert info["final_states"][:, 0].tolist() == [6, 6]

    elsewhere = to_skrl(stopwatch("native"), device="meta")
    assert elsewhere.reset()[0].device == elsewhere.device == torch.device("meta")
    for options, message in [({"device": "gpu"}, "'cuda:0'"), ({"framework": "tf"}, "'jax'")]:
        with pytest.raises(ValueError, match=message):
            to_skrl(stopwatch("native"), **options)


@skrl
def test_skrls_own_ppo_values_a_time_out_at_its_final_observation():
    from skrl.agents.torch.ppo import PPO
    from skrl.memories.torch import RandomMemory
    from skrl.models.torch import DeterministicMixin, Model
    from skrl.trainers.torch import SequentialTrainer
    from skrl.utils.model_instantiators.torch import categorical_model

    env = to_skrl(stopwatch("native"))
    common = {"observation_space": env.observation_space, "action_space": env.action_space, "device": "cpu"}

    class Value(DeterministicMixin, Model):
        def __init__(self):
            Model.__init__(self, **common)
            DeterministicMixin.__init__(self)

        def compute(self, inputs, role):
            return 10 * inputs["observations"][:, :1] + 5, {}

    network = [{"name": "net", "input": "OBSERVATIONS", "layers": [2], "activations": "tanh"}]
    policy = categorical_model(network=network, output="ACTIONS", **common)
    policy.init_state_dict(role="policy")
    policy.net_container[-1].bias.data[0] = 100  # it never stops
    settings = {"discount_factor": 0.9}
    settings["experiment"] = {"write_interval": 0, "checkpoint_interval": 0}
    memory = RandomMemory(memory_size=3, num_envs=2, device="cpu")
    agent = PPO(models={"policy": policy, "value": Value()}, memory=memory, cfg=settings, **common)
    SequentialTrainer(
        env=env, agents=agent, cfg={"timesteps": 3, "headless": True, "close_environment_at_exit": False}
    ).train()
    assert memory.get_tensor_by_name("rewards")[:, 0, 0].tolist() == [1, 1, 32.5]


@sb3
@pytest.mark.simulator("envpool")
def test_the_sb3_example_runs():
    returns = example("sb3_pendulum")["train"](total_steps=128, num_steps=8, episodes=1)
    assert set(returns) == {"envpool", "gymnasium"} and all(-3300 < value < 0 for value in returns.values())


@pytest.mark.parametrize("trainer", [pytest.param("torchrl", marks=torchrl), pytest.param("skrl", marks=skrl)])
def test_the_cartpole_examples_run(trainer):
    assert 8 <= example(f"{trainer}_cartpole")["train"](total_steps=128, num_steps=4, episodes=32) <= 500
