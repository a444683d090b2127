"""An export's splits: stable, near their shares, and with the rows of one source together."""

import hashlib
from collections import Counter

import pytest

from tests.dataset.exports import export, read_rows, splits_by_id
from tests.dataset.sets import done_entry, put_input, write_manifest
from visualgen.dataset.entries import Attempt
from visualgen.dataset.export.splits import DEFAULT_SHARES, split_of
from visualgen.errors import RequestError

THIRDS = dict.fromkeys(("train", "validation", "test"), 1 / 3)


def still(folder, row, labels=None, **fields):
    return done_entry(folder, row, format="png", labels={"id": f"r{row}"} | (labels or {}), **fields)


def groups_of(out):
    """Return the sets of ids that share a group, and check that none is parted."""
    groups = {}
    for row in read_rows(out).values():
        groups.setdefault(row["split_group"], []).append(row)
    assert all(len({row["split"] for row in rows}) == 1 for rows in groups.values())
    return sorted(sorted(row["id"] for row in rows) for rows in groups.values())


def test_the_hash_is_the_documented_one_and_meets_the_shares():
    names = [f"row:{number:012x}" for number in range(20_000)]
    for name in names[:200]:
        point = int(hashlib.sha256(name.encode()).hexdigest()[:16], 16) / 16**16
        assert split_of(name, DEFAULT_SHARES) == ("train" if point < 0.8 else "validation" if point < 0.9 else "test")
    counts = Counter(split_of(name, DEFAULT_SHARES) for name in names)
    assert {name: count / len(names) for name, count in counts.items()} == pytest.approx(DEFAULT_SHARES, abs=0.01)


def test_a_row_keeps_its_split_whatever_happens_to_the_others_or_to_its_seed(tmp_path):
    folder = tmp_path / "set"
    entries = [still(folder, row) for row in range(30)]
    export(write_manifest(folder, entries), tmp_path / "all", splits=THIRDS)
    before = splits_by_id(tmp_path / "all")
    assert set(before.values()) == set(THIRDS)

    again = []
    for row, entry in enumerate(entries[::-2]):
        history = [Attempt(seed=entry.seed, reason="blurred", file=entry.file)]
        again.append(still(folder, 100 + row, entry.labels, key=entry.key, history=history))
    export(write_manifest(folder, again), tmp_path / "some", splits=dict(reversed(THIRDS.items())))
    assert splits_by_id(tmp_path / "some") == {entry.id: before[entry.id] for entry in again}


def test_rows_of_one_source_stay_together(tmp_path):
    folder = tmp_path / "set"
    video, frame, hint, other = (put_input(folder, data, ".bin") for data in (b"video", b"frame", b"hint", b"other"))
    inputs = [
        {"video": video},
        {"image": frame, "video": video, "edge": other},
        {"image": frame},
        {"depth": hint, "image": frame.model_copy(update={"path": "/a/copy.png"})},
        {"depth": hint, "actions": other},
        {"edge": hint},
        {"actions": other},
        {"actions": other, "stats": other},
    ]
    entries = [still(folder, row, inputs=given) for row, given in enumerate(inputs)]
    export(write_manifest(folder, entries), tmp_path / "out", splits=THIRDS)
    assert groups_of(tmp_path / "out") == [["r0", "r1"], ["r2", "r3"], ["r4", "r5"], ["r6"], ["r7"]]


def test_a_row_made_from_anothers_result_joins_its_group(tmp_path):
    def result_of(entry):
        return put_input(tmp_path / "later", (tmp_path / "first" / entry.file).read_bytes(), ".png")

    first, later = tmp_path / "first", tmp_path / "later"
    root = still(first, 0)
    child = still(first, 1, inputs={"image": result_of(root)})
    grandchild = still(later, 2, inputs={"image": result_of(child)})
    rejected_result = put_input(later, b"pruned since", ".png").model_copy(update={"path": f"/sets/{root.file}"})
    orphan = still(later, 3, inputs={"image": rejected_result})
    loop = still(first, 4)
    loop.inputs = {"image": result_of(loop)}
    write_manifest(first, [root, child, loop])
    export([write_manifest(later, [grandchild, orphan]), first], tmp_path / "out", splits=THIRDS)
    assert groups_of(tmp_path / "out") == [["r0", "r1", "r2", "r3"], ["r4"]]
    assert read_rows(tmp_path / "out")["r0"]["split_group"] == f"row:{root.key}"  # as it was before it had children


def test_a_label_can_decide_the_groups(tmp_path):
    folder = tmp_path / "set"
    frame = {"image": put_input(folder, b"frame", ".png")}
    scenes = [7, "7", 7.0, "yard", "yard", None, "dock", "road"]
    entries = [still(folder, row, {"scene": scene}, inputs=frame) for row, scene in enumerate(scenes)]
    said = export(write_manifest(folder, entries), tmp_path / "out", splits=THIRDS, group="scene")
    assert groups_of(tmp_path / "out") == [["r0", "r1", "r2"], ["r3", "r4"], ["r5"], ["r6"], ["r7"]]
    assert "grouped 1 row by source, for lack of 'scene': 'r5'" in said
    assert "grouping by 'scene' puts the rows of 1 source in more than one split" in said
    with pytest.raises(RequestError, match=r"label 'scenes'.*did you mean 'scene'"):
        export(folder, tmp_path / "out", group="scenes")


def test_an_empty_or_uneven_split_is_explained(tmp_path):
    folder = tmp_path / "set"
    frame = {"image": put_input(folder, b"frame", ".png")}
    write_manifest(folder, [still(folder, row, {"site": "north"}, inputs=frame) for row in range(4)])
    said = export(folder, tmp_path / "out")
    assert said.count("is empty") == 2 and "All 4 rows start from one first frame" in said
    assert len(list((tmp_path / "out").glob("*/metadata.parquet"))) == 1
    assert "All 4 rows have 'north' for 'site'" in export(folder, tmp_path / "out", group="site")
    assert "the rows form only 2 groups" in export(
        write_manifest(folder, [still(folder, 0), still(folder, 1)]), tmp_path / "out"
    )
    assert "Warning" not in export(folder, tmp_path / "out", splits={"train": 1, "test": 0})


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": 0.9, "valid": 0.1}, "did you mean 'validation'"),
        ({"../x": 1}, "is unknown"),
        ({"train": 80, "test": 20}, "from 0 to 1"),
        ({"train": float("nan")}, "from 0 to 1"),
        ({"train": "0.8"}, "from 0 to 1"),
        ({"train": 0.8}, r"add up to 1 \(got 0.8\)"),
        ({}, "add up to 1"),
        ((0.8, 0.2), "give each name a share"),
    ],
)
def test_bad_splits_are_refused(tmp_path, splits, message):
    with pytest.raises(RequestError, match=message):
        export(tmp_path / "set", tmp_path / "out", splits=splits)
