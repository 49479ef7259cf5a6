"""What a model's file says of how its masses, gains and ranges came about. A compiled model keeps only the results."""

from typing import Any, NamedTuple

import mujoco
import numpy as np


class Source(NamedTuple):
    """Tuples, so that it compares as a value. A geom has a `mass` or a `density` if it adds to its body."""

    is_from_geoms: tuple[bool, ...]  # for each body, whether its mass and inertia are, or may be
    mass: tuple[float, ...]
    density: tuple[float, ...]  # or UNKNOWN
    has_dampratio: tuple[bool, ...]  # for each actuator
    inheritrange: tuple[float, ...]  # for each actuator, the share of its joint's or tendon's range that it takes


UNKNOWN = -1.0
SOLIDS = [int(getattr(mujoco.mjtGeom, f"mjGEOM_{x}")) for x in ("SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX")]


def read_source(mj: Any, spec: Any | None) -> Source:
    """`spec` is the `mujoco.MjSpec` that compiled `mj`."""
    is_from_geoms = mj.body_mass > 0
    mass, density = np.zeros(mj.ngeom), np.full(mj.ngeom, UNKNOWN)
    has_dampratio = np.zeros(len(mj.actuator_biasprm), bool)
    inheritrange = np.zeros(len(mj.actuator_biasprm))
    for actuator in spec.actuators if spec else ():
        inheritrange[actuator.id] = actuator.inheritrange
        has_dampratio[actuator.id] = actuator.biasprm[2] > 0 > mj.actuator_biasprm[actuator.id, 2]
    # With these, the compiler rewrites the bodies' inertials, and the spec no longer shows where they came from.
    if spec and not (spec.compiler.fusestatic or spec.compiler.discardvisual or spec.compiler.settotalmass > 0):
        for body in spec.bodies[1:]:
            is_from_geoms[body.id] = _takes_inertia_from_geoms(body)
            for geom in body.geoms:
                mass[geom.id], density[geom.id] = _mass_and_density(geom, body.compiler)
    return Source._make(tuple(x.tolist()) for x in (is_from_geoms, mass, density, has_dampratio, inheritrange))


def _takes_inertia_from_geoms(body: Any) -> bool:
    rule, rules = body.compiler.inertiafromgeom, mujoco.mjtInertiaFromGeom
    return rule == rules.mjINERTIAFROMGEOM_TRUE or (rule == rules.mjINERTIAFROMGEOM_AUTO and not body.explicitinertial)


def _mass_and_density(geom: Any, compiler: Any) -> tuple[float, float]:
    first, last = compiler.inertiagrouprange
    mass, density = (0, geom.density) if np.isnan(geom.mass) else (geom.mass, 0)
    if not (mass or density) or not first <= geom.group <= last or geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
        return 0, 0
    is_solid = int(geom.type) in SOLIDS and geom.typeinertia == mujoco.mjtGeomInertia.mjINERTIA_VOLUME
    return (mass, density) if is_solid else (0, UNKNOWN)
