"""Check fenv against a stand-in for Colab: its Python, its packages and its pip, without a GPU.

resolve: ask pip whether the extras would replace Colab's packages, or a JAX newer than any today.
run: run each notebook from a wheel, its install cell included, and store its outputs.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = Path(sys.executable).with_name("uv")
# An install must neither replace one of these, nor add another.
STACK = re.compile(r"jax|jaxlib|jax-cuda.*|nvidia-.*-cu\d+|torch|flax|optax|orbax-checkpoint|numpy|scipy")
FUTURE = {"jax": "0.99", "jaxlib": "0.99", "jax-cuda13-plugin": "0.99", "torch": "2.14.1"}
DEVELOPERS_EXTRAS = {"dev", "docs", "test"}
LARGE_EXTRAS = {"envpool", "go1", "playground"}  # even a dry run downloads their 800 MB

Packages = dict[str, str]  # the version of each name


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def parse_pins(text: str) -> Packages:
    return {normalized(name): version for name, version in re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE)}


TOUCHED = parse_pins((ROOT / "scripts/colab-packages.txt").read_text())


def build_wheel(folder: Path) -> Path:
    """From a copy of the working tree, so that nothing comes from an earlier build."""
    listed = output_of("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    for name in filter(lambda name: (ROOT / name).is_file(), listed):
        (copy := folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)
    output_of(UV, "build", "--quiet", "--wheel", "--out-dir", folder, folder / "source")
    return next(folder.glob("*.whl"))


def create_venv(venv: Path, real: list[str], pretended: Packages, constraints: Packages) -> Path:
    """Its Python. A pretended package is only its name and version, which is all that pip looks at."""
    base = output_of("bash", ROOT / "scripts/find-python.sh", "3.13").strip()
    output_of(UV, "venv", "--quiet", "--clear", "--python", base, venv)
    python, pins = venv / "bin/python", venv / "constraints.txt"
    # PyPI's torch is for another CUDA than Colab's, and brings its own libraries.
    usable = {name: version for name, version in constraints.items() if not name.startswith(("cuda-", "nvidia-"))}
    pins.write_text("".join(f"{name}=={version.partition('+')[0]}\n" for name, version in usable.items()))
    output_of(UV, "pip", "install", "--quiet", "--python", python, "--constraints", pins, *real)
    for name, version in pretended.items():
        (record := venv / f"lib/python3.13/site-packages/{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return python


def installed_in(python: Path) -> Packages:
    return parse_pins(output_of(UV, "pip", "freeze", "--quiet", "--python", python))


def check_changes(label: str, before: Packages, after: Packages, guarded: re.Pattern = STACK) -> bool:
    """Print what an install replaces. Returns whether it leaves the guarded packages alone."""
    changed = {name for name, version in after.items() if before.get(name) != version}
    harmed = set(filter(guarded.fullmatch, changed))
    shown = [f"{name} {before.get(name, 'none')} -> {after[name]}" for name in sorted(harmed | (changed & set(before)))]
    print(f"{label}: {'FAILED' if harmed else 'ok'}. It changes {', '.join(shown) or 'nothing that is installed'}.")
    return not harmed


def resolve(work: Path, wheel: Path, colab: Packages, extras: list[str], small: bool) -> bool:
    offered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    left_out = DEVELOPERS_EXTRAS | LARGE_EXTRAS if small else DEVELOPERS_EXTRAS
    extras = extras or [",".join(sorted(set(offered) - left_out))]
    machines = {"Colab": (colab, STACK), "A future JAX": (FUTURE, re.compile(r"jax|jaxlib|jax-cuda.*|torch"))}
    outcomes = []
    for machine, (packages, guarded) in machines.items():
        pretended = {name: version for name, version in packages.items() if name != "pip"}
        python = create_venv(work / "venv", ["pip"], pretended, colab)
        for extra in extras:
            plan = output_of(python, "-m", "pip", "install", "-qq", "--dry-run", "--report=-", f"{wheel}[{extra}]")
            added = [entry["metadata"] for entry in json.loads(plan)["install"]]
            after = {normalized(package["name"]): package["version"] for package in added}
            outcomes.append(check_changes(f"{machine}, with [{extra}]", packages, after, guarded))
    return all(outcomes)


def run(work: Path, wheel: Path, colab: Packages, notebooks: list[Path], small: bool) -> bool:
    # Without a GPU, the real plugin would print a traceback into every notebook.
    plugins = {name: version for name, version in colab.items() if name.startswith("jax-cuda")}
    real = [name for name in TOUCHED if name not in plugins]
    # Each notebook gets a new environment. They share their bytecode, and see nothing of this checkout.
    hidden = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    variables |= {"PYTHONPYCACHEPREFIX": str(work / "bytecode"), "PIP_NO_COMPILE": "0"}
    outcomes = []
    for notebook in notebooks:
        python = create_venv(work / "venv", real, plugins, colab)
        (work / "venv/vulkan").symlink_to(ROOT / ".venv/vulkan")  # from `make vulkan`
        before = installed_in(python)
        command = [python, ROOT / "scripts/run-notebooks.py", "--upload", wheel, *["--small"] * small, notebook]
        outcomes.append(subprocess.run(command, env=variables).returncode == 0)
        outcomes.append(check_changes(f"{notebook.name}'s install", before, installed_in(python)))
    return all(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["resolve", "run"])
    parser.add_argument("names", nargs="*", help="extras such as video,onnx, or notebooks. By default, all of them")
    parser.add_argument("--packages", type=Path, help="a runtime's whole `pip freeze`, in place of the short list")
    parser.add_argument("--small", action="store_true", help="resolve fewer extras, or run briefly and store nothing")
    arguments = parser.parse_intermixed_args()
    colab = TOUCHED | (parse_pins(arguments.packages.read_text()) if arguments.packages else {})
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        wheel = build_wheel(work)
        if arguments.check == "resolve":
            is_well = resolve(work, wheel, colab, arguments.names, arguments.small)
        else:
            notebooks = list(map(Path, arguments.names)) or sorted(ROOT.glob("notebooks/*.ipynb"))
            is_well = run(work, wheel, colab, notebooks, arguments.small)
    sys.exit(not is_well)


if __name__ == "__main__":
    main()
