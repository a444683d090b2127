import re

import nbformat
import pytest

from tests.cookbooks.kernel import NOTEBOOKS, code_cells, open_notebook, with_parameters

EDITS = {"MOTIONS": {"jump": "jumps", "hover": "hovers, then turns"}, "TIMES": {"night": "at night"}}


def test_claims(notebook):
    before = notebook.value("table")
    after = notebook.value("data.table()")
    bad = before["match"] < 1
    assert len(before) == 24 and bad.any()
    assert (after["rejections"] > 0).equals(bad) and (after["seed"] != before["seed"]).tolist() == bad.tolist()
    assert set(after.query("status == 'done'")["match"]) == {1}
    assert "frozen" not in "".join(after["flags"])

    assert notebook.value("trial.table()[['status', 'rejections']].to_numpy().tolist()") == [
        ["done", 0],
        ["rejected", 2],
    ]
    assert notebook.value("sum(map(len, loaded.values()))") == (after["status"] == "done").sum()
    assert "Making" not in notebook.text("data = vg.batch(")  # the bar has cleared itself away
    assert notebook.value("accuracy") >= 0.9


def test_the_whole_job_takes_12_lines_at_most():
    """test_form.py runs them."""
    (code,) = re.findall(r"```python\n(.*?)```", nbformat.read(NOTEBOOKS["06"], 4).cells[-1].source, re.DOTALL)
    assert len(code.splitlines()) <= 12
    assert all(step in code for step in ("vg.grid(", "vg.batch(", "scorers=", ".reject(", ".export(", "load_dataset("))


@pytest.mark.slow
def test_an_edit_in_a_folder_that_holds_an_earlier_run_gives_a_true_result(tmp_path):
    with open_notebook(with_parameters(nbformat.read(NOTEBOOKS["06"], 4), EDITS), tmp_path) as notebook:
        notebook.run_all()
        notebook.run("PROMPT = 'a blue robot'; MOTIONS = {'left': 'reverses', 'still': 'waits'}; SEED = 7")
        for cell in code_cells(notebook.document)[2:]:
            notebook.execute(cell)
        prompts = notebook.value("{prompt for split in loaded.values() for prompt in split['prompt']}")
        assert prompts == {"a blue robot reverses at night", "a blue robot waits at night"}
