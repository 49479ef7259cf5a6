"""Sphinx's settings for `make docs`. Any warning, such as a broken link, fails the build."""

import inspect

import fenv
import fenv_agents
from fenv_agents.settings import settings_of

project, release, html_theme = "fenv", fenv.__version__, "furo"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints, autodoc_inherit_docstrings, napoleon_use_ivar = "none", False, True
default_role = "code"


def list_settings(app, what, name, documented, options, lines):
    """An agent's settings are described where they are declared, and not in its docstring."""
    if inspect.isclass(documented) and issubclass(documented, fenv_agents.Agent):
        lines.append("")
        for one in settings_of(documented).values():
            lines.append(f":param {one.name}: {one.help} Default: `{one.default!r}`.{' Static.' * one.static}")


def hide_long_signature(app, what, name, documented, options, signature, returns):
    is_agent = inspect.isclass(documented) and issubclass(documented, fenv_agents.Agent)
    return ("(**settings)", None) if is_agent else None


def setup(app):
    app.connect("autodoc-process-docstring", list_settings)
    app.connect("autodoc-process-signature", hide_long_signature)
