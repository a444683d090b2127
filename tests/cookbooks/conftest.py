import nbformat
import pytest

from tests.cookbooks.kernel import NOTEBOOKS, open_notebook
from tests.helpers import ROOT

EXECUTED = ROOT / "outputs/notebooks"


@pytest.fixture
def notebook(request, tmp_path):
    """For test_NN.py: notebook NN after Run All in an empty folder. The site and the gallery use the saved copy."""
    path = NOTEBOOKS[request.path.stem.removeprefix("test_")]
    with open_notebook(nbformat.read(path, 4), tmp_path) as opened:
        opened.run_all()
        opened.client.set_widgets_metadata()
        EXECUTED.mkdir(parents=True, exist_ok=True)
        nbformat.write(opened.document, EXECUTED / path.name)
        yield opened
