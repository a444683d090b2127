import json
import signal
from functools import partial

import pytest
from typer.testing import CliRunner

import visualgen as vg
from tests.dataset.fast_server import FastServer
from visualgen.cli import app


@pytest.fixture
def fast(tmp_path, monkeypatch):
    """A stand-in server, with the test in an empty folder."""
    monkeypatch.chdir(tmp_path)
    with FastServer() as server:
        yield server


@pytest.fixture
def make(fast):
    """`vg.batch` into the folder `out`, on the stand-in."""
    return partial(vg.batch, out="out", url=fast.url)


@pytest.fixture
def command(fast):
    """`visualgen batch` into that folder, in this process. An error of ours is in the result's `exception`."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    yield lambda *arguments: CliRunner().invoke(app, ["batch", "--out", "out", f"--url={fast.url}", *arguments])
    signal.signal(signal.SIGTERM, on_sigterm)


@pytest.fixture
def lines(tmp_path):
    """Read the manifest in `out` as strict JSON, with no code of ours."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def read(name="out/manifest.jsonl"):
        return [json.loads(line, parse_constant=refuse) for line in (tmp_path / name).read_text().splitlines()]

    return read
