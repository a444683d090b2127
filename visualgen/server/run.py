"""Binds the port, then serves until a signal arrives or the model fails to load."""

import contextlib
import errno
import ipaddress
import logging
import os
import re
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import uvicorn

from visualgen.errors import ServerError
from visualgen.request.service import Service
from visualgen.server.database import Database, StorageError
from visualgen.server.settings import Settings
from visualgen.server.supervisor import Supervisor
from visualgen.server.worker import Load, load_runner

log = logging.getLogger(__name__)

TIDY_SECONDS = 60
POLLING = re.compile(
    r'"GET (/health \S+|/(metrics|v1/videos/\w+) \S+" 200)'
)  # these would drown out the rest of the log


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ServerError(
                f"port {port} on {host} is already in use: stop what holds it, or pass another --port"
            ) from None
        raise ServerError(f"cannot listen on {host}, port {port}: {error.strerror or error}") from None
    # Without it, each reply on a kept-alive connection waits 40 ms between its header and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def stop_when_stdin_closes() -> None:
    """`vg.serve` holds the other end, so a notebook kernel that dies takes its server along."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    signal.raise_signal(signal.SIGTERM)


class Server(uvicorn.Server):
    supervisor: Supervisor

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Waiting requests get a 503 at once, as a clip can take minutes. Jobs stay on disk."""
        self.supervisor.stop(wait=False)
        self.should_exit = True


def keep_tidy(tidy: Callable[[], bool], seconds: float, stopped: threading.Event) -> None:
    more = True
    while not stopped.wait(0.01 if more else seconds):
        try:
            more = tidy()
        except StorageError as error:
            more = False
            log.warning("Expired results were not removed: %s", error)


def run_server(service: Service, settings: Settings, *, tied_to_stdin: bool = False, load: Load = load_runner) -> None:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, settings.port))
        folder = settings.storage_folder() or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="visualgen-"))
        )
        database = stack.enter_context(contextlib.closing(Database(folder)))
        # FastAPI is slow to import, and a busy port should not wait.
        from visualgen.server.app import create_app
        from visualgen.server.desk import Desk

        supervisor = Supervisor(service, load, on_failure=lambda: signal.raise_signal(signal.SIGTERM))
        desk, (address, port, *_) = Desk(service, settings, supervisor, database), listener.getsockname()
        loopback = ipaddress.ip_address(address).is_loopback
        server = Server(
            uvicorn.Config(create_app(desk, loopback=loopback), log_config=None, timeout_graceful_shutdown=2)
        )
        server.supervisor = supervisor
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
        logging.getLogger("uvicorn.access").addFilter(lambda record: not POLLING.search(record.getMessage()))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        log.info("Listening on http://%s:%d", f"[{settings.host}]" if ":" in settings.host else settings.host, port)
        if not loopback and not settings.api_key:
            log.warning("Anyone who can reach %s can use the model, and read and delete jobs: set --api_key", address)
        lasting = f"for {settings.retention_hours:g} hours" if settings.storage_folder() else "until the server stops"
        log.info("Keeping results in %s %s", database.folder, lasting)

        desk.jobs.resume()
        supervisor.start()
        stack.callback(supervisor.stop)
        stopped, seconds = threading.Event(), min(TIDY_SECONDS, 3600 * settings.retention_hours)
        (tidier := threading.Thread(target=keep_tidy, args=(desk.jobs.tidy, seconds, stopped), daemon=True)).start()
        stack.callback(tidier.join)
        stack.callback(stopped.set)
        if tied_to_stdin:
            threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
        server.run([listener])
    if supervisor.failure:
        raise supervisor.failure
    log.info("Stopped")
