import base64
import re
import subprocess
import sys
import tracemalloc

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gym_toys import Canvas, GymCounter
from toys import IDLE, KEY, Counter, RandomStart, looping, random_policy
from videos import read_frames

import fenv
from fenv import TimeStep


class Fading(RandomStart):
    """Its picture brightens by 40 a step. Half of the episodes end on step 2, and the rest on step 4."""

    def step(self, position, action):
        ends = (position[0] >= 3) | ((position[0] >= 1) & (position[0] < 1.5))
        return position + 1, TimeStep.of(position + 1, 1.0, ends)

    def render(self, position):
        return jnp.full((15, 31, 3), 80 + 40 * jnp.floor(position[0]), jnp.uint8)


@pytest.mark.parametrize("name", ["grid.mp4", "-a b: 'c' %d.GIF"])
def test_each_tile_shows_one_episode_and_dims_at_its_end(tmp_path, name):
    video = fenv.record(looping(Fading()), IDLE, KEY, tmp_path / "new" / name, 8, tile_size=62)
    assert [path.name for path in video.path.parent.iterdir()] == [name]
    frames = read_frames(video)
    assert frames.shape == (video.num_frames, 3 * 32 - 2, 3 * 64 - 2, 3)
    brightness = frames[:, 15::32, 31::64, 0].reshape(5, 9).T[:8]
    stories = {tuple(10 * np.round(tile / 10).astype(int)) for tile in brightness}
    assert stories == {(80, 120, 60, 60, 60), (80, 120, 160, 200, 100)}


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Pendulum-v1", {}),
        ("gymnasium/Pendulum-v1", {"num_envs": 4}),
        ("gymnasium/MiniGrid-Empty-5x5-v0", {"num_envs": 5, "num_workers": 2}),
        pytest.param(
            "envpool/Pendulum-v1", {"num_envs": 4, "render_mode": "rgb_array"}, marks=pytest.mark.simulator("envpool")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.slow
def test_real_envs_move_in_their_tiles(tmp_path, env_id, options):
    with fenv.make(env_id, **options) as made:
        env = fenv.wrappers.FrameStack(made, 2)
        frames = read_frames(
            fenv.record(env, random_policy(env), KEY, tmp_path / "v.mp4", 4, tile_size=64, max_steps=9)
        )
    assert frames.shape == (10, 130, 130, 3)
    assert np.abs(frames - frames[:1]).max() > 100


@pytest.mark.slow
@pytest.mark.simulator("envpool")
def test_envpools_mujoco_draws_in_a_process_that_has_not_drawn_yet():
    script = """
import fenv, jax
env = fenv.make("envpool/Hopper-v4", num_envs=1, render_mode="rgb_array")
assert env.render(env.reset(jax.random.key(0))[0]).std() > 10
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("channels", [(), (1,), (4,)], ids=["grey", "one channel", "RGBA"])
def test_grey_and_rgba_frames(tmp_path, channels):
    class Plain(Fading):
        def render(self, position):
            return jnp.full((32, 48, *channels), 90, jnp.uint8)

    gymnasium.registry["Canvas-v0"] = gymnasium.envs.registration.EnvSpec("Canvas-v0", Canvas)
    with fenv.make("gymnasium/Canvas-v0", shape=(32, 48, *channels), render_mode="rgb_array") as bridged:
        for env in (looping(Plain()), bridged):
            frames = read_frames(fenv.record(env, IDLE, KEY, tmp_path / "v.gif", 1, tile_size=48, max_steps=1))
            np.testing.assert_allclose(frames[0], np.full((32, 48, 3), 90), atol=2)


def test_a_factory_is_told_to_set_the_render_mode(tmp_path):
    with fenv.from_gymnasium(Canvas) as env, pytest.raises(NotImplementedError, match=r"canvas.*inside your factory"):
        fenv.record(env, IDLE, KEY, tmp_path / "v.gif")


def test_an_env_that_takes_no_render_mode_still_draws():
    gymnasium.registry["Late-v0"] = gymnasium.envs.registration.EnvSpec("Late-v0", lambda: Canvas("rgb_array"))
    with fenv.make("gymnasium/Late-v0", render_mode="rgb_array") as env:
        np.testing.assert_array_equal(env.render(env.reset(KEY)[0]), np.full((32, 48, 3), 90))


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_a_notebook_gets_the_file_itself(tmp_path, suffix):
    video = fenv.record(looping(Fading()), IDLE, KEY, tmp_path / f'"><script>.{suffix}', 1)
    html = video._repr_html_()
    assert base64.b64decode(re.search(rf"/{suffix};base64,([^\"]+)", html)[1]) == video.path.read_bytes()
    assert "script" not in html


def test_frames_stream_to_the_file(tmp_path):
    class Endless(Fading):
        step = RandomStart.step

    env = looping(Endless(), 100)
    fenv.record(env, IDLE, KEY, tmp_path / "warm.mp4", 4, max_steps=1)
    tracemalloc.start()
    video = fenv.record(env, IDLE, KEY, tmp_path / "long.mp4", 4)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert video.num_frames == 101
    assert peak < 20 * 250 * 514 * 3  # the size of 20 frames


def test_bad_input_leaves_an_earlier_video_alone(tmp_path):
    (path := tmp_path / "v.mp4").write_text("earlier")
    with fenv.from_gymnasium(GymCounter, 2) as bridged:
        for env, arguments, message in [
            (looping(Fading()), {"path": tmp_path / "v.avi"}, r"must end in \.mp4 or \.gif"),
            (looping(Fading()), {"num_episodes": 10**6}, "from 1 to 256"),
            (looping(Fading()), {"tile_size": 10**5}, "tile_size is 100000"),
            (looping(Counter()), {}, "cannot be drawn"),
            (bridged, {}, "cannot be drawn"),
            (bridged, {"num_episodes": 3}, "need num_envs=3"),
        ]:
            with pytest.raises((ValueError, NotImplementedError, jax.errors.JaxRuntimeError), match=message):
                fenv.record(env, IDLE, KEY, **{"path": path, **arguments})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
