"""What a batch prints, and what its page says."""

import html
import json
import os
import pty
import subprocess
import sys
import termios

import visualgen as vg
from tests.dataset.fast_server import FastServer
from tests.helpers import run_cli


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


def test_a_terminal_gets_a_live_bar(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    try:
        with FastServer() as server:
            code = f"import visualgen as vg; vg.batch(['a car', 'a robot'], 'out', url={server.url!r})"
            subprocess.run([sys.executable, "-c", code], stderr=theirs, cwd=tmp_path, check=True)
        shown = os.read(ours, 1 << 16).decode()
    finally:
        os.close(ours)
        os.close(theirs)
    assert "\rMaking:" in shown and "0/2" in shown


def test_a_users_text_cannot_drive_the_terminal(tmp_path, capsys):
    with FastServer() as server:
        vg.batch([{"prompt": "a car", "image": "\x1b[2Jgone.png"}], tmp_path, url=server.url)
    said = capsys.readouterr()
    assert "\\x1b[2Jgone.png" in said.out + said.err and "\x1b" not in said.out + said.err
