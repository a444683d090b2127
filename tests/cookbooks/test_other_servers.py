"""The four main lessons on what readers bring: a checkpoint shaped as NVIDIA's, and a server that is not ours."""

import nbformat
import pytest

from tests.client.stand_in import StandIn
from tests.cookbooks.kernel import NOTEBOOKS, open_notebook, with_parameters

pytestmark = pytest.mark.slow
MAIN_LESSONS = ["01", "02", "03", "04"]


def read(number, **parameters):
    return with_parameters(nbformat.read(NOTEBOOKS[number], 4), parameters)


@pytest.mark.parametrize("number", MAIN_LESSONS)
def test_with_a_checkpoint_of_published_geometry(number, published, tmp_path):
    small = {"SIZE": "96x64", "NUM_FRAMES": 5} if number == "03" else {"SIZE": "96x64"}
    with open_notebook(read(number, MODEL=str(published["distilled"]), **small), tmp_path) as notebook:
        notebook.run_all()
        receipt = notebook.value("clip.receipt" if number == "03" else "image.receipt")
        assert published["distilled"].name in receipt["model"]["name"]
        if number == "01":
            notebook.kill()  # even so, nothing may be left


@pytest.mark.parametrize("number", MAIN_LESSONS)
def test_with_a_stand_in_for_trtllm_serve(number, student, tmp_path):
    with StandIn(student) as other:
        by_variable = number in ("02", "03")
        variables = {"VISUALGEN_API_KEY": "a-key"}
        if by_variable:
            variables["VISUALGEN_URL_T2I" if number == "02" else "VISUALGEN_URL"] = f"{other.url}/v1"
        document = read(number) if by_variable else read(number, URL=other.url)
        with open_notebook(document, tmp_path, variables=variables) as notebook:
            notebook.run_all()
            assert not notebook.servers()
        assert {key for key, _ in other.seen} == {"Bearer a-key"}


def test_a_long_clip_on_a_stand_in_for_trtllm_serve(pocket_omni, tmp_path):
    with (
        StandIn(pocket_omni) as other,
        open_notebook(read("12", URL=other.url, SECONDS=1, PIECES=1), tmp_path) as notebook,
    ):
        notebook.run_all()
        assert notebook.value("len(extended), hops.audio is not None") == (17 + 24, True)  # its rate is 24
