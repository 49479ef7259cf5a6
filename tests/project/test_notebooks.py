"""The notebooks run at a reduced size, set up Colab, and are stored as scripts/run-notebooks.py leaves them."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from paths import ROOT

NEEDS = {
    "1_quick_start": ["imageio_ffmpeg", "jax2onnx"],
    "2_your_own_env": ["imageio_ffmpeg"],
    "3_your_own_agent": ["gymnax"],
    "4_hyperparameter_search": [],
    "5_maniskill": ["imageio_ffmpeg", "mani_skill"],
    "6_your_own_robot": ["imageio_ffmpeg", "mujoco", "jax2onnx"],
    "7_your_own_simulator": ["imageio_ffmpeg", "minigrid", "stable_baselines3"],
}
# Appended to each notebook's cell of parameters.
SMALL = """
TOTAL_STEPS, PPO_STEPS, SAC_STEPS, NUM_WORKERS = 4096, 1, 1, 0
GRADIENT_STEPS = VIDEO_STEPS = EPISODES = SEEDS = 2"""
MAX_BYTES = 400_000
MACHINE_PATH = re.compile(r"(?<![\w.])/(home|Users|root|work|tmp|var|usr|opt|mnt|content)/|site-packages|\b[A-Z]:\\")

every_notebook = pytest.mark.parametrize("name", NEEDS)


def path_of(name):
    return ROOT / "notebooks" / f"{name}.ipynb"


def cells_of(name, kind):
    return [cell for cell in json.loads(path_of(name).read_bytes())["cells"] if cell["cell_type"] == kind]


def outputs_of(cells):
    return [output for cell in cells for output in cell["outputs"]]


def pictures_in(outputs):
    return sum(bool({"image/png", "text/html"} & set(output.get("data", {}))) for output in outputs)


def test_every_notebook_is_listed():
    assert sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb")) == list(NEEDS)


@pytest.mark.simulator("nbclient")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=list(map(pytest.mark.simulator, needs))) for name, needs in NEEDS.items()]
)
def test_runs_at_reduced_size(name, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel's default draws inline
    notebook = nbformat.read(path_of(name), as_version=4)
    nbformat.validate(notebook)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += SMALL
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    outputs = outputs_of(cell for cell in notebook.cells if cell.cell_type == "code")
    assert pictures_in(outputs) == pictures_in(outputs_of(cells_of(name, "code"))) > 0
    assert any(path.suffix in (".pdf", ".onnx") for path in (tmp_path / "runs").rglob("*"))


@every_notebook
def test_is_stored_small_and_fully_executed(name):
    assert path_of(name).stat().st_size < MAX_BYTES
    cells = cells_of(name, "code")
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert pictures_in(outputs_of(cells[:5])) > 0
    assert not cells[0]["outputs"]


@every_notebook
def test_stored_outputs_hold_no_errors_warnings_or_paths(name):
    for output in outputs_of(cells_of(name, "code")):
        assert output["output_type"] != "error"
        text = "".join(output.get("text") or output["data"].get("text/plain", ""))
        assert not MACHINE_PATH.search(text)
        assert "\r" not in text and "Warning" not in text


@every_notebook
def test_the_files_that_it_names_exist(name):
    text = "\n".join("".join(cell["source"]) for cell in cells_of(name, "markdown"))
    for target in re.findall(r"\]\((.+?)\)", text):
        assert (ROOT / "notebooks" / target).is_file()
    for target in re.findall(r"`((?:docs|examples|fenv)/.+?)`", text):
        assert (ROOT / target).is_file()


class Machine:
    """Runs a notebook's first cell as if fenv were absent, and notes the commands instead of running them."""

    def __init__(self, monkeypatch, folder):
        self.installed, self.has_gpu, self.status, self.commands, self.share = [], False, 0, [], folder / "share"
        monkeypatch.setattr(importlib.util, "find_spec", lambda name, *_: name in self.installed or None)
        monkeypatch.setattr(shutil, "which", lambda program: program if self.has_gpu else None)
        monkeypatch.setattr(subprocess, "run", self._run)
        monkeypatch.setitem(sys.modules, "google.colab", object())

    def _run(self, command, **_):
        self.commands.append(command)
        return subprocess.CompletedProcess(command, self.status, "", "what went wrong")

    def set_up(self, name, source=""):
        code = "".join(cells_of(name, "code")[0]["source"])
        assert code.count('SOURCE = ""') == 1
        code = code.replace('SOURCE = ""', f"SOURCE = {str(source)!r}")
        exec(code.replace('"/usr/share"', repr(str(self.share))), {})


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@every_notebook
def test_setup_installs_only_if_fenv_or_an_extra_is_missing(name, machine):
    machine.installed = ["fenv_agents", *NEEDS[name]]
    machine.set_up(name)
    assert not machine.commands
    machine.installed.pop()
    machine.set_up(name, ROOT)
    assert "pip" in machine.commands[-1]


@every_notebook
@pytest.mark.parametrize("source", ["", "fenv-jax", "no/such/clone"])
def test_setup_refuses_a_source_that_is_unset_or_missing(name, source, machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="set SOURCE to a clone, a wheel or a git"):
        machine.set_up(name, source)
    assert not machine.commands


@every_notebook
@pytest.mark.parametrize("has_gpu", [False, True])
def test_setup_installs_from_a_clone_a_url_or_an_uploaded_wheel(name, has_gpu, machine, tmp_path, monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (wheel := tmp_path.resolve() / "fenv_jax-9-py3-none-any.whl").touch()
    monkeypatch.chdir(tmp_path)
    address, machine.has_gpu = ROOT.as_uri(), has_gpu
    for source, expected in [(ROOT, address), (f"git+{address}", f"git+{address}"), ("", wheel.as_uri())]:
        machine.commands.clear()
        machine.set_up(name, source)
        wanted, location = machine.commands[-1][-1].split(" @ ")
        assert (location, "cuda" in wanted) == (expected, has_gpu)
        assert set(re.findall(r"\w+", wanted.removeprefix("fenv-jax"))) <= set(extras)


@every_notebook
def test_setup_says_why_an_install_failed(name, machine, tmp_path):
    machine.status = 1
    with pytest.raises(RuntimeError, match="what went wrong"):
        machine.set_up(name, tmp_path)


@pytest.mark.parametrize(("has_gpu", "package", "manifests"), [(False, "mesa-lavapipe", 0), (True, "libvulkan", 2)])
def test_setup_gives_colab_a_vulkan_driver(has_gpu, package, manifests, machine, tmp_path):
    machine.has_gpu = has_gpu
    machine.set_up("5_maniskill", tmp_path)
    assert package in machine.commands[0][-1]
    assert len([json.loads(path.read_text())["ICD"] for path in machine.share.rglob("*.json")]) == manifests


def test_setup_leaves_the_drivers_of_other_machines_alone(machine, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "google.colab")
    machine.has_gpu = True
    machine.set_up("5_maniskill", tmp_path)
    assert len(machine.commands) == 1
    assert not machine.share.exists()
