"""`vg.batch` and `vg.grid`: the kinds of rows, and what comes back."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import visualgen as vg
from tests.dataset.sets import squares
from tests.helpers import FIRST_FRAME, run_cli
from visualgen.dataset import dispatch


def test_a_path_dicts_and_a_data_frame_are_the_same_rows(make, fast):
    shutil.copy(FIRST_FRAME, "a.png")
    Path("t.csv").write_text("id,prompt,seed,image,site\n1,a car,7,a.png,north\n2,a robot,,,\n")
    dicts = [
        {"id": 1, "prompt": "a car", "seed": np.int64(7), "image": Path("a.png"), "site": "north"},
        {"id": 2, "prompt": "a robot", "seed": None},
    ]
    frame = pd.read_csv("t.csv")
    tables = [
        make(rows, labels="site").table().drop(columns="line")
        for rows in ("t.csv", dicts, iter(dicts), frame, frame.convert_dtypes().set_index("id"))
    ]
    assert len(fast.asked) == 2 and all(table.equals(tables[0]) for table in tables)
    assert tables[0].loc[1, ["id", "status", "seed", "site"]].tolist() == ["1", "done", 7, "north"]


def test_a_gap_in_a_data_frames_ids_changes_no_other_row(make, fast, capsys):
    frame = pd.DataFrame({"id": [1, 2], "prompt": ["a car", "a robot"]})
    make(frame)
    assert make(pd.concat([frame, pd.DataFrame({"prompt": ["a truck"]})])).table()["id"].tolist()[:2] == ["1", "2"]
    assert len(fast.asked) == 3 and "retired" not in capsys.readouterr().err
    make(frame)
    assert "1 result(s) are retired" in capsys.readouterr().err


def test_a_grid_takes_a_list_of_actions_as_one_value():
    steps = [[1, 0], [1, 0]]
    assert [row["actions"] for row in vg.grid("", actions=steps)] == [steps]
    assert [row["actions"] for row in vg.grid("", actions=[steps, "b.csv"])] == [steps, "b.csv"]


def test_an_export_leaves_out_a_damaged_file_names_unscored_rows_and_takes_your_splits(make, capsys):
    rows = vg.grid("a car for {split}", split=["train", "test"], seed=range(2))
    make(rows[:3], scorers=["motion"])
    data = make(rows)
    damaged = Path(data.table()["file"][1])
    damaged.write_bytes(bytes(damaged.stat().st_size))
    data.export("exported", group="split")
    said = capsys.readouterr().err
    assert "left out 1 row as damaged" in said and "motion has not scored 1 row" in said
    assert pd.read_parquet("exported/test/metadata.parquet")["prompt"].tolist() == ["a car for test"] * 2
    card = Path("exported/README.md").read_text()
    assert "The label `split` names each row's split" in card and "follows a hash" not in card


def test_shards_share_a_reject_list_and_an_export_notices_if_they_have_drifted_apart(make, fast):
    def score(level):
        names = {}
        exec(f"def level(clip, row): return {{'level': {level}}}", names)
        return names["level"]

    def shard(part, prompt):
        rows = vg.grid(prompt, n=range(12), id="r{n}", format="png")
        return make(rows, out=f"part{part}", shard=f"{part}/2", scorers=score(part))

    shards = [shard(part, "car {n}").reject(["r1", "r2", "r3", "r4"]) for part in (0, 1)]
    assert sum(each.table()["rejections"].sum() for each in shards) == 4
    shard(0, "truck {n}")
    said = run_cli("export", "part0", "part1", "--out", "whole").stderr
    assert "the shards differ on" in said and "different versions of level" in said


def test_the_table_keeps_whole_seeds_and_every_label_beside_a_bad_row(make):
    labels = {"status": "mine", "day": datetime.date(2027, 1, 2), "box": np.arange(2), "half": "\ud83d"}
    data = make([{"prompt": "a car", "seed": 2**64 - 1, "labels": labels}, {"prompt": "a", "seed": "x"}, 7])
    table = data.table()
    assert table["status"].tolist() == ["done", "invalid", "invalid"] and table["seed"][1] == 2**64 - 1
    assert table.loc[1, ["label_status", "day", "box", "half"]].tolist() == ["mine", "2027-01-02", [0, 1], "\ud83d"]
    assert "must be a dict" in table["error"][3] and "3 rows: 2 invalid, 1 done" in repr(data)
    assert "a car" in data._repr_html_() and "base64," in data._repr_html_()


def test_a_set_keeps_its_inputs_and_can_be_made_again_after_it_has_moved(make, fast):
    shutil.copy(FIRST_FRAME, "a.png")
    picture = Image.fromarray(squares(1)[0])
    make([{"prompt": "a car", "image": "a.png"}, {"prompt": "a", "image": picture}, {"prompt": "b", "image": picture}])
    Path("a.png").unlink()
    moved = make(out=Path("out").rename("moved"))
    assert len(list(Path("moved/inputs").iterdir())) == 2
    assert np.array_equal(Image.open(moved.table()["image"][2]), picture)
    assert moved.reject(moved.table()).table()["rejections"].tolist() == [1, 1, 1]
    assert [body["image_reference"] for body in fast.asked[3:]] == [body["image_reference"] for body in fast.asked[:3]]


def test_a_damaged_copy_of_an_input_is_never_sent_and_is_mended_from_the_table(make, fast):
    rows = [{"prompt": "a car", "image": FIRST_FRAME}]
    copy = Path(make(rows).table()["image"][1])
    copy.write_bytes(b"damaged")
    data = make(rows)
    assert copy.read_bytes() == FIRST_FRAME.read_bytes()
    Image.fromarray(squares(1)[0]).save(copy)
    data.reject(data.table())
    assert fast.asked[1]["image_reference"] == fast.asked[0]["image_reference"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"prompt": "a car"}, {}, "put it in a list"),
        ([], {}, "no rows"),
        (7, {}, "must be a table's path"),
        (pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), {}, "appears twice"),
        (["a car"], {"model": "pocket", "fast": True}, "drop fast, model, or the url"),
        (["a car"], {"actors": 2}, "it needs ray"),
        (["a car"], {"url": None, "ray": True}, "a running cluster's address"),
        (["a car"], {"encoding": "cp1251"}, "for a table's file"),
        (["a car"], {"retries": -1}, "retries must be"),
        (["a car"], {"reject_if": "a < 1 or b > 2"}, "give a list"),
        (["a car"], {"shard": "5/4"}, "at most N"),
        (["a car"], {"out": None}, "name the data set's folder"),
        (None, {}, "has no manifest.jsonl"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(make, rows, options, message):
    with pytest.raises(vg.RequestError, match=message):
        make(rows, **options)
    assert not Path("out").exists()


def test_a_grid_fills_its_templates_and_keeps_each_axis():
    rows = vg.grid(
        {"caption": "a {size} {colour} car {time}", "keep": ["{{}}", 1]},
        size="small",
        colour=np.array(["red", "blue"]),
        time={"day": "by day", "night": "at night"},
        guidance_scale=(1.0, 2.0),
        seed=range(2),
        image=lambda row: f"{row['time']}.png",
        id="{colour}-{guidance_scale:g}",
        labels={"site": "north"},
    )
    assert len(rows) == 16
    assert rows[7] == {
        "prompt": {"caption": "a small red car at night", "keep": ["{}", 1]},
        "image": "night.png",
        "id": "red-2",
        "guidance_scale": 2.0,
        "seed": 1,
        "labels": {"site": "north", "size": "small", "colour": "red", "time": "night", "guidance_scale": 2.0},
    }


def test_grids_join_and_pass_through_pandas_with_their_labels(make):
    rows = vg.grid("a {Colour} car", Colour=["red"]) + vg.grid("a robot {time}", time=["at {night}"], format="png")
    table = make(pd.DataFrame(rows)).table()
    assert table["prompt"].tolist() == ["a red car", "a robot at {night}"]
    assert (table["Colour"][1], table["time"][2], table["mode"][2]) == ("red", "at {night}", "image")


@pytest.mark.parametrize(
    ("prompt", "axes", "message"),
    [
        ("a {color} car", {"colour": ["red"]}, "did you mean 'colour'"),
        ("a car", {"colour": ["red", "blue"]}, "in no template"),
        ("a car", {"guidance": [1, 2]}, "did you mean 'guidance_scale'"),
        ("a {colour} car", {"colour": []}, "has no values"),
        ('{"caption": "a car"}', {}, "as a dict"),
        ("a { car", {}, "twice"),
        ("it waits {seconds} s", {"seconds": [1, 2]}, "could be the setting"),
        ("{a} {b}", {"a": range(1000), "b": range(10**12)}, "the limit is 100,000"),
    ],
)
def test_a_grid_that_would_not_do_what_it_says_is_refused(prompt, axes, message):
    with pytest.raises(vg.RequestError, match=message):
        vg.grid(prompt, **axes)


def test_a_row_can_say_that_stillness_is_meant_without_being_made_again(make, fast, capsys):
    motions = ["stands still", "jumps"]
    table = make(vg.grid("the car {motion}", motion=motions, expect_still=True)).table()
    assert table["flags"].tolist() == ["", "moving"] and "frozen" not in capsys.readouterr().err
    assert table["warnings"].tolist() == ["", "the clip moves, though its row expects it to be still"]
    assert make(vg.grid("the car {motion}", motion=motions)).table()["flags"].tolist() == ["frozen", ""]
    assert len(fast.asked) == 2


@pytest.mark.parametrize("format", ["mp4", "avi", "png"])
def test_a_result_that_is_cut_short_is_tried_again_and_never_done(make, fast, monkeypatch, format):
    monkeypatch.setattr(dispatch, "PAUSE_SECONDS", 0)
    fast.spoil_file = lambda data: data[: len(data) * 9 // 10]
    (row,) = make(["a car"], format=format).table().itertuples()
    assert (row.status, len(fast.asked)) == ("failed", 3) and "not whole" in row.error
    assert not Path("out/files").exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda receipt: {key: value for key, value in receipt.items() if key not in ("warnings", "runtime", "flags")},
        lambda receipt: receipt | {"warnings": None},
        lambda receipt: receipt | {"runtime": "cpu"},
        lambda receipt: receipt | {"seconds": {"total": float("nan")}},
        lambda receipt: [],
    ],
)
def test_an_odd_receipt_costs_no_result_and_the_manifest_stays_json(make, fast, lines, spoil):
    fast.spoil_receipt = spoil
    odd = [float("inf"), {"x": [float("nan"), -float("inf")]}]
    rows = [{"prompt": "a car", "size_m": value} for value in odd] + [{"prompt": "a car", "seed": float("inf")}]
    for _ in range(2):
        make(rows, labels=["size_m"], scorers=lambda clip, row: {"score": float("nan")})
    assert [line["labels"] for line in lines()[:2]] == [{"size_m": "Infinity"}, {"size_m": {"x": [None, "-Infinity"]}}]
    assert [line["status"] for line in lines()] == ["done", "done", "invalid"] and len(fast.asked) == 2
    assert lines()[0]["scores"] == {"score": None}


def test_ids_and_prompts_cannot_steer_a_files_name(make):
    names = ["../../up", "=cmd|' /C calc'!A0", "CON", "-rf", "a\0b\n", "车", "x" * 5000]
    make([{"id": name, "prompt": "a car"} for name in names] + ["/etc/passwd <b>"], format="png")
    files = [path.name for path in Path("out/files").iterdir()]
    assert len(files) == 8 and pd.Series(files).str.fullmatch(r"[a-z0-9][a-z0-9-]{0,39}-[0-9a-f]{12}\.png").all()


@pytest.mark.parametrize("first", [0, 1])
def test_shards_share_out_every_row_once_and_export_together(make, fast, first):
    rows = [*vg.grid("car {number}", number=range(12)), {"prompt": "a car", "seed": "x"}]
    shards = [make(rows, out=f"part{part}", shard=f"{part}/3", format="png") for part in range(first, first + 3)]
    assert sorted(pd.concat(shard.table() for shard in shards).index) == list(range(1, 14))
    make(rows[::-1], out="part1", shard="1/3", format="png")  # no row moves to another shard
    assert sorted(body["prompt"] for body in fast.asked) == sorted(row["prompt"] for row in rows[:12])
    for other in ("2/3", "1/4", None):
        with pytest.raises(vg.RequestError, match="holds shard 1/3"):
            make(rows, out="part1", shard=other, format="png")
    exported = run_cli("export", *(shard.folder for shard in shards), "--out", "whole")
    assert exported.returncode == 0 and len(list(Path("whole").rglob("*.png"))) == 12, exported.stderr
