"""The static site and the workflows. No notebook is executed here: `make test` has done that."""

import os
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_output

from tests.helpers import ROOT

pytestmark = pytest.mark.slow
CLIP = '<video src="data:video/mp4;base64,AAAA" controls></video>'
WIDGET = {"application/vnd.jupyter.widget-view+json": {"model_id": "0"}, "text/plain": "VBox()"}


def build(source, out, *flags):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "--conf-dir", ROOT / "site", *flags]
    environment = os.environ | {"GITHUB_REPOSITORY": "owner/visualgen"}
    return subprocess.run([*command, source, out], env=environment, capture_output=True, text=True, timeout=300)


def test_every_page_is_built_with_its_outputs_and_is_one_click_away(tmp_path):
    notebooks, site = sorted((ROOT / "cookbooks").glob("*.ipynb")), tmp_path / "site"
    for path in notebooks:
        executed = ROOT / "outputs/notebooks" / path.name
        current = executed.exists() and executed.stat().st_mtime > path.stat().st_mtime
        notebook = nbformat.read(executed if current else path, 4)
        outputs = [new_output("display_data", data) for data in ({"text/html": CLIP}, WIDGET)]
        notebook.cells.append(new_code_cell("clip", outputs=outputs))
        nbformat.write(notebook, tmp_path / path.name)
    result = build(ROOT, site, "--define", f"executed_notebooks={tmp_path}")
    assert result.returncode == 0, result.stderr

    front = (site / "index.html").read_text()
    for path in [*notebooks, *(ROOT / "docs").rglob("*.md")]:
        name = f"{path.parent.name}/{path.stem}.html"
        page = (site / name).read_text()
        assert f'href="{name}"' in front
        assert path.suffix == ".md" or (CLIP in page and "A widget stands here" in page)
        for link in map(urlsplit, re.findall(r'(?:href|src)="([^"]+)"', page)):
            assert link.scheme or ((site / name).parent / unquote(link.path)).exists(), (name, link.path)


def test_a_broken_link_fails_the_build(tmp_path):
    broken = "[a page](docs/absent.md), [a heading](docs/a.md#absent), ![a picture](absent.png)"
    for name in ("docs/a.md", "cookbooks/README.md", "cookbooks/b.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("# A page\n")
    (tmp_path / "README.md").write_text(f"# Front\n\n[a](docs/a.md#a-page), [a folder](docs) and {broken}\n")
    result = build(tmp_path, tmp_path / "outputs/site", "--define", "include_patterns=**")
    assert result.returncode and ["absent" in line for line in result.stderr.splitlines()] == [True] * 3, result.stderr
    assert "github.com/owner/visualgen/tree/HEAD/docs" in (tmp_path / "outputs/site/README.html").read_text()


@pytest.mark.skipif(
    not shutil.which("actionlint"), reason="needs actionlint, which .ci/install-tools gets with micromamba"
)
def test_the_workflows_pass_actionlint():
    workflows = (ROOT / ".github/workflows").glob("*.yml")
    result = subprocess.run(["actionlint", *workflows], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
