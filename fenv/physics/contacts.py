"""Contacts by name: which geoms are meant, and the sensors that measure them on MuJoCo."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..checks import suggest

WIDTH = 4  # numbers for each part: how many contacts were found, and their force
_KINDS = ("geom", "body")
_FOUND_AND_FORCE, _NET_FORCE = 0b11, 3  # a contact sensor's `data` and `reduce`


@dataclasses.dataclass(frozen=True)
class Contact:
    """The contacts of each of `parts` with `other`, or else with anything.

    Each name is a geom's or a body's. Where it could be either, write "geom:foot" or "body:foot".

    The model must come from a file, its text or an `MjSpec`.
    """

    parts: str | Sequence[str]
    other: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.parts, list):
            object.__setattr__(self, "parts", tuple(self.parts))
        names = self.parts if isinstance(self.parts, tuple) else (self.parts,)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"parts is {self.parts!r}, but must be the name of a geom or a body, or a list of names.")
        if not isinstance(self.other, str | None):
            raise TypeError(f"other is {self.other!r}, but must be the name of one geom or body, or None for anything.")


class ContactReading(NamedTuple):
    found: jax.Array
    force: jax.Array


class Side(NamedTuple):
    """One side of a contact. Without a `kind`, it is anything."""

    kind: str | None
    name: str
    geoms: tuple[int, ...]


class Contacts(NamedTuple):
    """A model's named contacts, with a row for each part. `sensed` is the model with a last sensor for each row."""

    named: tuple[tuple[str, Contact], ...] = ()
    rows: tuple[tuple[Side, Side], ...] = ()
    sensed: Any = None

    def place_of(self, name: str) -> int | slice:
        start = 0
        for known, contact in self.named:
            count = len(_parts_of(contact))
            if known == name:
                return start if isinstance(contact.parts, str) else slice(start, start + count)
            start += count
        names = [known for known, _ in self.named]
        raise ValueError(
            f"There is no contact {name!r}.{suggest(str(name), names)} The model was loaded with {names}. "
            f"Load it with contacts={{{name!r}: Contact(...)}}."
        )


def rows_of(mj: Any, contacts: Mapping[str, Contact]) -> tuple[tuple[Side, Side], ...]:
    if not isinstance(contacts, Mapping) or not all(isinstance(one, Contact) for one in contacts.values()):
        raise TypeError(f"contacts is {contacts!r}, but must be a dict such as {{'feet': Contact(['left', 'right'])}}.")
    return tuple((_side(mj, part), _side(mj, one.other)) for one in contacts.values() for part in _parts_of(one))


def with_sensors(spec: Any, rows: Sequence[tuple[Side, Side]]) -> Any:
    """A `mujoco.MjModel` of `spec` whose last sensors give each row's count, and the force on its second side."""
    import mujoco

    types = {"geom": mujoco.mjtObj.mjOBJ_GEOM, "body": mujoco.mjtObj.mjOBJ_BODY, None: mujoco.mjtObj.mjOBJ_UNKNOWN}
    spec = spec.copy()
    for part, other in rows:
        sensor = spec.add_sensor(type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=[_FOUND_AND_FORCE, _NET_FORCE, 1])
        sensor.objtype, sensor.objname = types[part.kind], part.name
        sensor.reftype, sensor.refname = types[other.kind], other.name
    return spec.compile()


def colliding_geoms(mj: Any) -> np.ndarray:
    """A mask of the geoms that have a `contype` or a `conaffinity`, or are in a pair."""
    is_paired = np.isin(np.arange(mj.ngeom), [mj.pair_geom1, mj.pair_geom2])
    return (mj.geom_contype != 0) | (mj.geom_conaffinity != 0) | is_paired


def _parts_of(contact: Contact) -> Sequence[str]:
    return [contact.parts] if isinstance(contact.parts, str) else contact.parts


def _side(mj: Any, text: str | None) -> Side:
    collides = colliding_geoms(mj)
    if text is None:
        return Side(None, "", tuple(range(mj.ngeom)))
    prefix, _, rest = text.partition(":")
    kinds, name = ((prefix,), rest) if rest and prefix in _KINDS else (_KINDS, text)
    names = {kind: [getattr(mj, kind)(index).name for index in range(getattr(mj, f"n{kind}"))] for kind in kinds}
    owners = {"geom": np.arange(mj.ngeom), "body": mj.geom_bodyid}
    sides = [
        Side(kind, name, tuple(np.flatnonzero(collides & (owners[kind] == names[kind].index(name))).tolist()))
        for kind in kinds
        if name and name in names[kind]
    ]
    if not sides:
        known = [one for kind in kinds for one in names[kind] if one]
        raise ValueError(f"The model has no {' or '.join(kinds)} {name!r}.{suggest(name, known)} It has {known}.")
    if not (sides := [side for side in sides if side.geoms]):
        raise ValueError(f"{text!r} collides with nothing, so it has no contacts. Name a geom that does, or its body.")
    if sides[0].geoms != sides[-1].geoms:
        raise ValueError(f"{name!r} is both a geom and a body with other geoms. Write 'geom:{name}' or 'body:{name}'.")
    return sides[0]
