import re
import sys

import nbformat
import pytest
from typer.testing import CliRunner

from tests.helpers import ROOT, run_cli
from visualgen.cli import app


def init(folder):
    return CliRunner().invoke(app, ["init", str(folder)], catch_exceptions=False).output


def test_it_writes_a_cookbook_whose_links_lead_somewhere(tmp_path):
    folder = tmp_path / "my projects/été"
    assert f"cd '{folder}'" in init(folder)
    assert (folder / "configs/int8-attention.yaml").read_bytes() == (ROOT / "configs/int8-attention.yaml").read_bytes()
    notebooks = [nbformat.read(path, 4) for path in (folder / "cookbooks").glob("*.ipynb")]
    assert len(notebooks) == len(list((ROOT / "cookbooks").glob("*.ipynb")))
    prose = [cell.source for each in notebooks for cell in each.cells if cell.cell_type == "markdown"]
    links = re.findall(r"\]\((?!http)([^)#]+)", "\n".join([*prose, (folder / "cookbooks/README.md").read_text()]))
    assert links and [link for link in links if not (folder / "cookbooks" / link).exists()] == []


def test_it_overwrites_nothing_and_fills_in_what_is_missing(tmp_path):
    init(tmp_path)
    edited = tmp_path / "configs/quick-start.yaml"
    edited.write_text("# mine")
    removed = tmp_path / "assets/images/red_car.png"
    removed.unlink()
    link = tmp_path / "configs/cache-dit.yaml"
    link.unlink()
    link.symlink_to(tmp_path / "not-there-yet.yaml")

    said = init(tmp_path)
    assert "Wrote 1 of" in said and "Kept your configs/quick-start.yaml" in said and said.count("Kept") == 2
    assert edited.read_text() == "# mine" and removed.is_file() and not link.exists()


@pytest.mark.parametrize("in_the_way", ["book", "book/docs"])
def test_a_file_where_a_folder_must_go_stops_it_before_it_writes(tmp_path, in_the_way):
    (tmp_path / in_the_way).parent.mkdir(exist_ok=True)
    (tmp_path / in_the_way).write_text("mine")
    result = run_cli("init", "book", cwd=tmp_path)
    assert result.returncode == 1 and f"error: {in_the_way} is not a folder" in result.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / in_the_way]


def test_it_says_which_extra_is_missing(tmp_path, monkeypatch):
    assert "visualgen[notebooks]" not in init(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'cannot run without matplotlib: pip install "visualgen[notebooks]"' in init(tmp_path)
