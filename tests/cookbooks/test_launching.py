"""The two ways in which readers start the notebooks: `make lab`, and nbconvert in their CI."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import requests

from tests.cookbooks.kernel import NOTEBOOKS
from tests.helpers import ROOT, wait_until
from tests.installing import run

pytestmark = pytest.mark.slow


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def test_make_lab_serves_the_notebooks_even_as_root(tmp_path):
    if not (ROOT / ".venv/bin/jupyter-lab").exists():
        pytest.skip("make lab would have to install JupyterLab")
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path) for name in ("CONFIG", "RUNTIME")}
    command = ["make", "-o", ".venv/installed", "lab", "LAB_FLAGS=--no-browser --ip 127.0.0.1 --port 0"]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | folders, start_new_session=True) as lab:
        try:
            wait_until(lambda: lab.poll() is not None or list(tmp_path.glob("jpserver-*-open.html")))
            assert lab.poll() is None
            (about,) = (json.loads(path.read_text()) for path in tmp_path.glob("jpserver-*.json"))
            wait_until(lambda: is_listening(about["port"]))  # Jupyter writes those files before it opens the port
            listing = requests.get(f"{about['url']}api/contents/cookbooks", {"token": about["token"]}, timeout=60)
            assert NOTEBOOKS["01"].name in listing.text
        finally:
            if lab.poll() is None:
                os.killpg(lab.pid, signal.SIGTERM)


def test_nbconvert_runs_a_notebook_that_init_wrote(tmp_path):
    run(sys.executable, "-m", "visualgen", "init", cwd=tmp_path)
    name = NOTEBOOKS["01"].name
    flags = ["--execute", "--to", "notebook", "--output-dir", "outputs"]
    run(sys.executable, "-m", "jupyter", "nbconvert", *flags, f"cookbooks/{name}", cwd=tmp_path)
    assert "image/png" in (tmp_path / "outputs" / name).read_text()
