"""One server around the stub model, shared by every test that needs no flags or storage of its own."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.helpers import FIRST_FRAME, wait_until
from tests.server.stub import Gate, Process


class SharedServer(Process):
    """Its `new_logs`, `files` and `counts` leave out what earlier tests did."""

    def start(self, wait=True):
        self._log_start = 0
        self._old_counts = {}
        return super().start(wait)

    def begin_test(self):
        """Undo what the last test left, even if it failed midway."""
        if self.process.poll() is not None:
            self.start()
        for job in self.client.jobs():
            job.cancel()
        wait_until(self._is_idle)
        self._log_start = len(self.logs)
        self._old_counts = self.metrics()
        self._old_files = super().files()

    def _is_idle(self):
        metrics = self.metrics()
        return metrics["ready"] and not metrics["running"] and not metrics["waiting"]

    @property
    def new_logs(self):
        return self.logs[self._log_start :]

    def files(self):
        return [name for name in super().files() if name not in self._old_files]

    def counts(self, name):
        """Return how much a counter of /metrics has grown: one number, or one for each status."""
        now = self.metrics()[name]
        if not isinstance(now, dict):
            return now - self._old_counts.get(name, 0)
        before = self._old_counts.get(name, {})
        return {status: count - before.get(status, 0) for status, count in now.items()}


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A `folder` with open/car.png and open-not/car.png, the `url` that serves it, and the paths `asked` for."""
    folder = tmp_path_factory.mktemp("site")
    for name in ("open", "open-not"):
        (folder / name / "inner").mkdir(parents=True)
        shutil.copy(FIRST_FRAME, folder / name / "car.png")
    (folder / "open/link.png").symlink_to(folder / "open-not/car.png")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as files:
        threading.Thread(target=files.serve_forever, args=(0.05,), daemon=True).start()
        yield SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{files.server_port}", asked=asked)
        files.shutdown()


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, site):
    flags = ("--max_queue", 4, "--allow_path", site.folder / "open", "--allow_url", f"{site.url}/open")
    with SharedServer(tmp_path_factory.mktemp("storage"), *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The shared server, idle and without jobs. A test may stop it and start it again."""
    shared_server.begin_test()
    return shared_server


@pytest.fixture
def denoising(tmp_path):
    gate = Gate("hold", tmp_path / "denoising")
    yield gate
    gate.open()


@pytest.fixture
def encoding(tmp_path):
    gate = Gate("encoding", tmp_path / "encoding")
    yield gate
    gate.open()
