"""Execute the notebooks at their full budgets, and store their outputs in place. One that fails is left as it was.

python scripts/run-notebooks.py [NOTEBOOK ...]
"""

import argparse
import re
import shutil
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
# Appended to each notebook's cell of parameters.
SMALL = """
TOTAL_STEPS, PPO_STEPS, SAC_STEPS, NUM_WORKERS, POINTS = 4096, 1, 1, 0, 4
GRADIENT_STEPS = VIDEO_STEPS = EPISODES = SEEDS = 2"""


def read(path: Path, small: bool) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += SMALL * small
    return notebook


def execute(notebook: nbformat.NotebookNode, folder: str | Path) -> None:
    client = NotebookClient(notebook, kernel_name="python3", timeout=1800, coalesce_streams=True, record_timing=False)
    client.execute(cwd=folder)


def store(notebook: nbformat.NotebookNode, path: Path) -> None:
    next(cell for cell in notebook.cells if cell.cell_type == "code").outputs = []  # pip's words on this machine
    notebook.metadata = nbformat.from_dict(METADATA)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if "text/html" in output.get("data", {}):
            output.data.pop("text/plain", None)  # a video's holds its absolute path
        if "text" in output:
            output.text = re.sub(r"[^\n]*\r(?!\n)", "", output.text)  # all but a progress bar's last state
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--upload", type=Path, help="a file to put beside each notebook, such as fenv's wheel")
    parser.add_argument("--small", action="store_true", help="run at a reduced size, and store nothing")
    arguments = parser.parse_args()
    paths = arguments.notebooks or sorted(NOTEBOOKS.glob("*.ipynb"))
    if missing := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"no such notebook: {', '.join(missing)}")
    for path in paths:
        started = time.monotonic()
        notebook = read(path, arguments.small)
        with tempfile.TemporaryDirectory() as folder:
            if arguments.upload:
                shutil.copy(arguments.upload, folder)
            execute(notebook, folder)
        if not arguments.small:
            store(notebook, path)
        print(f"{path.name}: {time.monotonic() - started:.0f} s, {path.stat().st_size / 1000:.0f} kB", flush=True)


if __name__ == "__main__":
    main()
