import pytest

from visualgen.notebook import plt


@pytest.fixture
def no_figures(monkeypatch):
    """Draws without a screen, and leaves no figure open."""
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: None)
    yield
    plt.close("all")
