"""The suite's own rules: which tests run, which may skip, and which compile as users' programs do."""

import os
import re
import subprocess
import sys

import pytest
from paths import SUPPORT

# The size of XLA's machine code for a small program, which differs with each of the settings that conftest changes.
MEASURE = """
import jax
# The callers' names and the disk cache's folder would count too.
plain = {"jax_traceback_in_locations_limit": 0, "jax_persistent_cache_enable_xla_caches": "none"}
former = {name: jax.config.values[name] for name in plain}
list(map(jax.config.update, plain, plain.values()))
program = jax.jit(lambda x: jax.lax.tanh(x * x)).lower(jax.ShapeDtypeStruct((1000,), "float32")).compile()
list(map(jax.config.update, former, former.values()))
size = len(jax.devices()[0].client.serialize_executable(program.runtime_executable()))
"""


def size_here():
    exec(MEASURE, names := {})
    return names["size"]


@pytest.fixture(scope="module")
def size_for_users():
    ours = ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS", "JAX_COMPILATION_CACHE_DIR")
    variables = {name: value for name, value in os.environ.items() if name not in ours}
    return int(subprocess.check_output([sys.executable, "-c", MEASURE + "print(size)"], env=variables))


@pytest.mark.slow
@pytest.mark.optimized
def test_a_marked_test_compiles_as_users_do(size_for_users):
    assert size_here() == pytest.approx(size_for_users, abs=16)  # the flags themselves are stored too


@pytest.mark.slow
def test_the_next_test_does_not(size_for_users):
    assert size_here() != pytest.approx(size_for_users, abs=16)


CASES = """
import pytest

def test_core(): pass
@pytest.mark.slow
def test_slow(): pass
@pytest.mark.simulator("absent")
def test_marked(): pass
def test_unmarked(): import absent.part
def test_renamed_module(): import json.absent
def test_other_tests_module(): import test_suite_rules
@pytest.mark.gpu
def test_gpu(): pytest.skip("no GPU")
"""


@pytest.fixture
def outcomes(tmp_path):
    """Runs pytest on those cases, and gives the tests of each outcome."""
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_module.py").write_text("import absent")

    def run(*arguments, ci=""):
        variables = os.environ | {"CI": ci, "PYTHONPATH": str(SUPPORT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-p", "selection", "-v", "--continue-on-collection-errors"]
        printed = subprocess.run([*command, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
        found = dict(re.findall(r"::test_(\w+) ([A-Z]+) ", printed.stdout))
        return found | {"module": "ERROR" if "ERROR collecting test_module" in printed.stdout else "SKIPPED"}

    return run


def test_the_core_skips_what_needs_a_missing_package_and_ci_then_demands_it(outcomes):
    assert outcomes("--save-passed=passed", "-m", "not slow and not simulator") == {
        "core": "PASSED",
        "unmarked": "SKIPPED",
        "renamed_module": "FAILED",
        "other_tests_module": "FAILED",
        "gpu": "SKIPPED",
        "module": "SKIPPED",
    }
    assert outcomes("--deselect-passed=passed", ci="true") == {
        "slow": "PASSED",
        "marked": "ERROR",
        "unmarked": "FAILED",
        "renamed_module": "FAILED",
        "other_tests_module": "FAILED",
        "gpu": "SKIPPED",
        "module": "ERROR",
    }
