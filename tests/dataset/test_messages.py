"""What a batch prints, and what its page says."""

import html
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.helpers import run_cli
from visualgen.dataset.dispatch import Dispatcher

BAR = "from visualgen.cli.common import progress_bar; print(progress_bar().console.is_terminal)"


def test_a_blocked_negative_prompt_is_explained_in_plain_text_though_colour_is_forced(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as ipykernel sets them
    monkeypatch.setenv("CLICOLOR_FORCE", "1")
    (tmp_path / "table.csv").write_text('prompt,negative_prompt\na car,"nsfw, nude"\n')
    result = run_cli("batch", "table.csv", "--out", "out", cwd=tmp_path)
    assert result.returncode == 1
    assert "\x1b" not in result.stdout + result.stderr
    entry = json.loads((tmp_path / "out/manifest.jsonl").read_text())
    page = html.unescape((tmp_path / "out/index.html").read_text())
    for text in (result.stderr, entry["error"], page):
        assert "category 'sexual-content'" in text
        assert "simply drop the refused words" in text


def test_a_real_terminal_still_gets_a_live_bar():
    ours, theirs = pty.openpty()
    try:
        answer = subprocess.check_output([sys.executable, "-c", BAR], stderr=theirs, text=True)
    finally:
        os.close(ours)
        os.close(theirs)
    assert answer.strip() == "True"


def test_the_bar_gets_a_row_that_finished_just_before_ctrl_c(monkeypatch):
    dispatch = Dispatcher(["a row", "another"], None, {}, 1, print)

    def finish_one_and_interrupt(*arguments):
        dispatch._count_row()
        raise KeyboardInterrupt

    monkeypatch.setattr("visualgen.dataset.dispatch.wait", finish_one_and_interrupt)
    rows_left = []
    with pytest.raises(KeyboardInterrupt):
        dispatch.run([], rows_left.append, print)
    assert rows_left == [1]
