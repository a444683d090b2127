import nbformat
import pytest

from tests.cookbooks.kernel import NOTEBOOKS, code_cells, open_notebook
from tests.helpers import ROOT

EXECUTED = ROOT / "outputs/notebooks"
PICTURES = {"image/png", "image/jpeg", "image/gif"}
WIDGET = "application/vnd.jupyter.widget-view+json"


def kinds_shown(cell):
    return {kind for output in cell.outputs for kind in output.get("data", {})}


def check_pictures(document):
    cells = code_cells(document)
    assert any(kinds_shown(cell) & {*PICTURES, WIDGET, "text/html"} for cell in cells[:3]), "no picture by cell 3"
    for cell in cells:
        if kinds_shown(cell) & PICTURES:
            assert cell.metadata.get("mystnb", {}).get("image", {}).get("alt"), f"no alt text for\n\n{cell.source}"


@pytest.fixture
def notebook(request, tmp_path):
    """For test_NN.py: notebook NN after Run All in an empty folder. The site and the gallery use the saved copy."""
    path = NOTEBOOKS[request.path.stem.removeprefix("test_")]
    with open_notebook(nbformat.read(path, 4), tmp_path) as opened:
        opened.run_all()
        opened.client.set_widgets_metadata()
        EXECUTED.mkdir(parents=True, exist_ok=True)
        nbformat.write(opened.document, EXECUTED / path.name)
        check_pictures(opened.document)
        yield opened
