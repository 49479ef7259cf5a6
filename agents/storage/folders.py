"""Choosing the folder of a run or a sweep, and holding it for one writer."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

Stored = TypeVar("Stored")
_SUBFOLDERS = ("checkpoints", "best", "best.draft", "history", "videos", "waves", "tensorboard")


def check_free(folder: Path) -> None:
    # A draft is all that a kill during the very first write leaves.
    if folder.exists() and not (folder.is_dir() and all(path.suffix == ".draft" for path in folder.iterdir())):
        is_ours = any((folder / name).exists() for name in ("config.json", "sweep.json"))
        resume = ", or add --resume to go on with it" if is_ours else ""
        raise FileExistsError(f"{folder} already exists and is not an empty folder. Choose another --out{resume}.")


def to_resume(folder: Path | None, resume: bool, read: Callable[[Path], Stored | None]) -> Stored | None:
    """What `read` finds in `folder`, if that is to be resumed. Otherwise the folder must be free."""
    stored = read(folder) if folder and resume else None
    if folder and not stored:
        check_free(folder)
    return stored


def _file_name(stem: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", stem)


def latest_default(stem: str, is_wanted: Callable[[Path], object] = Path.is_dir) -> Path | None:
    """The newest folder of this stem under runs/ that `is_wanted`. One that cannot be read is not."""
    found = [path for path in Path("runs").glob("*") if re.fullmatch(rf"{_file_name(stem)}(-\d+)?", path.name)]
    for folder in sorted(found, key=lambda path: (len(path.name), path.name), reverse=True):
        with contextlib.suppress(ValueError, FileNotFoundError):
            if is_wanted(folder):
                return folder
    return None


def claim_default(stem: str) -> Path:
    """A new folder under runs/. Runs that start together each get their own."""
    for suffix in itertools.chain([""], map("-{}".format, itertools.count(2))):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", _file_name(stem) + suffix)).mkdir(parents=True)
            break
    return folder


@contextlib.contextmanager
def writing(folder: Path, is_new: bool) -> Iterator[None]:
    """Refuse a second writer, and links that would lead a write out of the folder. The lock ends with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"Another process is writing to {folder}. Wait for it, or stop it.") from None
            except OSError:
                pass  # some network drives have no locks
        # Only now, since another writer would delete files during the walk.
        for path in (path for name in _SUBFOLDERS for path in (folder / name, *(folder / name).rglob("*"))):
            if path.is_symlink():
                raise FileExistsError(f"{path} is a link, and fenv writes only inside {folder}. Copy it with cp -rL.")
        if is_new:
            check_free(folder)
        yield
