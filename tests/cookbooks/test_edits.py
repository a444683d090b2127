"""Each notebook as a reader meets it: from an installed wheel, edited, run, and then run again from its last cell up."""

import importlib

import nbformat
import pytest

from tests.cookbooks.kernel import NOTEBOOKS, open_notebook, with_parameters

pytestmark = pytest.mark.slow

# The pocket model knows only some of these words, and a shell would trip on the others.
EDITS = {"PROMPT": 'a green truck\'s "café" run & a forklift, at night', "SEED": 1234567}


def edits_for(number):
    return EDITS | getattr(importlib.import_module(f"tests.cookbooks.test_{number}"), "EDITS", {})


@pytest.mark.parametrize("number", NOTEBOOKS)
def test_an_edited_notebook_runs_forwards_and_backwards(number, tmp_path):
    document = with_parameters(nbformat.read(NOTEBOOKS[number], 4), edits_for(number))
    with open_notebook(document, tmp_path) as notebook:
        notebook.run_all()
        notebook.run_in_reverse()
