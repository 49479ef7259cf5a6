"""Where an extra leaves a package to `pip install --no-deps`, it brings what that package needs."""

import importlib.metadata
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def names_on(python, requirements):
    machine = {"python_version": python, "platform_system": "Linux", "extra": ""}
    parsed = map(Requirement, requirements)
    return {canonicalize_name(each.name) for each in parsed if not each.marker or each.marker.evaluate(machine)}


@pytest.mark.parametrize(
    ("extra", "package", "left_out"),
    [
        pytest.param("maniskill", "mani-skill", {"mplib"}, marks=pytest.mark.simulator("mani_skill")),
        pytest.param("gymnax", "gymnax", set(), marks=pytest.mark.simulator("gymnax")),
    ],
)
def test_on_python_3_13_an_extra_brings_what_its_package_requires(extra, package, left_out):
    brought = names_on("3.13", PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra])
    assert package not in brought
    assert names_on("3.13", importlib.metadata.requires(package)) - brought == left_out
