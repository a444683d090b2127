"""Whatever a command repeats of its arguments and files is short, and cannot drive the terminal."""

import json
import sys
from pathlib import Path

import pytest

from visualgen.cli import main
from visualgen.errors import LONGEST_MESSAGE, quote, shorten

CONTROLS = "\x1b]0;title\x07\x9b[/b]"
TEXT = CONTROLS + "k" * 20_000
PATH = CONTROLS + ("k" * 200 + "/") * 15 + "a"
FILES = {
    "prompt.txt": "a red car",
    f"{CONTROLS.replace('/', '')}.txt": "a red car",
    "key.yaml": f"? {json.dumps(TEXT)}\n: 1",
    "keys.yaml": "pipeline_config:\n" + "".join(f"  {'k' * 30}{number}: 1\n" for number in range(200)),
    "alias.yaml": f"a: *{'k' * 20_000}",
    "float.yaml": f"a: !!float {'k' * 20_000}",
    "keys.json": json.dumps({"prompt": "a car"} | {f"kkk{number}": 1 for number in range(2000)}),
    "video.json": json.dumps({"prompt": "a car", "video_path": "a\0.mp4"}),
    "table.csv": f"prompt,{TEXT}\na,1",
}
COMMANDS = [
    ([TEXT], "No such command"),
    ([f"--{TEXT}"], "No such option"),
    (["init", "a", TEXT], "unexpected extra argument"),
    (["generate", "a car", "-o", "a.png", "--seed", TEXT], "--seed"),
    (["generate", "a car", "-o", "a.png", "--size", TEXT], "WIDTHxHEIGHT"),
    (["generate", "a car", "-o", PATH], "needs a suffix"),
    (["generate", f"{PATH}.txt", "-o", "a.png"], "there is no file"),
    (["generate", "--replay", PATH, "-o", "a.png"], "there is no file"),
    (["generate", "video.json", "--model", "pocket-omni", "-o", "a.mp4"], "null byte"),
    (["check", "--model", TEXT], "File name too long"),
    (["check", "--model", PATH], "is not a model"),
    (["check", "prompt.txt", "--blocklist", PATH], "there is no folder"),
    (["check", f"{CONTROLS.replace('/', '')}.txt"], "\\x1b]0;title"),
    (["check", "key.yaml"], "unknown key"),
    (["check", "keys.yaml", "--model", "pocket"], "and 180 more"),
    (["check", "alias.yaml"], "undefined alias"),
    (["check", "float.yaml"], "could not convert"),
    (["check", "keys.json"], "and 1,990 more"),
    (["batch", "table.csv", "--model", "pocket", "--out", "set", "--check"], "unknown column"),
    (["batch", "table.csv", "--model", "pocket", "--out", "set", "--check", "--encoding", TEXT], "unknown encoding"),
    (["export", PATH, "--out", "export"], "not a data set's folder"),
    (["compare", "default", f"{PATH}.yaml", "--model", "pocket"], "there is no file"),
    (["tune", "pocket", "--prompt", "a car", "-o", "a.yaml", "--gpu", TEXT], "unknown GPU"),
    (["upsample", "a car", "-o", TEXT], "must end in"),
    (["bench", "--size", TEXT], "WIDTHxHEIGHT"),
    (["doctor", "-o", TEXT], "must end in"),
]


@pytest.mark.parametrize(("arguments", "cause"), COMMANDS, ids=range(len(COMMANDS)))
def test_a_command_repeats_little_and_escapes_it(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "argv", ["visualgen", *arguments])
    with pytest.raises(SystemExit) as ending:
        main()
    printed = "".join(capsys.readouterr()) + str(ending.value.code)
    assert cause in " ".join(printed.replace("│", "").split())
    assert printed.count("k") < 1100
    assert "\x07" not in printed and "\x9b" not in printed and "\x1b]" not in printed  # typer may add colours


def test_shorten_keeps_both_ends_and_the_line_breaks():
    assert shorten("a\x1b[2J\r\nb é") == "a\\x1b[2J\\r\nb é"
    short = shorten("the start" + "\0" * 10_000_000 + "the cause")
    assert short.startswith("the start\\x00") and short.endswith("\\x00the cause")
    assert len(short) <= LONGEST_MESSAGE and shorten(short) == short


def test_quote_is_short_for_any_value():
    for value in (10**5000, b"\0" * 100_000, [[["k" * 100] * 9] * 9] * 9):
        assert len(quote(value)) <= 300
