import pytest


@pytest.fixture(autouse=True)
def skip_drawing(request, monkeypatch):
    """A picture takes longer than a small run. Figures are still built, and a wider fixture's are drawn."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
