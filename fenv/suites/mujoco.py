"""The ids of fenv's own tasks on `fenv.physics.MuJoCo`."""

from typing import Any

from ..checks import require_extra
from .base import Loaded


def ids() -> list[str]:
    return ["ArmReach", "Go1Walk"]


def load(name: str, max_episode_steps: int | None, /, **options: Any) -> Loaded:
    if name == "ArmReach":
        from ..physics.tasks.arm import ArmReach

        return Loaded(ArmReach().replace(**options), max_episode_steps or 50)
    require_extra("envpool_assets_mujoco_large", "go1")
    from ..physics.tasks import go1

    return Loaded(go1.make(**options), max_episode_steps or 1000)
