"""What importing the library and starting a command load, set up and reuse."""

import json
import os
import subprocess
import sys

import pytest

from fenv_agents.cli import COMMANDS, main


def in_new_process(program, cwd=None, **variables):
    settings = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"} | variables
    result = subprocess.run([sys.executable, "-c", program], env=settings, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_help_lists_every_command_without_importing_jax():
    program = "import sys; sys.modules.update(jax=None, numpy=None); from fenv_agents.cli import main; main(['--help'])"
    printed = in_new_process(program)
    assert all(f"  {name} " in printed for name in COMMANDS)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train", "TOML"),
        ("sweep", "quasi-random"),
        ("eval", "periodic"),
        ("record", "tiles"),
        ("export", "policy.onnx"),
    ],
)
def test_help_explains_the_commands_own_flags(command, words, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert words in capsys.readouterr().out


SPYING = """
import json, jax
from fenv_agents.cli import main
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
assert main({arguments}.split()) == 0
print(json.dumps([events.count("cache_hits"), events.count("cache_misses"), jax.local_device_count()]))
"""


@pytest.mark.slow
def test_a_repeated_command_reuses_the_disk_cache_and_a_sweep_takes_every_core(tmp_path):
    flags = "--agent agent_toys:Drift --vary rate=0,1 --seeds 1 --eval-episodes 1"
    program = SPYING.format(arguments=repr(f"sweep CartPole-v1 {flags}"))
    variables = {"XDG_CACHE_HOME": str(cache := tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    (cache / "fenv").mkdir(parents=True)
    (cache / "fenv" / "left-by-a-kill-cache").touch()
    first, second = (json.loads(in_new_process(program, tmp_path, **variables).splitlines()[-1]) for _ in range(2))
    assert first[1] >= 3
    assert second == [first[0] + first[1], 0, min(64, len(os.sched_getaffinity(0)))]
    assert any((cache / "fenv").glob("jit_advance*"))


CALLING_BACK = """
import jax, numpy as np
from fenv_agents.cli.disk_cache import use_disk_cache
{set_up}
from jax._src import compiler
compile, compiled = compiler.backend_compile_and_load, []
compiler.backend_compile_and_load = lambda *given, **named: (compiled.append(1), compile(*given, **named))[1]
def program(x):
    return jax.pure_callback(lambda x: np.float32({factor}) * x, x, jax.pure_callback(np.negative, x, x))
print(jax.jit(program)(np.float32(1)), any(compiled))
"""


@pytest.mark.slow
def test_a_stored_program_calls_the_callbacks_of_the_process_that_loads_it(tmp_path):
    variables = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second, script = (
        in_new_process(CALLING_BACK.format(set_up=set_up, factor=factor), JAX_PLATFORMS="cpu", **variables).split()
        for set_up, factor in [("use_disk_cache()", 2), ("use_disk_cache()", 3), ("", 4)]
    )
    assert (first, second, script[0]) == (["-2.0", "True"], ["-3.0", "False"], "-4.0")


@pytest.mark.parametrize("why", ["switched off", "no folder can be made"])
@pytest.mark.slow
def test_a_command_does_without_the_cache(why, tmp_path):
    (tmp_path / "file").touch()
    variables = {"XDG_CACHE_HOME": str(tmp_path / "file")}
    if why == "switched off":
        variables = {"XDG_CACHE_HOME": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    program = (
        "import jax; from fenv_agents.cli import main; main(['list']); print(jax.config.jax_compilation_cache_dir)"
    )
    assert in_new_process(program, **variables).splitlines()[-1] == "None"
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
