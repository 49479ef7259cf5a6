"""Watching a policy live, in a browser."""

import socket
import sys
import time
from collections.abc import Callable

import jax

from ..checks import check_count, require_extra
from ..env import Env
from ..physics.scenes import scene_shapes
from ..policy import Policy
from .simulation import Simulation

_MOST_LAG = 0.1  # seconds. A simulation that is further behind does not hurry to catch up


def play(
    env: Env,
    policy: Policy,
    key: jax.Array,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    latest: Callable[[], tuple[Env, Policy, str]] | None = None,
) -> None:
    """Serve a page that shows `policy` in a MuJoCo or Playground task, in real time, until Ctrl-C.

    The browser draws, so this needs no OpenGL. It needs the `play` extra. A vector named `command` in the task's state
    gets sliders.

    Args:
        host: The address to listen on. Whoever can reach it can watch and steer.
        port: The first to try.
        latest: Called before each step. It returns the env and the policy to go on with, and a caption.
    """
    check_playable(env)
    require_extra("mjviser", "play")
    _check_address(host, port)
    from .page import Page

    simulation = Simulation(env, policy, key)
    with Page(simulation, host, port) as page:
        print(page.directions(), file=sys.stderr, flush=True)
        due = time.monotonic()
        while True:
            if latest:
                simulation.env, simulation.policy, page.caption = latest()
            due = max(due + page.advance(), time.monotonic() - _MOST_LAG)
            time.sleep(max(0, due - time.monotonic()))


def check_playable(env: Env) -> None:
    advice = "For any env that can be drawn, use `fenv record RUN`, or fenv.record."
    try:
        scene = scene_shapes(env)
    except NotImplementedError:
        scene = None
        advice = f"A MuJoCo task needs a render(state) that returns physics.render(data). {advice}"
    if scene is None:
        raise ValueError(
            f"Only a MuJoCo, Playground or Brax task plays live, and this env draws no such model. {advice}"
        )


def _check_address(host: str, port: int) -> None:
    """The server would only try port after port."""
    check_count("port", port, most=65_535)
    try:
        socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    except OSError as error:
        raise ValueError(f"Cannot listen on {host!r} ({error.strerror}). Give an address of this machine.") from None
