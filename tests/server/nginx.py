"""A real nginx on loopback, which needs no root and writes only to its own folder."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.helpers import ROOT, wait_until
from tests.pages import read_page

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
TEMPORARY_FOLDERS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")

needs_nginx = pytest.mark.skipif(not NGINX, reason="needs nginx")


def location_from_the_guide(upstream_port):
    (block,) = [text for text, language in read_page(ROOT / "docs/guides/proxy.md").blocks if language == "nginx"]
    return block.replace("127.0.0.1:8000", f"127.0.0.1:{upstream_port}")


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_nginx(folder, locations):
    """Serve these `location` blocks, and yield the port. Each request's id goes to access.log in the folder."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    temporary = "".join(f"{name}_temp_path {name};" for name in TEMPORARY_FOLDERS)
    logging = "log_format ids $request_id; access_log access.log ids;"
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log error.log; events {}\n"
        f"http {{ {temporary} {logging} server {{ listen 127.0.0.1:{port};\n{locations}\n}} }}"
    )
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or accepts_connections(port))
            assert process.poll() is None, "nginx did not start"
            yield port
        finally:
            process.terminate()
