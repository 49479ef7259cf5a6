"""`fenv list` and `fenv doctor`: what there is, and whether it works."""

import dataclasses

import fenv

from .flags import Id, Imports, imported


@dataclasses.dataclass(frozen=True)
class ListEnvs:
    suite: Id = ""  # List the ids under this prefix instead: mujoco/, brax/, gymnax/, jumanji/ or playground/.
    modules: Imports = ()  # A module that registers your env. May be repeated.

    def run(self) -> None:
        imported(self.modules)
        for env_id in fenv.registered(self.suite or None):
            print(f"{env_id}<id>" if env_id.endswith("/") else env_id)


@dataclasses.dataclass(frozen=True)
class Doctor:
    python: str | None = None  # Another interpreter, whose simulators to try too.

    def run(self) -> None:
        if not fenv.doctor(python=self.python):
            raise SystemExit(1)
