"""Running users' scorers: what they are given, and when their numbers are used again."""

import dataclasses
import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import visualgen as vg
from tests.dataset.sets import squares
from tests.helpers import FIRST_FRAME
from visualgen.dataset.scorer_names import read_scorers

ROWS = vg.grid("a {colour} car", colour=["red", "blue"], seed=[1, 2], format="safetensors")
NOTEBOOK = """
LIMIT = 1
WORDS = {"red": 1}
def helper(x): return x * 2
class Sharp:
    def __init__(self, gain): self.gain = gain
    def __call__(self, clip, row): return {"sharp": self.gain + 3}
class Child(Sharp):
    @property
    def level(self): return self._level * 7
class Stat:
    def __init__(self, func): self.func = func; self._limit = LIMIT
    def __call__(self, clip, row): return {}
@dataclasses.dataclass(slots=True)
class Slotted:
    limit: int
    def __call__(self, clip, row): return {}
MASK = torch.zeros(10_000)
def masked(clip, row): return MASK
def scorer(clip, row, k=5): return {"x": [helper(LIMIT) + WORDS[w] + k for w in row]}
"""


def test_a_scorer_gets_the_clip_and_its_row_and_may_return_any_kind_of_number(make):
    seen = []

    def scorer(clip, row):
        seen.append(row)
        return {"mean": clip.frames.mean(), "tensor": torch.tensor(2), "yes": np.True_, "site": 3}

    row = {"id": "a", "prompt": "a car", "seed": 4, "image": FIRST_FRAME, "labels": {"site": "n", "depth": "deep"}}
    data = make([row], format="safetensors", scorers=[scorer])
    assert data.table().loc[1, ["mean", "tensor", "yes", "site", "score_site"]].tolist() == [
        squares(4).mean(),
        2,
        1,
        "n",
        3,
    ]
    assert seen[0].pop("image").read_bytes() == FIRST_FRAME.read_bytes()
    own = {"id": "a", "prompt": "a car", "seed": 4, "mode": "video", "expect_still": False}
    assert seen == [own | {"site": "n", "label_depth": "deep"}]


def test_scores_are_cached_until_the_clip_or_its_labels_change(make):
    calls = []

    def is_red(clip, row):
        calls.append(row["id"])
        return {"red": row["colour"] == "red"}

    data = make(ROWS, scorers=[is_red])
    make(ROWS[::-1], scorers=[is_red]).score(is_red)
    assert len(calls) == 4
    data.reject(data.table()["id"][1])
    assert len(calls) == 5
    relabelled = [ROWS[0] | {"labels": {"colour": "green"}}, *ROWS[1:]]
    assert make(relabelled).table()["red"].isna().tolist() == [True, False, False, False]  # no stale score is shown
    assert make(relabelled, scorers=[is_red]).table()["red"].tolist() == [0, 1, 0, 0] and len(calls) == 6
    data.score(is_red, afresh=True)
    assert len(calls) == 10


@pytest.mark.parametrize(
    ("old", "new", "scorer"),
    [
        ("LIMIT = 1", "LIMIT = 2", "scorer"),
        ('"red": 1', '"red": 2', "scorer"),
        ("x * 2", "x + 2", "scorer"),
        ("k=5", "k=6", "scorer"),
        ("+ 3", "+ 4", "Sharp(1)"),
        ("LIMIT = 1", "LIMIT = 2", "Sharp(LIMIT)"),
        ("LIMIT = 1", "LIMIT = 2", "partial(scorer, k=LIMIT)"),
        ("+ 3", "+ 4", "Child(1)"),
        ("* 7", "* 8", "Child(1)"),
        ("LIMIT = 1", "LIMIT = 2", "Stat(max)"),
        ("LIMIT = 1", "LIMIT = 2", "Slotted(LIMIT)"),
        ("(10_000)", "(10_000); MASK[5000] = 1", "masked"),
        ("LIMIT = 1", "LIMIT = 2", "lambda clip, row, inner=vg.scorers.Objects(f'a{LIMIT}'): inner(clip, row)"),
        ("x * 2", "x + 2", "lambda clip, row: scorer(clip, row)"),
    ],
)
def test_an_edit_to_anything_that_a_scorer_reads_changes_its_version(old, new, scorer):
    def version(source):
        names = {
            "__name__": "__main__",
            "partial": functools.partial,
            "dataclasses": dataclasses,
            "torch": torch,
            "vg": vg,
        }
        exec(source, names)
        return read_scorers(eval(scorer, names))[0].version

    assert version(NOTEBOOK) == version("\n\nUNUSED = 1" + NOTEBOOK) != version(NOTEBOOK.replace(old, new))


def test_scores_are_added_to_a_finished_set_with_no_server_or_table(make, fast, command, lines):
    make(ROWS, scorers=lambda clip, row: {"first": 1})
    fast.__exit__()
    vg.batch(out="out").score(lambda clip, row: {"second": 2})
    Path("mine.py").write_text("def third(clip, row):\n    return {'third': len(clip.frames)}")
    assert command("--score", "mine.py:third", "--score", "motion").exit_code == 0
    assert {"first": 1, "second": 2, "third": 5}.items() < lines()[0]["scores"].items()
    Path("beside_mine.py").write_text("ZERO = 0")
    Path("mine.py").write_text(
        "from beside_mine import ZERO\ndef third(clip, row):\n    return {'renamed': ZERO, 'flicker': 0}"
    )
    said = command("--score", "mine.py:third").stderr
    assert "['third'] are dropped" in said and "['flicker'] now come from the scorer third, and not from motion" in said
    assert "third" not in lines()[0]["scores"] and lines()[0]["scores"]["renamed"] == 0


def test_an_edit_between_two_calls_on_one_set_reaches_every_row(make):
    settings = {"level": 1}
    data = make(ROWS, scorers=lambda clip, row: {"level": settings["level"]})
    settings["level"] = 2
    assert data.reject(data.table()["id"][1]).table()["level"].tolist() == [2] * 4
    data.score(lambda clip, row: {"level": 3} if row["seed"] != 2 else {})
    assert data.reject(data.table()["id"][3]).table()["level"].fillna(0).tolist() == [3, 0, 3, 0]


def test_scorers_from_one_factory_keep_their_own_scores(make):
    def named(name):
        def score(clip, row):
            return {name: 1}

        return score

    assert {"a", "b", "c"} < set(make(ROWS, scorers=[named("a"), named("b")]).score(named("c")).table())


def test_a_scorer_that_fails_on_the_first_rows_still_scores_the_rest(make):
    data = make(vg.grid("a car", seed=range(30), format="png"), scorers=lambda clip, row: {"x": 1 / (row["seed"] > 20)})
    assert data.table()["x"].count() == 9


def test_one_row_that_a_scorer_fails_on_spares_the_others_and_is_tried_again(make, command):
    Path("mine.py").write_text("def odd(clip, row):\n    return {'inverse': 1 / (row['seed'] - 2)}")
    make(ROWS)
    for _ in range(2):
        result = command("--score", "mine.py:odd")
        assert result.exit_code == 1 and "Line 2 was not scored by odd: ZeroDivisionError" in result.stderr
        assert "4 done, 2 not scored" in result.stdout
    table = make().table()
    assert table["inverse"].fillna(0).tolist() == [-1, 0, -1, 0] and "ZeroDivisionError" in table["error"][2]


@pytest.mark.parametrize(
    ("scorers", "error", "message"),
    [
        (lambda clip, row: row["color"], KeyError, "color"),
        (lambda clip, row: 0.5, vg.RequestError, "must return a dict"),
        (lambda clip, row: {"colour": "1"}, vg.RequestError, "a score is a number"),
        (lambda clip, row: {"means": clip.frames.mean(axis=0)}, vg.RequestError, "a score is a number"),
        (lambda clip, row: clip.frames.fill(0), ValueError, "read-only"),
        ([lambda clip, row: {"a": 1}, lambda clip, row: {"a": 2}], vg.RequestError, "both give 'a'"),
    ],
)
def test_a_broken_scorer_raises_and_what_was_made_is_kept(make, fast, scorers, error, message):
    with pytest.raises(error, match=message):
        make(ROWS, scorers=scorers)
    assert "done" in make().table()["status"].tolist()


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ("moton", "did you mean 'motion'"),
        ("objects", "label"),
        ("likeness:modle=x", "no setting 'modle'"),
        ("motion:x=1", "it takes none"),
        ("absent.py:f", "cannot be loaded"),
        ("json:lods", "did you mean 'loads'"),
        (3, "a scorer is a function"),
    ],
)
def test_a_scorer_that_cannot_be_found_is_refused_before_any_row_is_made(make, fast, scorer, message):
    with pytest.raises(vg.RequestError, match=message):
        make(ROWS, scorers=[scorer])
    assert fast.asked == []


def test_a_scorer_that_applies_to_no_row_or_is_left_out_for_a_new_one_gets_a_warning(make, capsys):
    first = make(ROWS, scorers=["edges", "motion"]).table()["id"][1]
    assert "the scorer edges gave no score" in capsys.readouterr().err
    make().reject(first)
    assert "1 new or edited row(s) were not scored by edges, motion" in capsys.readouterr().err


def test_a_shipped_scorer_is_the_same_by_name_and_by_hand():
    (by_name,) = read_scorers("objects:label=my thing,model=some/where")
    (by_hand,) = read_scorers(vg.scorers.Objects("my thing", model="some/where"))
    assert by_name == by_hand and by_name.version != read_scorers("objects:label=other")[0].version


def test_a_scorer_that_compares_rows_embeds_each_once_and_sees_the_set_as_it_is_now(make):
    embedded = []

    class Pixels:
        compare = vg.scorers.Duplicates().compare

        def embed(self, clip):
            embedded.append(1)
            vector = clip.frames[:, ::16, ::16].ravel() - 127.5
            return vector / np.linalg.norm(vector)

    data = make(ROWS, scorers=[Pixels()])  # the stand-in's pixels follow the seed alone
    assert data.table()["duplicate_of"].tolist()[2:] == [1, 2]
    table = data.reject(where="duplicate > 0.99").table()
    assert table["rejections"].tolist() == [0, 0, 1, 1] and table["duplicate"].max() < 0.5 and len(embedded) == 6
    shutil.rmtree("out/.cache")
    assert data.score(Pixels()).table().equals(table)
    assert "duplicate_of" not in make(ROWS[::-1]).table()  # its numbers would now be other rows'
