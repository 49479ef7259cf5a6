"""The page: mjviser draws the model, and these are the controls beside it."""

import collections
import copy
import html
import math
import time
from typing import Any, Self

import mjviser
import mujoco
import numpy as np
import viser

from ..physics.posing import PosedModel
from ..physics.views import distance_to_see, travelling_robot
from .simulation import Simulation

_PICTURE_SECONDS, _TEXT_SECONDS = 1 / 60, 0.25
_UNSEEN = {"body_mass", "body_ipos", "qpos0"}
_JOYSTICK = ("Forward", "Left", "Turn")


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Any visitor could otherwise open a tunnel from the public internet."""


class Page:
    def __init__(self, simulation: Simulation, host: str, port: int):
        self.caption = ""
        self._simulation = simulation
        original = simulation.frame.scene.model
        self._posed = PosedModel(original, copy.copy(original))
        self._pose()
        self._root = travelling_robot(self._posed.model, self._posed.data)
        self._clicks = collections.deque[str]()  # filled by the server's threads
        self._drawn_at = self._written_at = time.monotonic()
        self._simulated = 0.0  # seconds since the text was written

        self._server = _Server(host, port, label="fenv play", verbose=False)
        self._server.gui.configure_theme(show_share_button=False, show_logo=False, control_layout="collapsible")
        self._scene = mjviser.ViserMujocoScene(self._server, self._posed.model, num_envs=1)
        self._status = self._server.gui.add_html("")
        self._paused = self._server.gui.add_checkbox("Pause", False)
        self._add_button("Reset")
        self._mouse = None if simulation.frame.qvel is None else self._add_pushing()
        self._sliders = [] if simulation.frame.command is None else self._add_steering()
        self._terms = self._server.gui.add_html("")
        self._add_camera()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()

    def directions(self) -> str:
        host, port = self._server.get_host(), self._server.get_port()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return f"Open http://{address}\nOver SSH, connect with: ssh -L {port}:{address} ...\nCtrl-C stops."

    def advance(self) -> float:
        """Answer the controls, take a step, and show it. Returns the seconds that it stands for."""
        simulation = self._simulation
        clicks = [self._clicks.popleft() for _ in range(len(self._clicks))]
        if "Reset" in clicks:
            simulation.reset()
        elif not self._paused.value:
            simulation.step(self._push("Push" in clicks), self._command())
            self._simulated += simulation.seconds_per_step
        if self._pose() - _UNSEEN:
            self._scene.rebuild_visual_handles()
        now = time.monotonic()
        if now - self._drawn_at > _PICTURE_SECONDS:
            self._drawn_at = now
            self._scene.update_from_mjdata(self._posed.data)
        if now - self._written_at > _TEXT_SECONDS:
            self._write(self._simulated / (now - self._written_at))
            self._written_at = now
            self._simulated = 0
        return simulation.seconds_per_step

    def _add_button(self, label: str, hint: str | None = None) -> None:
        self._server.gui.add_button(label, hint=hint).on_click(lambda _: self._clicks.append(label))

    def _add_pushing(self) -> Any:
        self._add_button("Push", "Shove the robot, or the body that you clicked. Or pull it: Ctrl + right-drag.")
        self._push_speed = self._server.gui.add_slider("Push (m/s)", 0.1, 5.0, 0.1, 1.0)
        return self._scene.enable_perturbation()

    def _add_steering(self) -> list[Any]:
        lows, highs = self._simulation.command_range()
        is_joystick = self._root is not None and len(lows) == len(_JOYSTICK)
        labels = _JOYSTICK if is_joystick else [f"command[{index}]" for index in range(len(lows))]
        self._steered = self._server.gui.add_checkbox("Steer", False, hint="Otherwise the task gives the commands.")
        return [
            self._server.gui.add_slider(label, math.floor(10 * low) / 10, math.ceil(10 * high) / 10 or 0.1, 0.01, 0.0)
            for label, low, high in zip(labels, lows, highs, strict=True)
        ]

    def _add_camera(self) -> None:
        model, data = self._posed.model, self._posed.data
        self._scene.camera_tracking_enabled = self._root is not None
        distance = 1.5 * model.stat.extent if self._root is None else distance_to_see(model, data, self._root)
        self._scene.create_scene_gui(camera_distance=distance)

    def _pose(self) -> set[str]:
        frame = self._simulation.frame
        velocities = {} if frame.qvel is None else {"qvel": frame.qvel}  # which damp the mouse's pull
        return self._posed.show(frame.scene.replace(pose=frame.scene.pose | velocities))

    def _command(self) -> np.ndarray | None:
        return np.array([slider.value for slider in self._sliders]) if self._sliders and self._steered.value else None

    def _push(self, is_shoved: bool) -> np.ndarray | None:
        """The change of velocities that the forces would make in one step. A task may overwrite applied forces."""
        if self._mouse is None:
            return None
        model, data = self._posed.model, self._posed.data
        self._mouse.step(data, paused=False)
        impulses = data.xfrc_applied * self._simulation.seconds_per_step
        if is_shoved:
            first_tree = np.flatnonzero(model.body_treeid == 0)  # of an arm, its elbow is shoved
            body = self._mouse.pert.select or self._root or first_tree[len(first_tree) // 2]
            angle = np.random.default_rng().uniform(0, 2 * np.pi)
            mass = 1 / (model.body_invweight0[body, 0] or math.inf)
            impulses[body, :2] += mass * self._push_speed.value * np.array([np.cos(angle), np.sin(angle)])
        at_joints, change = np.zeros(model.nv), np.zeros((1, model.nv))
        for body in np.flatnonzero(impulses.any(axis=1)):
            mujoco.mj_applyFT(model, data, impulses[body, :3], impulses[body, 3:], data.xipos[body], body, at_joints)
        mujoco.mj_solveM(model, data, change, at_joints[None])
        return change[0]

    def _write(self, pace: float) -> None:
        simulation = self._simulation
        lines = [self.caption, f"Step {simulation.counts.get('reward', 0)} of this episode"]
        if simulation.last_return is not None:
            lines.append(f"Last episode's return: {simulation.last_return:.5g}")
        if pace < 0.8 and not self._paused.value:
            lines.append(f"Slower than real time: {pace:.1f}x")
        self._status.content = _panel("<br>".join(html.escape(line) for line in lines if line))

        rows = ["<tr><th align=left>Per step<th align=right>Now<th align=right>Episode"]
        for name in sorted(simulation.totals, key=lambda name: (name != "reward", name)):
            values = simulation.terms.get(name, math.nan), simulation.totals[name] / simulation.counts[name]
            cells = "".join(f"<td align=right width=25%>{value:.3f}" for value in values)
            rows.append(f"<tr><td style='overflow-wrap:anywhere'>{html.escape(name.removeprefix('log/'))}{cells}")
        self._terms.content = _panel(f"<table width=100%>{''.join(rows)}</table>")

        for slider, value in zip(self._sliders, simulation.frame.command if self._sliders else (), strict=True):
            slider.disabled = not self._steered.value
            if not self._steered.value:
                slider.value = round(float(np.clip(value, slider.min, slider.max)), 2)


def _panel(content: str) -> str:
    return f"<div style='padding:0.5em 0.75em;font-size:0.8em;font-variant-numeric:tabular-nums'>{content}</div>"
