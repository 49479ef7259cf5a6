"""The keywords of an Isaac Lab env. They are checked before Isaac Lab takes its time to start."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...bridge import devices
from ...wrappers.episodes import as_names
from .config import check_edits


@dataclasses.dataclass
class IsaacOptions:
    """The last two are the bridge's too."""

    cfg: Any = None
    presets: Sequence[str] = ()
    play: bool = False
    clip_actions: float | None = None
    launch: Mapping[str, Any] | None = None
    sim_device: str | None = None
    render_device: str | None = None
    log_keys: Sequence[str] = ()
    main_thread: bool = False
    max_episode_steps: int | None = None
    frame_skip: int = 1

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> "IsaacOptions":
        return cls(**{name: value for name, value in keywords.items() if name in cls.__annotations__})

    def __post_init__(self) -> None:
        check_edits(self.cfg)
        self.presets = as_names(self.presets)
        self.log_keys = as_names(self.log_keys)
        self.sim_device = self.sim_device and devices.check_device("sim_device", self.sim_device)
        self.render_device = self.render_device and devices.check_device("render_device", self.render_device)
        if not all(isinstance(preset, str) and preset.isidentifier() for preset in self.presets):
            raise ValueError(f"presets is {self.presets!r}, but must list names, such as ['newton_mjwarp'].")
        if self.play not in (True, False):
            raise TypeError(f"play is {self.play!r}, but must be True or False.")
        if self.clip_actions is not None and not (type(self.clip_actions) in (int, float) and self.clip_actions > 0):
            raise ValueError(f"clip_actions is {self.clip_actions!r}, but must be a positive number, or None.")
        if not isinstance(self.launch or {}, Mapping):
            raise TypeError(f"launch is {self.launch!r}, but must be a dict, such as {{'enable_cameras': True}}.")
        if self.render_device == "cpu":
            raise ValueError("render_device is 'cpu', but Isaac Lab draws on a GPU. Use 'cuda:N', or leave it out.")
