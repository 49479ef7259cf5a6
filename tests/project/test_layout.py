"""Imports run one way, as docs/architecture.md draws them."""

import ast
import importlib
import tomllib

import pytest
from paths import ROOT

# A module or folder may import only from the rows above its own.
LAYERS = {
    "fenv": [
        "checks",
        "struct keys",
        "spaces policy engines",
        "env",
        "wrappers envs",
        "rollouts bridge",
        "physics",
        "simulators suites",
        "evaluation registry video viewer",
        "adapters diagnostics",
    ],
    "agents": [
        "checks keys reductions presets memory grouping waiting",
        "settings episodes networks",
        "validity",
        "agent",
        "algorithms registry",
        "storage",
        "reports",
        "training conformance mirror",
        "sweeps",
        "comparison",
        "cli",
        "__main__",
    ],
}


def nodes(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(ROOT / package).with_suffix("").parts, node


@pytest.mark.parametrize("package", LAYERS)
def test_imports_run_one_way(package):
    depth = {name: row for row, names in enumerate(LAYERS[package]) for name in names.split()}
    edges = {
        (parts[0], target)
        for parts, node in nodes(package)
        if isinstance(node, ast.ImportFrom) and node.level == len(parts) and parts[0] != "__init__"
        for target in ([node.module.partition(".")[0]] if node.module else [name.name for name in node.names])
    } - {("diagnostics", "__version__")}
    assert len(edges) > 15
    assert [edge for edge in edges if depth[edge[1]] >= depth[edge[0]]] == []


def test_only_the_packages_front_door_imports_an_algorithm():
    imports = [ast.unparse(node) for _, node in nodes("agents") if isinstance(node, ast.ImportFrom | ast.Import)]
    assert [line for line in imports if "algorithms" in line] == []  # __init__.pyi does


def test_the_agents_know_only_fenvs_public_names():
    used = set()
    for _, node in nodes("agents"):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] == "fenv":
            used |= {(node.module, name.name) for name in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("fenv", "fenv.spaces", "fenv.wrappers"):
            used.add((ast.unparse(node.value), node.attr))
    assert ("fenv", "make") in used
    assert [pair for pair in used if pair[1] not in [*importlib.import_module(pair[0]).__all__, "__version__"]] == []


def test_every_folder_is_packaged():
    folders = {".".join(path.parent.relative_to(ROOT).parts) for name in LAYERS for path in (ROOT / name).rglob("*.py")}
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {name.replace("fenv_agents", "agents") for name in packages} == folders
