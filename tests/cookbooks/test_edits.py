"""The cookbook as a reader meets it: written by `visualgen init` from an installed wheel, edited, and run again."""

import importlib

import nbformat
import pytest

from tests.cookbooks.kernel import NOTEBOOKS, open_notebook, pasted, skip_unless_it_can_run, with_parameters
from tests.installing import run

pytestmark = pytest.mark.slow

# The pocket model knows only some of these words, and a shell would trip on the others.
EDITS = {"PROMPT": 'a green truck\'s "café" run & a forklift, at night', "SEED": 1234567}
PASTED = ["01", "02", "03", "04", "05"]


def edits_for(number):
    return EDITS | getattr(importlib.import_module(f"tests.cookbooks.test_{number}"), "EDITS", {})


@pytest.fixture
def cookbooks(installed_wheel, tmp_path):
    run(installed_wheel / "visualgen", "init", "my book", cwd=tmp_path)
    return tmp_path / "my book/cookbooks"


@pytest.mark.parametrize("number", NOTEBOOKS)
def test_an_edited_notebook_runs_forwards_and_backwards(number, installed_wheel, cookbooks, tmp_path):
    """The first five are also pasted into a bare notebook, in an empty folder."""
    skip_unless_it_can_run(number)
    document = with_parameters(nbformat.read(cookbooks / NOTEBOOKS[number].name, 4), edits_for(number))
    folder = cookbooks
    if number in PASTED:
        document = pasted(document)
        folder = tmp_path / "empty"
    with open_notebook(document, tmp_path, folder=folder, python=installed_wheel / "python") as notebook:
        notebook.run_all()
        notebook.run_in_reverse()
        assert notebook.value("__import__('visualgen').__file__").startswith(str(installed_wheel.parent))
