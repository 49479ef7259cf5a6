"""The Python in the README and the manual runs as written."""

import re

import pytest
from paths import ROOT

import fenv

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./]+)[#)]", page.read_text()):
            assert (page.parent / target).is_file(), f"{page.name} links to {target}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fenv.registry, "_ENTRIES", dict(fenv.registry._ENTRIES))
    blocks, names = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), {"__name__": "__main__"}
    exec(compile("\n".join(blocks), page.name, "exec"), names)
    assert isinstance(names["env"], fenv.Env)
