"""The marker `optimized` gives a test the programs that users get."""

import os
import subprocess
import sys

import pytest

# The size of XLA's machine code for a small program, which differs with each of the settings that conftest changes.
MEASURE = """
import jax
limit = jax.config.jax_traceback_in_locations_limit
jax.config.update("jax_traceback_in_locations_limit", 0)  # or the callers' names count too
program = jax.jit(lambda x: jax.lax.tanh(x * x)).lower(jax.ShapeDtypeStruct((1000,), "float32")).compile()
jax.config.update("jax_traceback_in_locations_limit", limit)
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


@pytest.mark.optimized
def test_a_marked_test_compiles_as_users_do(size_for_users):
    assert size_here() == pytest.approx(size_for_users, abs=16)  # the flags themselves are stored too


def test_the_next_test_does_not(size_for_users):
    assert size_here() != pytest.approx(size_for_users, abs=16)
