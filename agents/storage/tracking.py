"""Logging to Weights & Biases. The folder has all that it gets, so whatever goes wrong here is only a warning."""

import contextlib
import dataclasses
import re
import secrets
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from ..checks import import_extra
from .config import RunConfig
from .credentials import without_credentials
from .files import read_record, write_json
from .metrics import Row, without_missing

_FILE = "wandb.json"
_LOGGED = ("agent", "env_id", "env_options", "seed", "preset", "init_from", "metadata")
_SETTINGS = {
    "finish_timeout": 60,  # what is left stays on disk, for `wandb sync`
    "console": "off",
    "quiet": True,
    "x_disable_meta": True,  # it would send the command line as it is
}


def project_of(given: str | None, folder: Path | None) -> str | None:
    """Checked. None is that of the folder, and "" is none."""
    stored = _stored(folder)
    project = stored.get("project") if given is None and stored.get("is_on") else given
    if not isinstance(project, str | None) or (project and not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", project)):
        raise ValueError(f"wandb is {project!r}, but must be PROJECT or ENTITY/PROJECT, without any of \\#?%:.")
    if given:  # a resumed run goes on without it
        import_extra("wandb", "wandb")
    return project or None


def _stored(folder: Path | None) -> dict[str, Any]:
    return read_record(folder / _FILE) if folder else {}


@dataclasses.dataclass
class Tracker:
    """Of one run or sweep. After an error it does nothing more, as it does without a `project`."""

    project: str | None = None
    id: str = ""
    is_new: bool = True

    @classmethod
    def of(cls, project: str | None, folder: Path | None) -> Self:
        """The folder keeps the id, so that a resumed run goes on as the same."""
        stored = _stored(folder)
        is_new = project is not None and project != stored.get("project")
        stored = {"project": project, "id": secrets.token_hex(4)} if is_new else stored
        if folder and stored:
            write_json(folder / _FILE, stored | {"is_on": bool(project)})
        return cls(project, str(stored.get("id")), is_new)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.project = None
            warnings.warn(f"W&B failed, and training goes on without it: {error!s:.300}", stacklevel=1)

    @contextlib.contextmanager
    def run(self, config: RunConfig, name: str, rows: list[Row], group: str | None = None) -> Iterator["TrackedRun"]:
        """`rows` are those that the run had before. W&B gets the ones that it lacks."""
        tracked = TrackedRun(self)
        if self.project:
            with self.guarded():
                tracked.client = self._start(config, name, group)
                tracked.first_step = tracked.client.step
                # Offline, the client cannot tell how far the run had come.
                tracked.add(rows if self.is_new or not tracked.client.offline else [])
        exit_code = 1
        try:
            yield tracked
            exit_code = 0
        finally:
            if tracked.client is not None:
                with self.guarded() if self.project else contextlib.suppress(Exception):
                    tracked.client.finish(exit_code)

    def _start(self, config: RunConfig, name: str, group: str | None) -> Any:
        wandb = import_extra("wandb", "wandb")
        entity, _, project = str(self.project).rpartition("/")
        facts = config.settings | {name: getattr(config, name) for name in _LOGGED}
        # A thousand members would each watch the machine, and print their links.
        of_member = {"x_disable_stats": True, "silent": True} if group else {}
        return wandb.init(
            entity=entity or None,
            project=project,
            id=f"{self.id}-{re.sub(r'[^a-z0-9]', '', name)}" if group else self.id,
            name=name,
            group=group and f"{group}-{self.id}",
            config=without_credentials(facts),
            allow_val_change=True,
            resume=None if self.is_new else "allow",
            reinit="create_new",
            settings=wandb.Settings(**_SETTINGS, **of_member),
        )


@dataclasses.dataclass
class TrackedRun:
    """W&B's step is the env step."""

    tracker: Tracker
    client: Any = None
    first_step: int = 0  # after a kill, W&B may have some steps that are trained again

    @property
    def is_live(self) -> bool:
        return self.client is not None and bool(self.tracker.project)

    def add(self, rows: list[Row], video: Path | None = None) -> None:
        """The video belongs to the last row."""
        if self.is_live:
            with self.tracker.guarded():
                for row in (row for row in rows if row["env_steps"] >= self.first_step):
                    media = {"video": _video(video)} if video and row is rows[-1] else {}
                    self.client.log(without_missing(row) | media, step=row["env_steps"], commit=True)

    def summarize(self, summary: dict[str, Any]) -> None:
        if self.is_live:
            with self.tracker.guarded():
                self.client.summary.update(summary)


def _video(path: Path) -> Any:
    return import_extra("wandb", "wandb").Video(str(path), format="mp4")
