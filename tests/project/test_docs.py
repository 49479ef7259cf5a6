"""The Python in the manual runs as written. `make docs` checks the manual's links."""

import importlib
import inspect
import re

import pytest
from paths import ROOT

MANUAL = sorted(ROOT.glob("docs/*.md"))
# tests/simulators/test_isaaclab.py runs the Isaac page, and scripts/test-install.sh the README.
PAGES = [page for page in MANUAL if page.name != "isaac.md"]
SUBMODULES = "spaces", "wrappers", "bridge", "envs", "adapters", "simulators", "physics"
NEEDS = {"maniskill.md": "mani_skill", "robots.md": "mujoco"}


def test_the_readmes_links_lead_to_files():
    targets = re.findall(r"\]\(([\w./]+)[#)]", (ROOT / "README.md").read_text())
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


def test_each_page_opens_with_an_example():
    assert [page.name for page in MANUAL if "```py" not in page.read_text().partition("\n## ")[0]] == []


@pytest.mark.parametrize("name", ["fenv_agents", "fenv", *(f"fenv.{name}" for name in SUBMODULES)])
def test_every_public_name_is_in_the_api_reference(name):
    module = importlib.import_module(name)
    lists = re.findall(rf"automodule:: {name}\n(?: +:members: (.*))?", (ROOT / "docs/api.md").read_text())
    listed = {word for words in lists for word in (words.split(", ") if words else module.__all__)}
    public = {word: value for word in module.__all__ if not inspect.ismodule(value := getattr(module, word))}
    # Sphinx leaves out what has no docstring.
    assert [word for word, value in public.items() if word not in listed or not value.__doc__] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [pytest.param(x, id=x.name, marks=pytest.mark.simulator(NEEDS.get(x.name, "gymnasium"))) for x in PAGES]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "__main__"})
