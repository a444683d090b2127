import json

import numpy as np
import pytest
import torch

from visualgen import RequestError
from visualgen.request.action_rows import read_actions

ROWS = [[0.5, -1.0, 2.0], [0.25, 0.0, -0.125]]


class Frame:
    """The part of a pandas DataFrame that is read."""

    def __init__(self, **columns):
        self.columns = columns

    def to_dict(self, orient):
        return self.columns


@pytest.mark.parametrize(
    "source",
    [
        ROWS,
        [ROWS],
        [np.array(row) for row in ROWS],
        np.array(ROWS, np.float16),
        torch.tensor(ROWS, dtype=torch.bfloat16, requires_grad=True),
        Frame(timestamp=[0.0, 0.1], x=[0.5, 0.25], y=[-1, 0], z=[2, -0.125]),
        Frame(episode_index=[3, 3], action=list(np.array(ROWS))),
        {"actions": ROWS, "fps": 10},
        [dict(zip("xyz", row, strict=True)) for row in ROWS],
    ],
)
def test_what_python_holds(source):
    assert read_actions(source).tolist() == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.JSON", json.dumps({"action": ROWS})),
        ("a.csv", "0.5,-1,2\n.25,0,-1.25e-1"),
        ("a.csv", "Run 7\r\n\r\ntime;x;y;z;\r\n0;0,5;-1;2;\r\n0,1;0,25;0;-0,125;\r\n;;;;\r\n"),
        ("a.csv", "0,1,2\n0.5,-1.0,2.0\n0.25,0.0,-0.125\n"),  # pandas, with index=False
        ("a.csv", ",0,1,2\n0,0.5,-1.0,2.0\n1,0.25,0.0,-0.125\n"),
        ("a.csv", 'x,y,z\n"0,5",-1,2\nx,y,z\n"0,25",0,"-0,125"\n'),
        ("a.tsv", "Time (s)\tx\ty\tz\ns\tm\t\tm\n0\t0.5\t-1\t2\n1\t0.25\t0\t-0.125\n"),
        ("a.txt", "# x y z\n5.0e-01 -1.0e+00  2.0e+00\n2.5e-01 0.0e+00 -1.25e-01\n"),  # numpy's savetxt
        ("a.txt", "# a run\n# timestamp x y z\n0 0.5 -1 2\n1 0.25 0 -0.125\n"),
        ("a.txt", "# timestamp,x,y,z\n0 0.5 -1 2\n1 0.25 0 -0.125\n"),
        ("a.csv", "episode_index,frame_index,x,y,z,task_index\n4,0,0.5,-1,2,9\n4,1,0.25,0,-0.125,9\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_actions(tmp_path / name).tolist() == ROWS


def test_a_row_that_counts_is_kept_under_a_header(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n0,1\n1,0\n0,1\n")
    assert read_actions(tmp_path / "a.csv").tolist() == [[0, 1], [1, 0], [0, 1]]


def test_npy_files(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.asfortranarray(ROWS, ">f4"))
    assert read_actions(str(path)).tolist() == ROWS
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(RequestError, match=r"actions: a\.npy: it is not a whole"):
        read_actions(path)
    np.save(path, np.array([{}]))
    with pytest.raises(RequestError, match="allow_pickle"):
        read_actions(path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no values"),
        (None, "only numbers"),
        ([[1, 2], [3]], "row 1 has 1 values, but row 0 has 2"),
        ([[1, "2"]], "only numbers .got '2'"),
        ([[1, 2], [3, float("nan")]], "row 1 has nan in channel 1"),
        (np.zeros((2, 3, 9)), "one row for each step"),
        (np.zeros((100_001, 1)), "limit of 100,000"),
        (Frame(episode_index=[3, 4], action=ROWS), "holds 2 episodes"),
        ("absent.safetensors", "cannot be read"),
        ({"fps": 10}, "needs the key 'action'"),
        ("steps.parquet", r"must be \.json, \.npy or \.csv"),
    ],
)
def test_mistakes(source, message):
    with pytest.raises(RequestError, match=message):
        read_actions(source)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n", "no row of numbers"),
        ("x,y,z\n1,,2\n", "line 2: an empty cell"),
        ("x,y,z\n1,2,\n3,4,\n", "line 2 has 2 values, but the header has 3"),
        ("1,2\n3,#N/A\n", "line 2: '#N/A' is not a number"),
        ("1,2\n#DIV/0!,4\n", "line 2: '#DIV/0!' is not a number"),
        ("x,y\n1,2\n,\n3,4\n", "line 3 has only empty cells"),
        (",\n1,2\n", "line 1 has only empty cells"),
        ("1\t2\n\t\n3\t4\n", "line 2 has only empty cells"),
        ("x,y\nNA,NA\n1,2\n", "line 2: 'NA' is not a number"),
        ("#N/A,#N/A\n1,2\n", "line 1: '#N/A' is not a number"),
        ("0,1\n1,0\n0,-1\n-1,0\n", "line 1 could be an action"),
        ("episode_index,x\n0,1\n1,1\n", "holds 2 episodes"),
        ("1,2\n3,4,5\n", "line 2 has 3 values"),
    ],
)
def test_mistakes_in_a_table(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(RequestError, match=message):
        read_actions(tmp_path / "a.csv")
