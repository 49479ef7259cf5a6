"""provenance.json: for each time that a run or a sweep trained, the command, the code and the packages."""

import contextlib
import datetime
import functools
import shlex
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fenv
from fenv.bridge import packages

from .credentials import safe_command
from .files import read_record, write_json

FILE = "provenance.json"
_GIT_SECONDS = 20


@contextlib.contextmanager
def recording(folder: Path, envs: list[fenv.Env], **facts: Any) -> Iterator[None]:
    """Add a launch to the folder's. Some packages load late, so its versions are listed again after training."""
    earlier = read_record(folder / FILE).get("launches", [])
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    launch = {"started": now, **facts, "command": _command(), "git": _repositories()}
    simulators: dict[int, Any] = {id(env.unwrapped): env.unwrapped for env in envs if env.device is not None}
    of_workers = [fenv.run(simulator.versions) for simulator in simulators.values()]

    def write() -> None:
        own = packages.imported_versions() | {"fenv": fenv.__version__}
        others = {name: version for one in of_workers for name, version in one.items() if own.get(name) != version}
        versions = {"versions": own} | ({"worker_versions": others} if others else {})
        write_json(folder / FILE, {"launches": [*earlier, launch | versions]})

    write()
    yield
    write()


def _command() -> str:
    """As typed, but without the place of the interpreter, or of an installed command."""
    if "ipykernel" in sys.modules:
        return "a notebook"
    words = sys.orig_argv[1:]
    if words and Path(words[0]).parent == Path(sysconfig.get_path("scripts")):
        return shlex.join(safe_command([Path(words[0]).name, *words[1:]]))
    if sys.argv[0] == "-c":  # code may hold anything
        words = ["-c", "...", *sys.argv[1:]]
    return shlex.join(safe_command(["python", *words]))


def _repositories() -> list[dict[str, Any]]:
    """Those of the current folder, and of the imported code that is not an installed copy."""
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    installed += (sysconfig.get_path("scripts"),)
    files = [Path(file).resolve() for file in packages.imported_files() if not file.startswith(installed)]
    root_of = functools.cache(
        lambda folder: next((x for x in (folder, *folder.parents) if (x / ".git").exists()), None)
    )
    roots = {root_of(folder) for folder in (Path.cwd(), *(file.parent for file in files))} - {None}
    return [_state_of(root, [file for file in files if root_of(file.parent) == root]) for root in sorted(roots)]  # type: ignore[arg-type,type-var]


def _state_of(root: Path, imported: list[Path]) -> dict[str, Any]:
    """A file that git does not track is a change only if it was imported, since the runs themselves may lie there."""

    def git(*arguments: Any) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *arguments]
        return subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS).decode(
            errors="replace"
        )

    try:
        commit = git("rev-parse", "HEAD").strip()
        changed = git("status", "--porcelain", "--untracked-files=no") or (
            imported and git("ls-files", "--others", "--", *imported)
        )
    except (OSError, subprocess.SubprocessError):  # no git, or no commit yet
        return {"repository": root.name, "commit": None, "dirty": None}
    return {"repository": root.name, "commit": commit, "dirty": bool(changed)}
