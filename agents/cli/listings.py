"""`fenv list` and `fenv doctor`: what there is, and whether it works."""

import tyro

import fenv

from .flags import Imports, import_modules


def list_envs(suite: tyro.conf.Positional[str] = "", *, modules: Imports = []) -> None:  # noqa: B006
    """List the env ids, and the prefixes of simulators and suites.

    Args:
        suite: List this suite's ids instead: brax/, gymnax/, jumanji/ or playground/.
        modules: A module that registers your env. May be repeated.
    """
    import_modules(modules)
    for env_id in fenv.registered(suite or None):
        print(f"{env_id}<id>" if env_id.endswith("/") else env_id)


def doctor(*, python: str | None = None) -> None:
    """Check versions, devices and memory settings, and play each installed simulator.

    Args:
        python: Another interpreter, whose simulators to try too.
    """
    if not fenv.doctor(python=python):
        raise SystemExit(1)
