"""A pytest plugin that decides which tests run: what a missing package means, and what has run already."""

import functools
import importlib.util
import os
from pathlib import Path

import pytest
from paths import ROOT, TESTS

# Only the Isaac Lab environment has these. The double of IsaacGymEnvs reads its configs with the real Hydra.
ISAAC_PACKAGES = {"isaaclab", "hydra"}


def pytest_addoption(parser):
    parser.addoption("--save-passed", type=Path, metavar="FILE", help="write the ids of the tests that pass")
    parser.addoption("--deselect-passed", type=Path, metavar="FILE", help="leave out the tests in such a file")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("save_passed"):
        path.write_text("".join(f"{report.nodeid}\n" for report in terminalreporter.getreports("passed")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if any(marker.args[0] in ISAAC_PACKAGES for marker in item.iter_markers("simulator")):
            item.add_marker("isaac")
        elif item.get_closest_marker("isaac"):
            item.add_marker(pytest.mark.simulator("isaaclab"))
    if path := config.getoption("deselect_passed"):
        passed = set(path.read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_collection_finish(session):
    # The software Vulkan driver cannot load once MuJoCo has drawn with the system's Mesa, so it is loaded first.
    needed = {marker.args[0] for item in session.items for marker in item.iter_markers("simulator")}
    if "mani_skill" in needed and importlib.util.find_spec("sapien"):
        from fenv.simulators.vulkan import import_sapien

        import_sapien()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("simulator"):
        if reason := why_unavailable(marker.args[0]):
            pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return apply_skip_rules(report, collector, report.call.excinfo) if hasattr(report, "call") else report  # --lf


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return apply_skip_rules((yield), item, call.excinfo)


def apply_skip_rules(report, node, excinfo):
    """A module or a test that imports a missing package is skipped. In CI, only a GPU test may be."""
    error = excinfo and excinfo.value
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    package = error.name.partition(".")[0] if report.failed and error and error.name else None
    # One of the tests' own modules is never an extra.
    if package and not any(TESTS.rglob(f"{package}.py")) and (reason := why_unavailable(package)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 1, reason)
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and os.environ.get("CI") and not node.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr[2]}"
    return report


@functools.cache
def why_unavailable(package):
    if package.startswith("gym-"):
        return None if (ROOT / f".venv-{package}" / "stamp").exists() else f"{package} is absent: run `make old-gym`"
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed: run `make {'test-isaac' if package in ISAAC_PACKAGES else 'test-all'}`"
    if package == "mani_skill":
        from fenv.simulators.vulkan import require_device

        try:
            require_device()
        except RuntimeError as error:
            return str(error)
    return None
