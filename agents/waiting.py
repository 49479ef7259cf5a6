"""Saying what is going on, while nothing else would."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

SOON, REPEAT = 3.0, 20.0  # seconds


@contextlib.contextmanager
def saying(doing: str, is_shown: bool = True, soon: bool = True) -> Iterator[None]:
    """A line once the work has taken a while, and another now and then. Quick work says nothing."""
    finished, started = threading.Event(), time.monotonic()

    def tell() -> None:
        pause = SOON if soon else REPEAT
        while not finished.wait(pause):
            tqdm.write(f"{doing}... {time.monotonic() - started:.0f} s", sys.stderr)
            pause = REPEAT

    if is_shown:
        threading.Thread(target=tell, name="fenv-waiting", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
