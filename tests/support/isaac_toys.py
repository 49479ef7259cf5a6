"""Isaac Lab's own cartpoles, with a robot file that needs no download."""

from pathlib import Path

import fenv
from fenv.bridge.callback import handle

ROBOT_FILE = str(Path(fenv.bridge.__file__).with_name("cartpole.usda"))
CARTPOLES = {"direct": ("Isaac-Cartpole-Direct", "cartpole"), "manager": ("Isaac-Cartpole", "robot")}


def offline(workflow):
    """The edits of a task's config, as plain data."""
    return {"scene.ground": None, f"scene.{CARTPOLES[workflow][1]}.spawn.usd_path": ROBOT_FILE}


def cartpole(workflow, edits=None, **options):
    return fenv.make(f"isaaclab/{CARTPOLES[workflow][0]}", cfg=offline(workflow) | (edits or {}), **options)


def open_isaac_env():
    """Isaac Lab's env behind the newest open bridge."""
    return list(handle._OPEN.values())[-1]._host.simulator.env
