import csv
import io
import json
import shlex
import shutil
import tracemalloc

import pytest

import visualgen as vg
from tests.helpers import FIRST_FRAME
from visualgen.dataset import table
from visualgen.dataset.rows import read_rows
from visualgen.dataset.table import read_table

CLEAN = 'prompt,image,seed,fps,use_guardrails\n"a car, the driver\u2019s",frames/a.png,1234,7.5,false\na robot,,,,\n'


@pytest.fixture
def read(tmp_path):
    (tmp_path / "frames").mkdir()
    shutil.copy(FIRST_FRAME, tmp_path / "frames/a.png")

    def read(content, name="table.csv", labels=(), encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_rows(read_table(tmp_path / name, encoding), tmp_path, "mp4", labels))

    return read


def meaning(rows):
    return [(row.key, row.fields, row.inputs, row.problem) for row in rows]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        "Prompt\tImage\tSeed\tFPS\tUse guardrails\r\n"
        "a car, the driver\u2019s\tframes\\a.png\t1,234\t7.50\tFALSE\r\na robot\r\n".encode("utf-16"),
        "sep=;\nNight run;;\n;;\nprompt;image;seed;fps;use_guardrails;;\n\n"
        "a car, the driver\u2019s ;frames/a.png;1\xa0234;7,5;no;;\na robot;;;;;;\n;;;;;;\n",
        "Prompt\n," + CLEAN.replace('\n"', '\n0,"').replace("\na", "\n1,a").replace("1234", '"1,234.000"'),
        CLEAN.replace(",1234,", ", 1234.0, ") + CLEAN.splitlines()[0],
        '{"prompt": "a car, the driver\u2019s", "image": "frames/a.png", "seed": 1234.0, "fps": 7.5, '
        '"extra_params": {"use_guardrails": false}}\r\n\r\n{"prompt": "a robot", "seed": null, "image": NaN}',
    ],
    ids=range(7),
)
def test_a_table_as_it_is_really_saved_reads_like_a_clean_one(read, saved):
    clean = read(CLEAN)
    wanted = {"prompt": "a car, the driver\u2019s", "seed": 1234, "fps": 7.5, "extra_params": {"use_guardrails": False}}
    assert clean[0].fields == wanted | {"format": "mp4"} and meaning(read(saved)) == meaning(clean)


@pytest.mark.parametrize("saved", ["prompt\n{}\n", "\tprompt\n0\t{}\n", 'prompt\t\t\n"{}"\t\t\n'])
def test_a_lone_column_keeps_its_commas(read, saved):
    assert read(saved.format("a car, at night; red"))[0].fields["prompt"] == "a car, at night; red"


def test_prompts_may_be_files_or_objects(read, tmp_path):
    (tmp_path / "p.json").write_text('{"a": "car"}')
    rows = read(json.dumps([{"prompt": "p.json", "seed": 1}, {"prompt": {"a": "car"}, "seed": 1}]), "t.json")
    assert rows[0].fields == rows[1].fields and rows[0].fields["prompt"] == '{"a":"car"}'


def test_keys_and_seeds_follow_the_request_not_its_place(read):
    first, second, again = read("prompt\na car\na robot\na car\n")
    assert first.key != again.key and first.fields["seed"] != again.fields["seed"]
    assert meaning(read("prompt\na truck\na robot\na car\na car\n")[1:]) == meaning([second, first, again])
    assert meaning(read("id,prompt\na,a car\nb,a car\n")[1:]) == meaning(read("id,prompt\nb,a car\n"))
    assert meaning(read("prompt,fps\na car,8")) == meaning(read('{"prompt": "a car", "fps": 8}'))
    assert 'orient="records"' in read('{"prompt": {"0": "a car", "1": "a robot"}}')[0].problem


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("a car,,1.23457E+18", "rounded it"),
        ("a car,,12345678901234567.0", "through a float"),
        ("a car,,1.000", "could be 1 or 1000"),
        ("a car,,1.5", "not a whole number"),
        ("a car,,-1", "seed: "),
        ("a car,,1,fast", "fps: 'fast' is not a plain number"),
        ("a car, red,,1,8,true", "stands under no heading"),
        ("#N/A", "spreadsheet's error"),
        (",frames/a.png", "no prompt"),
        ("a car,frames/b.png", "did you mean 'a.png'"),
        ("a car,table.csv", "not a recognized image"),
        ("absent.json", "there is no file"),
    ],
)
def test_a_bad_row_names_its_cause_and_spares_the_others(read, row, problem):
    *good, bad = read(CLEAN + row)
    assert problem in bad.problem and bad.line == 4 and not any(row.problem for row in good)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,sede\na,1", "did you mean 'seed'"),
        ("prompt,seed,Seed\na,1,2", "appears twice"),
        ("a car,1\n", "no header"),
        ("prompt,seed\n", "no rows"),
        ('"prompt,seed\na,1\n', "line 1 cannot be read"),
        (b"PK\x03\x04", "workbook"),
        ("prompt\n\u043c\u0430\u0448\u0438\u043d\u0430".encode("cp1251"), "--encoding"),
        ("prompt\n" + "a\n" * 100_001, "100,000 rows"),
        ("prompt\ncafé\n".encode() + "café\n".encode("cp1252"), "line 3 is not valid UTF-8"),
        ("prompt\na car".encode("utf-16")[:-1], "--encoding"),
        (b"prompt\n\x81", "--encoding"),
    ],
    ids=range(11),
)
def test_a_table_that_cannot_be_trusted_is_refused(read, content, message):
    with pytest.raises(vg.RequestError, match=message):
        read(content)


def test_labels_and_encodings_can_be_named(read):
    (row,) = read(
        "prompt,Seconds,id\n\u043c\u0438\u0440,train,../x".encode("cp1251"), labels=["seconds"], encoding="cp1251"
    )
    assert (row.fields["prompt"], row.labels) == ("\u043c\u0438\u0440", {"seconds": "train", "id": "../x"})
    assert row.file_name("mp4") == f"x-{row.key}.mp4"


def test_windows_1252_is_read_with_a_warning_and_unicode_without(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes("prompt\na café".encode("cp1252"))
    parsed = read_table(path)
    assert parsed.records[0].cells == {"prompt": "a café"}
    assert "If 'café' is wrong" in parsed.warnings[0]
    for encoding in ("utf-8", "utf-16", "utf-16-be", "utf-32"):
        path.write_bytes("prompt\n🚗🚗".encode(encoding))
        parsed = read_table(path)
        assert (parsed.records[0].cells, parsed.warnings) == ({"prompt": "🚗🚗"}, [])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("7", "must be a JSON object"),
        ('{"prompt": "a", "Prompt": "b"}', "same column"),
        ('{"prompt": 7}', "prompt: it must be text"),
        ('{"prompt": "a", "use_guardrails": "maybe"}', "neither true nor false"),
        ('{"prompt": "a", "use_guardrails": true, "extra_params": {"use_guardrails": false}}', "another value"),
        ('{"prompt": "a", "extra_params": {"use_guardrail": false}}', "use_guardrail"),
        ('{"prompt": "a", "image": "frames/a.png", "input_reference": "frames/a.png"}', "more than one image"),
        ('{"prompt": "a", "image": "frames/a.png", "format": "PNG"}', "asks for a still"),
        ("{broken", "not valid JSON at column 2"),
    ],
)
def test_a_bad_json_row_names_its_cause(read, line, problem):
    (row,) = read(line, "table.jsonl")
    assert problem in row.problem


def test_sizes_grouped_seeds_and_negative_prompts_are_read(read, tmp_path):
    (tmp_path / "negative.txt").write_text("blur\n")
    (row,) = read("prompt;size;seed;negative_prompt\na car;96 \xd7 64;1.234.567;negative.txt")
    assert row.fields == {
        "prompt": "a car",
        "size": "96x64",
        "seed": 1234567,
        "negative_prompt": "blur",
        "format": "mp4",
    }
    (row,) = read('{"prompt": "a car", "negative_prompt": "", "size": ""}')
    assert row.fields["negative_prompt"] == "" and "size" not in row.fields


def test_a_label_must_be_a_column(read):
    with pytest.raises(vg.RequestError, match="no row has a value under 'sead'; did you mean 'seed'"):
        read(CLEAN, labels=["sead"])


def test_an_image_that_changes_during_a_run_is_noticed(read, tmp_path):
    row, _ = read(CLEAN)
    (tmp_path / "frames/a.png").write_bytes(b"another")
    with pytest.raises(vg.RequestError, match="has changed since the table was read"):
        row.with_inputs_in(tmp_path / "out")


def test_every_unknown_column_is_named_at_once(read):
    with pytest.raises(vg.RequestError) as refusal:
        read("prompt,sede,Weather,driver's\na car,1,rain,x")
    assert "'sede'; did you mean 'seed'" in str(refusal.value)
    flags = str(refusal.value).partition(" pass ")[2].partition(". In Python")[0]
    assert shlex.split(flags) == ["--label", "sede", "--label", "weather", "--label", "driver's"]


def test_a_very_long_cell_is_read_and_the_csv_module_is_left_as_it_was(read):
    limit = csv.field_size_limit()
    long, short = read(f'prompt,note\na car,"{"é" * 300_000}"\na robot,x', labels=["note"])
    assert (len(long.labels["note"]), long.problem, short.line) == (300_000, None, 3)
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("odd", ['"Stop" says the sign', '"Stop, says the sign', '"'])
@pytest.mark.parametrize("later", ["a robot", 'a wheel of 12"', 'a "big" truck'])
def test_an_unquoted_tsv_cell_may_start_with_a_quote(read, odd, later):
    rows = read(f'prompt\tseed\n{odd}\t1\n{later}\t2\n"two\nlines"\t3\nlast\t4', "table.tsv")
    found = [(row.line, row.fields["prompt"], row.fields["seed"]) for row in rows]
    assert found == [(2, odd, 1), (3, later, 2), (4, "two\nlines", 3), (6, "last", 4)]


@pytest.mark.parametrize("columns", [("prompt", "seed"), ("seed", "prompt")])
@pytest.mark.parametrize("prompt", [json.dumps({"a": 1, "b": "x"}, indent="\t"), "A car.\n\tIt turns."])
def test_a_rightly_quoted_tsv_cell_may_hold_tabs_and_lines(read, columns, prompt):
    writer = csv.DictWriter(text := io.StringIO(), columns, delimiter="\t")
    writer.writeheader()
    writer.writerow({"prompt": prompt, "seed": 1})
    assert [row.fields["prompt"] for row in read(text.getvalue(), "table.tsv")] == [prompt]


def test_broken_quotes_in_a_csv_cost_their_own_row_and_no_piece_of_it_is_made(read):
    rows = read('prompt,seed\n"a car,1\na robot,2\n"a, truck",3\n"one\ntwo\nthe "end",4\nlast,5')
    assert [(row.line, row.fields["prompt"]) for row in rows if not row.problem][:2] == [
        (3, "a robot"),
        (4, "a, truck"),
    ]
    assert "must end with one" in rows[0].problem and "part of the cell on line 5" in rows[4].problem
    assert rows[-1].fields["seed"] == 5


@pytest.mark.parametrize(
    ("name", "start", "row", "encoding"),
    [
        ("t.csv", "prompt,seed\n", "a car,1\r\n", "utf-8-sig"),
        ("t.txt", "prompt\tseed\n", "a car\t1\n", "utf-16"),
        ("t.jsonl", "", '{"prompt": "a"}\n', "utf-8"),
    ],
)
def test_too_many_rows_are_refused_before_the_table_is_held(tmp_path, monkeypatch, name, start, row, encoding):
    monkeypatch.setattr(table, "MAX_ROWS", 100)
    (tmp_path / name).write_bytes((start + row * 500_000).encode(encoding))
    tracemalloc.start()
    try:
        with pytest.raises(vg.RequestError, match="more than the limit of 100 rows"):
            read_table(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 10
    finally:
        tracemalloc.stop()


def test_the_limit_counts_rows_and_not_lines(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 3)
    assert len(read("prompt,seed\n" + '"a\nb\nc",1\n\n\n' * 3)) == 3
    assert len(read(json.dumps([{"prompt": "a", "labels": {"x": [1, 2, 3, 4]}}] * 3, indent=1), "t.json")) == 3
    with pytest.raises(vg.RequestError, match="limit of 3 rows"):
        read('[{"prompt": "a"}, 2, 3, 4, and it goes on', "t.json")
