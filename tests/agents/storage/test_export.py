"""ONNX export, against onnxruntime."""

import json
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from agent_toys import COMBINED, SMALL, Matching, train
from stored import STORED
from toys import KEY, Everything, keys, looping

import fenv
from fenv.spaces import Box, Dict
from fenv.wrappers import FlattenObservation, FrameStack
from fenv_agents import SAC, export_onnx, fit
from fenv_agents.cli import main

pytestmark = pytest.mark.simulator("onnxruntime")

RUN_ALONE = """
import sys, numpy, onnxruntime
session, inputs = onnxruntime.InferenceSession("policy.onnx"), dict(numpy.load("inputs.npz"))
numpy.savez("outputs.npz", *session.run(None, inputs))
assert "jax" not in sys.modules and [entry.name for entry in session.get_inputs()] == ["sign"]
"""


def test_onnxruntime_alone_gives_the_same_actions_from_raw_observations(tmp_path):
    ppo = SMALL.replace(actor_keys="sign", total_steps=5000)
    policy = ppo.policy(train(ppo, looping(Matching(1000)), KEY)[0])
    export_onnx(policy, tmp_path / "policy.onnx")
    signs = np.random.default_rng(0).uniform(998, 1002, 1000).astype(np.float32)
    np.savez(tmp_path / "inputs.npz", sign=signs)
    subprocess.run([sys.executable, "-c", RUN_ALONE], cwd=tmp_path, check=True)

    gear, throttle = np.load(tmp_path / "outputs.npz").values()
    _, expected = jax.vmap(lambda sign: policy((), KEY, {"sign": sign}))(signs)
    np.testing.assert_array_equal(gear, expected["gear"])
    np.testing.assert_allclose(throttle, expected["throttle"], atol=1e-5, rtol=0)
    assert np.ptp(throttle) > 1


def test_images_masks_and_memory_follow_an_episode(tmp_path):
    import onnxruntime

    task = Everything()
    policy = jax.jit(lambda: COMBINED.untrained_actor(KEY, task.observation_space, task.action_space))()
    interface = export_onnx(policy, tmp_path / "policy.onnx")
    names = [[entry["name"] for entry in interface[side]] for side in ("inputs", "outputs")]
    assert names[0] == ["action_mask", "level", "sensors/camera", "sensors/joints", "memory"]
    assert names[1] == ["action/gear", "action/grip", "action/move", "next_memory"]

    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["fenv"])["inputs"] == interface["inputs"]
    assert interface["memory"] == {"memory": {"episode_start": "zeros", "then": "next_memory"}}
    carry, memory, act = policy.init(), np.zeros((1, 8), np.float32), jax.jit(policy)
    for obs in map(jax.jit(task.observe), keys(5)):
        obs["sensors"]["joints"] -= 1000
        carry, action = act(carry, KEY, obs)
        parts = {name: np.asarray(part)[None] for name, part in policy.roles.read(obs, names[0]).items()}
        *actual, memory = session.run(None, parts | {"memory": memory})
        for got, expected in zip([*actual, memory], jax.tree.leaves((action, carry)), strict=True):
            np.testing.assert_allclose(got[0], expected, atol=1e-5)


def test_the_command_writes_only_a_model_that_passed_the_check(tmp_path, capsys, monkeypatch):
    command = ["export", str(STORED / "format-1"), "--out", str(tmp_path / "policy.onnx")]
    from fenv_agents.storage import onnx

    convert = onnx.to_onnx
    with monkeypatch.context() as patch:
        patch.setattr(onnx, "to_onnx", lambda act, *rest: convert(lambda obs: act(-obs), *rest))
        assert main(command) == 1
    assert "action differs in" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())

    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == [{"name": "obs", "shape": ["batch", 4], "dtype": "float32"}]
    assert [path.name for path in tmp_path.iterdir()] == ["policy.onnx"]


class Reader(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        words = nn.Embed(2, 4)(inputs["tokens"].astype(int)).ravel()
        return jax.numpy.concatenate([words, jax.numpy.sqrt(inputs["range"])])


def test_your_own_encoder_is_checked_on_what_the_space_allows(x64, tmp_path):
    space = Dict(tokens=Box(0, 1, (3,), np.int64), range=Box(0, np.inf, (2,), np.float64))
    agent = SMALL.replace(actor_encoder=Reader(), raw_keys=("tokens", "range"))
    policy = jax.jit(lambda: agent.untrained_actor(KEY, space, Box(-1, 1, (2,))))()
    assert export_onnx(policy, tmp_path / "policy.onnx", space)["largest_difference"] < 1e-6


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*")), ids=lambda folder: folder.name)
def test_a_run_of_any_format_exports_for_the_oldest_runtime_that_has_its_opset(folder, tmp_path):
    import onnx

    assert export_onnx(folder, tmp_path / "policy.onnx")["largest_difference"] < 1e-4
    model = onnx.load(tmp_path / "policy.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [(opset.domain, opset.version) for opset in model.opset_import]) == (8, [("", 18)])


def test_a_robot_can_stack_its_frames_from_the_metadata_alone(tmp_path):
    import onnxruntime

    plain = fenv.make("Pendulum-v1", max_episode_steps=4)
    env = FlattenObservation(FrameStack(plain, 3))
    agent = SAC(total_steps=2, num_envs=2, hidden_sizes=(4,), batch_size=2, buffer_size=8)
    run = fit(agent, env, tmp_path / "run", eval_episodes=1, progress=False)
    export_onnx(run.folder, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    stack, flatten = json.loads(session.get_modelmeta().custom_metadata_map["fenv"])["observation_wrappers"]
    assert (stack["name"], flatten["name"]) == ("FrameStack", "FlattenObservation")
    assert (stack["order"], stack["episode_start"]) == ("oldest first", "the first observation, repeated")

    state, first = env.reset(KEY)
    plain_state, reading = plain.reset(KEY)
    frames = [reading.obs] * (stack["size"] - 1) + [plain.step(plain_state, np.ones(1))[1].obs]
    (action,) = session.run(None, {"obs": np.ravel(frames)[None]})
    np.testing.assert_array_equal(first.obs, np.ravel([reading.obs] * stack["size"]))
    np.testing.assert_allclose(action[0], run.policy((), KEY, env.step(state, np.ones(1))[1].obs)[1], rtol=1e-4)
