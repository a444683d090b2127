import json
import re
from collections import Counter
from statistics import mean

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

import visualgen as vg
from tests.cookbooks.kernel import NOTEBOOKS, code_cells, open_notebook
from tests.upsample.plain import fetch_small_model
from visualgen.notebook.upsampling import list_leaves

CAPTION = "comprehensive_t2i_caption"
EDITS = {"CHANGE": "green instead of blue"}


def most_repeated(prompt):
    """In how many leaves the commonest run of five words stands."""
    runs = Counter()
    for _, text in list_leaves(prompt):
        words = re.findall(r"\w+", text.lower())
        runs.update({tuple(words[start : start + 5]) for start in range(len(words) - 4)})
    return max(runs.values())


def check_tree(tree):
    assert len(tree.paths) > 1 and len(tree.accepted) > 1
    for path in tree.paths:
        assert tree.mask[path[-1]].nonzero()[0].tolist() == path
        assert tree.packed_mask[path[-1], 0] == sum(1 << node for node in path)


@pytest.fixture
def small_model():
    return fetch_small_model()


@pytest.mark.usefixtures("small_model")
def test_claims(notebook):
    sentence = notebook.value("PROMPT")
    for name in ("stored", "prompt"):
        prompt = notebook.value(name)
        assert prompt[CAPTION].startswith(sentence) and len(dict(list_leaves(prompt))) > 25
        assert most_repeated(prompt) <= 4
    assert json.dumps(notebook.value("prompt")).count("a sight to behold") <= 2

    texts = notebook.value("texts")
    assert len(texts) == 2 and all(vg.Guardrail().check(text).safe for text in texts.values())

    muddled = notebook.value("muddled")[CAPTION]
    assert "sunset" in muddled and "night" in muddled
    assert "did not revise the caption" in notebook.text("muddled =")
    source = notebook.value("source")
    revised = notebook.value("revised")
    assert list(revised) == list(source) and "daylight" in json.dumps(source)
    assert "daylight" not in json.dumps(revised).lower()

    check_tree(notebook.value("tree"))
    gains = notebook.value("gains")
    assert mean(gains["revision"]) > 2 * mean(gains["fresh text"])
    assert gains["fresh text"].count(1) > len(gains["fresh text"]) / 2
    assert notebook.value("max(map(len, fresh))") == 16


@pytest.mark.slow
def test_without_a_network_the_stored_result_shows_and_the_error_says_why(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    with open_notebook(nbformat.read(NOTEBOOKS["11"], 4), tmp_path, variables=offline) as notebook:
        with pytest.raises(CellExecutionError, match="could not be fetched from the Hub") as failure:
            notebook.run_all()
        assert "upsampler.write(PROMPT" in str(failure.value)
        assert "image/png" in code_cells(notebook.document)[2].outputs[0].data
        print(failure.value.evalue)
