import nbformat
import pytest
from PIL import Image, ImageOps

from tests.cookbooks.kernel import NOTEBOOKS, code_cells, open_notebook, with_parameters
from tests.helpers import FIRST_FRAME

EDITS = {"ACTIONS": ["hovers, then turns"]}


def check_the_jobs(notebook):
    assert notebook.value("reply.status_code") == 202
    assert notebook.value("len(client.job(reply.json()['id']).result().frames)") == 17
    assert notebook.text("unwanted.cancel()") == "Still listed: False\n"
    assert len(set(notebook.value("[clip.data for clip in clips]"))) == 3
    assert "POST /v1/videos " not in notebook.value("server.logs")  # an earlier process took the jobs


def check_the_batch(notebook):
    work = notebook.folder / "outputs/06"
    checked = notebook.text('"--check"')
    assert "did you mean 'red_car.png'" in checked and "guidance_scale must be 1.0" in checked
    assert "exit code 1)" in checked and not (work / "clips").exists()
    assert "exit code 130" in notebook.text("interrupt_when")

    made_before = notebook.value("made_before")
    assert 2 <= len(made_before) < 8
    mended_at = (work / "table.csv").stat().st_mtime_ns
    assert all((notebook.folder / path).stat().st_mtime_ns < mended_at for path in made_before)  # none was made again
    assert [entry["status"] for entry in notebook.value("manifest")] == ["done"] * 10
    assert notebook.value("dropped") == [("the red car stands still", ["frozen"])] * 2
    assert len(notebook.value("kept")) == 8


def test_claims(notebook):
    check_the_jobs(notebook)
    check_the_batch(notebook)
    original, again = notebook.value("original, again")
    assert (notebook.folder / original).read_bytes() == (notebook.folder / again).read_bytes()
    assert "The same bytes: True" in notebook.text("--replay")


@pytest.mark.slow
def test_an_edit_in_a_folder_that_holds_an_earlier_run_gives_a_true_result(tmp_path):
    document = with_parameters(nbformat.read(NOTEBOOKS["06"], 4), {"ACTIONS": ["jumps"]})
    with open_notebook(document, tmp_path) as notebook:
        notebook.run_all()
        earlier = notebook.value("clips_in(out)")
        ImageOps.mirror(Image.open(FIRST_FRAME)).resize((640, 480)).save(notebook.folder / "my car.jpg")
        notebook.run("IMAGE = 'my car.jpg'; PROMPT = 'a café van'; ACTIONS = ['reverses', 'jumps']; SEED = 7")
        for cell in code_cells(document)[2:]:
            notebook.execute(cell)
        assert "did you mean 'my car.jpg'" in notebook.text('"--check"')
        assert 2 <= len(notebook.value("made_before")) <= 4
        made = [(entry["prompt"], entry["seed"]) for entry in notebook.value("done")]
        assert made[:2] == [("a café van reverses", 7), ("a café van reverses", 8)] and len(made) == 6
        assert "The same bytes: True" in notebook.text("--replay")
        assert "6 clips were there already, and 0 are new" in notebook.rerun("made_before =")
        assert all((notebook.folder / path).is_file() for path in earlier)
