"""`fenv play`, in a real browser, and videos of a MuJoCo model."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest
from paths import TESTS
from PIL import Image
from puck import Puck
from toys import KEY, looping
from videos import read_frames

import fenv
from fenv.viewer.simulation import Simulation
from fenv_agents import fit

pytestmark = [pytest.mark.simulator("mjviser"), pytest.mark.slow]

REGISTRATION = "import fenv, puck; fenv.register('Puck-v0', puck.Puck, max_episode_steps=100_000)"
STILL = fenv.as_policy(lambda key, obs: np.zeros(1, np.float32))
SMALL = {"num_envs": 2, "num_steps": 8, "num_minibatches": 1, "num_epochs": 1, "hidden_sizes": (4,)}


def train(folder, steps):
    short = {"eval_env_options": {"max_episode_steps": 2}, "eval_episodes": 2, "progress": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fenv.registry, "_ENTRIES", {})
        exec(REGISTRATION)
        fit("ppo", "Puck-v0", folder, settings=SMALL | {"total_steps": steps}, resume=True, **short)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The run's folder, the server's process, and the page."""
    from playwright.sync_api import sync_playwright

    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    train(folder := tmp_path_factory.mktemp("puck"), 16)
    (folder / "my_task.py").write_text(REGISTRATION)
    command = [sys.executable, "-m", "fenv_agents", "play", folder, "--import", "my_task", "--port", "18080"]
    command += ["--env-option", "max_episode_steps=100000"]
    variables = os.environ | {"PYTHONPATH": str(TESTS / "support"), "MUJOCO_GL": "disable"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables, cwd=folder) as server:
        try:
            said = []
            for line in server.stderr:
                said.append(line)
                if line.startswith("Open "):
                    break
            assert said and said[-1].startswith("Open http://127.0.0.1:"), said
            flags = ["--disable-background-networking", "--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(executable_path=browser, args=flags).new_page()
                page.set_viewport_size({"width": 640, "height": 480})
                page.set_default_timeout(120_000)
                page.goto(said[-1].split()[1])
                page.get_by_text("<b>asked</b>").wait_for()
                page.get_by_role("alert").get_by_role("button").click()  # it says that WebGL is in software
                yield folder, server, page
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 130
        finally:
            server.kill()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def shown(page, pattern):
    found = re.search(pattern, page.inner_text("body"))
    return float(found[1].replace(",", "")) if found else np.nan


def speed(page):
    return shown(page, r"speed\t(\S+)")


def step(page):
    return shown(page, r"Step (\d+)")


def reset(page):
    page.get_by_role("button", name="Reset", exact=True).click()
    until(lambda: speed(page) == 0)


def red_in(page):
    pixels = np.array(Image.open(io.BytesIO(page.screenshot()))).astype(int)
    return pixels[..., 0] > 60 + pixels[..., 1:3].max(axis=-1)


def test_it_listens_on_the_loopback_address_alone(served):
    connections = psutil.Process(served[1].pid).net_connections()
    assert {one.laddr.ip for one in connections if one.status == "LISTEN"} == {"127.0.0.1"}


def test_the_browser_draws_the_model_and_orbits_it(served):
    page = served[2]
    until(lambda: red_in(page).sum() > 2000)
    before = red_in(page)
    page.mouse.move(40, 400)
    page.mouse.down()
    page.mouse.move(100, 440, steps=2)
    page.mouse.up()
    until(lambda: (red_in(page) ^ before).sum() > 500)


def test_pause_holds_the_step(served):
    page = served[2]
    page.get_by_label("Pause").check()

    def is_held():
        before = step(page)
        time.sleep(1.5)
        return step(page) == before

    until(is_held)
    held = step(page)
    page.get_by_label("Pause").uncheck()
    until(lambda: step(page) > held)


def test_a_push_gives_its_speed_and_reset_takes_it_away(served):
    page = served[2]
    assert speed(page) == 0
    page.get_by_role("button", name="Push", exact=True).click()
    until(lambda: speed(page) == 1)
    reset(page)


def test_the_mouse_pulls_the_robot(served):
    page = served[2]
    y, x = np.argwhere(red_in(page)).mean(axis=0)
    page.keyboard.down("Control")
    page.mouse.move(x, y)
    page.mouse.down(button="right")
    page.mouse.move(x + 60, y, steps=4)
    until(lambda: shown(page, r"speed\t\S+\t(\S+)") > 0)
    page.mouse.up(button="right")
    page.keyboard.up("Control")
    reset(page)


def test_a_slider_steers_the_command(served):
    page = served[2]
    page.get_by_label("Steer").check()
    forward = page.locator("input[inputmode]").nth(1)
    forward.fill("0.75")
    forward.press("Enter")
    until(lambda: shown(page, r"asked</b>\t(\S+)") == 0.75)


def test_it_follows_a_run_that_trains_on(served):
    folder, _, page = served
    assert shown(page, r"after (\S+) steps") == 16
    action = shown(page, r"action\t(\S+)")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SMALL, "learning_rate", 0.1)
        train(folder, 160)
    until(lambda: shown(page, r"after (\S+) steps") == 160)
    until(lambda: abs(shown(page, r"action\t(\S+)") - action) > 0.02)


def test_other_envs_are_pointed_to_record_and_a_bad_port_is_refused():
    with pytest.raises(ValueError, match="fenv record"):
        fenv.play(fenv.make("Pendulum-v1"), STILL, KEY)
    with pytest.raises(ValueError, match="port is 0"):
        fenv.play(looping(Puck()), STILL, KEY, port=0)


@pytest.mark.simulator("mujoco_playground")
def test_a_playground_robot_is_pushed_and_steered():
    env = fenv.make("playground/Go1JoystickFlatTerrain")
    simulation = Simulation(env, fenv.as_policy(lambda key, obs: np.zeros(12, np.float32)), KEY)
    before = simulation.frame.qvel[0]
    simulation.step(3 * np.eye(18)[0], np.array([0.5, 0, 0]))
    assert simulation.frame.qvel[0] > before + 2
    assert simulation.frame.command.tolist() == [0.5, 0, 0]
    assert simulation.seconds_per_step == pytest.approx(0.02)
    assert "log/reward/tracking_lin_vel" in simulation.terms


def redness(frames):
    return (frames[..., 0] > 40 + frames[..., 1:].max(axis=-1)).mean()


def test_a_video_takes_a_camera_and_a_size_and_at_most_30_frames_a_second(tmp_path):
    env = looping(Puck(), 10)
    usual = read_frames(fenv.record(env, STILL, KEY, tmp_path / "v.mp4"))
    assert usual.shape == (6, 360, 480, 3) and redness(usual) > 0.05
    sky = read_frames(fenv.record(env, STILL, KEY, tmp_path / "v.mp4", 2, camera="sky", tile_size=64, fps=10))
    assert sky.shape == (11, 48, 130, 3) and redness(sky) == 0
    with pytest.raises(ValueError, match=r"no camera 'ski'.*'sky'"):
        fenv.record(env, STILL, KEY, tmp_path / "v.mp4", camera="ski")


def test_what_a_jitted_render_adds_to_the_picture_is_kept(tmp_path):
    class Marked(Puck):
        @jax.jit
        def render(self, state):
            return self.physics.render(state.data).at[:60].set(255)

    env = looping(Marked(), 1)
    frames = read_frames(fenv.record(env, STILL, KEY, tmp_path / "v.mp4", 1, tile_size=64))
    assert frames[0, :8].min() > 240 and redness(frames[0]) > 0.03
    with pytest.raises(ValueError, match="does not just return"):
        fenv.record(env, STILL, KEY, tmp_path / "v.mp4", camera="sky")
