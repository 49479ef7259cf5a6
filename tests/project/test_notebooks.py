"""The notebooks run at a reduced size, and are stored as scripts/run-notebooks.py leaves them.

`make notebooks` runs their install cells too.
"""

import ast
import copy
import json
import re
import runpy

import pytest
from paths import ROOT

NEEDS = {
    "1_quick_start": ["imageio_ffmpeg", "onnxruntime"],
    "2_your_own_env": ["imageio_ffmpeg"],
    "3_your_own_agent": ["gymnax"],
    "4_hyperparameter_search": [],
    "5_maniskill": ["imageio_ffmpeg", "mani_skill"],
    "6_your_own_robot": ["imageio_ffmpeg", "mujoco_playground", "onnxruntime"],
    "7_your_own_simulator": ["imageio_ffmpeg", "minigrid", "stable_baselines3"],
}
# An edit of a reward and of a loss. Its cell is run again, and then the cell that trains.
EDITS = {
    "2_your_own_env": ("0.01 * push", "0.5 * push"),
    "3_your_own_agent": ("loss + self.logit", "loss - self.logit"),
}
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


def rerun_after_editing(cells, old, new):
    """Copies of the cells from the edited one to the next that trains."""
    (first,) = (index for index, cell in enumerate(cells) if old in cell.source)
    last = next(index for index in range(first, len(cells)) if "resume=True" in cells[index].source)
    again = copy.deepcopy(cells[first : last + 1])
    for cell in again:
        cell.update(source=cell.source.replace(old, new), id=f"{cell.id}-again")
    return again


def test_every_notebook_is_listed():
    assert sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb")) == list(NEEDS)


@pytest.mark.simulator("nbclient")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=list(map(pytest.mark.simulator, needs))) for name, needs in NEEDS.items()]
)
def test_runs_at_reduced_size(name, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel's default draws inline
    script = runpy.run_path(str(ROOT / "scripts/run-notebooks.py"))
    notebook = script["read"](path_of(name), small=True)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    trainings = sum("resume=True" in cell.source for cell in cells)
    if name in EDITS:
        notebook.cells += rerun_after_editing(cells, *EDITS[name])
    script["execute"](notebook, tmp_path)
    assert name not in EDITS or len(list(tmp_path.glob("runs/*/summary.json"))) == trainings + 1
    outputs = outputs_of(cells)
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
def test_a_run_that_resumes_finds_its_own_folder(name):
    """In a folder that the notebook named, an edit would be refused."""
    lines = [line.strip() for cell in cells_of(name, "code") for line in cell["source"] if "resume=True" in line]
    calls = [node for line in lines for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Call)]
    assert lines
    for call in calls:
        out = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}.get("out")
        if ast.unparse(call.func) == "fit":
            assert (len(call.args), out) == (2, None)
        elif ast.unparse(call.func) == "sweep":
            assert out == "True"


@every_notebook
def test_the_files_that_it_names_exist(name):
    text = "\n".join("".join(cell["source"]) for cell in cells_of(name, "markdown"))
    for target in re.findall(r"\]\((.+?)\)", text):
        assert (ROOT / "notebooks" / target).is_file()
    for target in re.findall(r"`((?:docs|examples|fenv)/.+?)`", text):
        assert (ROOT / target).is_file()
