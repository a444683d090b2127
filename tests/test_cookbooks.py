"""The notebooks' form, and their "Take it home" blocks. `make test` executes the notebooks themselves."""

import re
import subprocess
import sys

import nbformat
import pytest

from tests.helpers import ROOT
from visualgen.notebook import Target, find_repository

each_notebook = pytest.mark.parametrize(
    "path", sorted((ROOT / "cookbooks").glob("*.ipynb")), ids=lambda path: path.stem
)


@each_notebook
def test_it_is_valid_clean_and_indexed(path):
    notebook = nbformat.read(path, nbformat.NO_CONVERT)
    nbformat.validate(notebook)
    ids = re.findall(r'^   "id": "(.*)"', path.read_text(), re.MULTILINE)  # nbformat repairs them as it reads
    assert len(set(ids)) == len(notebook.cells)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert max(len(cell.source.splitlines()) for cell in code) <= 15
    assert path.name in (ROOT / "cookbooks/README.md").read_text()


@each_notebook
def test_take_it_home_runs_in_an_empty_folder(path, tmp_path):
    ending = nbformat.read(path, 4).cells[-1].source
    assert ending.startswith("## Take it home")
    (code,) = re.findall(r"```python\n(.*?)```", ending, re.DOTALL)
    assert not re.search(r"visualgen\.\w", code), "only the names on `vg` are public"
    result = subprocess.run(
        [sys.executable, "-I", "-"], input=code, cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert {file.stat().st_size > 1000 for file in tmp_path.iterdir()} == {True}


def test_notebooks_find_their_files_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_repository() == ROOT


def test_a_tasks_own_variable_wins(monkeypatch):
    assert Target("T2I").pocket
    monkeypatch.setenv("VISUALGEN_URL", "http://127.0.0.1:8000/v1")
    monkeypatch.setenv("VISUALGEN_MODEL_I2V", "team/model")
    assert (Target("T2I").start(), Target("T2I").pocket) == ("http://127.0.0.1:8000", False)
    assert (Target("I2V").url, Target("I2V").model, Target("I2V").config) == ("", "team/model", None)
