"""Binds the port, then serves until a signal arrives or the model fails to load."""

import errno
import logging
import os
import signal
import socket
import sys
import threading
from types import FrameType

import uvicorn

from visualgen.errors import ServerError
from visualgen.request.service import Service
from visualgen.server.supervisor import Supervisor

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ServerError(
                f"port {port} on {host} is already in use: stop what holds it, or pass another --port"
            ) from None
        raise ServerError(f"cannot listen on {host}, port {port}: {error.strerror or error}") from None


def stop_when_stdin_closes() -> None:
    """`vg.serve` holds the other end, so a notebook kernel that dies takes its server along."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    signal.raise_signal(signal.SIGTERM)


class Server(uvicorn.Server):
    supervisor: Supervisor

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Waiting requests get a 503 at once, as a clip can take minutes."""
        self.supervisor.stop(wait=False)
        self.should_exit = True


def run_server(service: Service, host: str, port: int, *, tied_to_stdin: bool = False) -> None:
    with listen(host, port) as listener:
        supervisor = Supervisor(service, on_failure=lambda: signal.raise_signal(signal.SIGTERM))
        from visualgen.server.app import create_app  # FastAPI is slow to import, and a busy port should not wait

        server = Server(uvicorn.Config(create_app(service, supervisor), log_config=None, timeout_graceful_shutdown=2))
        server.supervisor = supervisor
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
        logging.getLogger("uvicorn.access").addFilter(lambda record: "GET /health " not in record.getMessage())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        supervisor.start()
        if tied_to_stdin:
            threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
        try:
            server.run([listener])
        finally:
            supervisor.stop()
    if supervisor.failure:
        raise supervisor.failure
    log.info("Stopped")
