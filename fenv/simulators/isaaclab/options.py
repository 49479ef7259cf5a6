"""The keywords of an Isaac Lab env, checked before Isaac Lab takes its time to start, and its config's edits."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...bridge import devices
from ...checks import suggest
from ...wrappers.episodes import as_names

# Isaac Lab imports and calls what such text names.
_NAMES_CODE = re.compile(r"\s*(lambda\b.*|[^:]+:\s*[^\W\d][\w.]*)\s*", re.DOTALL)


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
        if not (self.cfg is None or callable(self.cfg) or isinstance(self.cfg, Mapping)):
            raise TypeError(
                f"cfg is {self.cfg!r}, but must be a dict of dotted paths, as in {{'sim.dt': 0.01}}, or a function "
                "that edits the config. For a config object of your own, build the env and use fenv.from_isaaclab."
            )
        _refuse_code(self.cfg)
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


def _refuse_code(value: Any) -> None:
    if isinstance(value, str) and _NAMES_CODE.fullmatch(value):
        raise ValueError(f"cfg holds {value!r}, which names code. Pass the object itself, or a function as cfg.")
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            _refuse_code(part)


def edited(config: Any, edits: Any) -> Any:
    if callable(edits):
        return edits(config) or config
    for path, value in (edits or {}).items():
        _set(config, str(path).split("."), value, "cfg")
    return config


def _set(owner: Any, path: list[str], value: Any, walked: str) -> None:
    settings, name = _settings(owner), path[0]
    if isinstance(owner, dict) and ".".join(path) in settings:  # keys such as ".*_joint" hold dots
        name, path = ".".join(path), path[:1]
    if name not in settings:
        raise ValueError(f"{walked} has no setting {name!r}.{suggest(name, settings)} It has {sorted(settings)}.")
    old, walked = settings[name], f"{walked}.{name}"
    if path[1:]:
        _set(old, path[1:], value, walked)
    elif isinstance(value, Mapping) and _settings(old):  # how TOML reads a dotted key
        for key, part in value.items():
            _set(old, str(key).split("."), part, walked)
    elif isinstance(owner, dict):
        owner[name] = _like(old, value, walked)
    else:
        setattr(owner, name, _like(old, value, walked))


def _settings(owner: Any) -> dict[str, Any]:
    if isinstance(owner, dict):
        return {key: value for key, value in owner.items() if isinstance(key, str)}
    if dataclasses.is_dataclass(owner) and not isinstance(owner, type):
        return {name: value for name, value in vars(owner).items() if not name.startswith("_")}
    return {}


def _like(old: Any, value: Any, walked: str) -> Any:
    """JSON has no tuples, and TOML no null."""
    if isinstance(value, str) and value == "None":
        return None
    if isinstance(value, str) and isinstance(old, int | float):
        raise TypeError(f"{walked} is {old!r}, so it cannot be set to the text {value!r}.")
    return tuple(value) if isinstance(value, list) and not isinstance(old, list) else value
