import tracemalloc

import numpy as np
import pytest

from visualgen.errors import RequestError
from visualgen.scorers import Duplicates, similarity


@pytest.mark.parametrize("block", [1, 7, 20, 2048])
def test_blocks_give_what_a_plain_loop_gives(block, monkeypatch):
    monkeypatch.setattr(similarity, "BLOCK", block)
    vectors = np.random.default_rng(0).standard_normal((60, 12))
    rows = list(range(5, 185, 3))
    compared = Duplicates().compare(vectors.astype(np.float32), rows)
    assert len(compared) == 60
    assert compared[0] == {}
    for index, vector in enumerate(vectors[1:], 1):
        cosines = [vector @ other / np.linalg.norm(vector) / np.linalg.norm(other) for other in vectors[:index]]
        expected = {"duplicate": max(cosines), "duplicate_of": rows[np.argmax(cosines)]}
        assert compared[index] == pytest.approx(expected, abs=1e-6)


def test_a_threshold_keeps_the_first_of_each_group(monkeypatch):
    monkeypatch.setattr(similarity, "BLOCK", 2)
    compared = Duplicates().compare(np.eye(3)[[0, 1, 0, 2, 1, 0]], [1, 2, 3, 4, 5, 6])
    copies = {row: scores["duplicate_of"] for row, scores in enumerate(compared, 1) if scores.get("duplicate", 0) > 0.9}
    assert copies == {3: 1, 5: 2, 6: 1}


def test_memory_does_not_follow_the_count_of_pairs():
    vectors = np.random.default_rng(0).standard_normal((12_000, 4), np.float32)
    tracemalloc.start()
    try:
        Duplicates().compare(vectors, list(range(len(vectors))))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(vectors) ** 2 / 10


def test_a_set_of_no_rows_or_one_has_no_duplicates():
    assert Duplicates().compare(np.zeros((0, 4)), []) == []
    assert Duplicates().compare(np.ones((1, 4)), [7]) == [{}]


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [
        ([[1, 0]], "1 vectors for 2 rows"),
        ([[1, 0], [0, 0]], "row 9 is zero"),
        ([[np.nan, 0], [0, 1]], "row 4 is zero or not finite"),
        ([[1, 0], [1]], "of one size"),
        ([1, 0], "an array"),
    ],
)
def test_unusable_vectors_are_refused(vectors, cause):
    with pytest.raises(RequestError, match=cause):
        Duplicates().compare(vectors, [4, 9])
