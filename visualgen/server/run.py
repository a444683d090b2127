"""Binds the port and opens the storage, then serves until a signal arrives or the model fails to load."""

import contextlib
import errno
import ipaddress
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn

from visualgen.errors import ServerError
from visualgen.request.service import Service
from visualgen.server.settings import Settings
from visualgen.server.storage import Storage
from visualgen.server.supervisor import Supervisor
from visualgen.server.worker import EngineFactory, StorageError, load_runner

log = logging.getLogger(__name__)

CLEAN_UP_INTERVAL_SECONDS = 60
CLEAN_UP_PAUSE_SECONDS = 0.01  # between batches, so that requests get their turn at the database
STORAGE_CHECK_SECONDS = 1
LAST_REPLIES_SECONDS = 2
KEEP_ALIVE_SECONDS = 75  # longer than proxies keep an idle connection, or they would send on one that is closing


def run_server(
    service: Service, settings: Settings, *, tied_to_stdin: bool = False, load: EngineFactory = load_runner
) -> None:
    """Serve until SIGINT or SIGTERM, or raise if no worker can load the model. The worker calls `load`."""
    with listen(settings.host, settings.port) as listener, open_storage(settings) as storage:
        # FastAPI is slow to import, and the refusal of a busy port should not wait for it.
        from visualgen.server.app import create_app
        from visualgen.server.serving import Serving
        from visualgen.server.shutdown import DrainingServer

        supervisor = Supervisor(
            service, load, on_failure=lambda: server.stop_now(), stall_seconds=settings.stall_seconds
        )
        serving = Serving(service, settings, supervisor, storage)
        address, port, *_ = listener.getsockname()
        loopback = ipaddress.ip_address(address).is_loopback
        config = uvicorn.Config(
            create_app(serving, loopback=loopback),
            log_config=None,
            access_log=False,
            proxy_headers=False,  # the app runs uvicorn's code for them itself, in proxies.py
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_REPLIES_SECONDS,
        )
        server = DrainingServer(config, serving)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)

        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Listening on http://%s:%d", host, port)
        if not loopback and not settings.api_key:
            log.warning("Anyone who can reach %s can use the model, and read and delete jobs: set --api_key", address)
        if settings.storage_folder():
            log.info("Keeping results in %s for %g hours", storage.folder, settings.retention_hours)
        else:
            log.info("Keeping results in %s until the server stops", storage.folder)

        serving.jobs.resume()
        supervisor.start()
        try:
            if tied_to_stdin:
                threading.Thread(target=call_when_stdin_closes, args=(server.stop_now,), daemon=True).start()
            interval = min(CLEAN_UP_INTERVAL_SECONDS, settings.retention_seconds)
            with cleaning_in_background(serving.jobs.clean_up, interval), watching_in_background(storage):
                server.run([listener])
        finally:
            supervisor.stop()
    if supervisor.failure:
        raise supervisor.failure
    log.info("Stopped")


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ServerError(
                f"port {port} on {host} is already in use: stop what holds it, or pass another --port"
            ) from None
        raise ServerError(f"cannot listen on {host}, port {port}: {error.strerror or error}") from None
    # Without it, each reply on a kept-alive connection waits 40 ms between its header and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def open_storage(settings: Settings) -> Iterator[Storage]:
    """Open the settings' storage, or a temporary one if they have none."""
    with contextlib.ExitStack() as stack:
        folder = settings.storage_folder()
        if folder is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="visualgen-")))
        storage = Storage(folder)
        stack.callback(storage.close)
        yield storage


def call_when_stdin_closes(stop: Callable[[], None]) -> None:
    """Stop the server at the end of its input. `vg.serve` holds the other end, so it goes when a kernel dies."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    stop()


def watching_in_background(storage: Storage) -> contextlib.AbstractContextManager[None]:
    """Keep the storage in place, so that waiting jobs are saved and /health knows, even while no request comes."""

    def check() -> bool:
        with contextlib.suppress(StorageError):  # it has been logged, once
            storage.keep_in_place()
        return False

    return cleaning_in_background(check, STORAGE_CHECK_SECONDS)


@contextlib.contextmanager
def cleaning_in_background(clean_up: Callable[[], bool], interval: float) -> Iterator[None]:
    """Call `clean_up` from a thread: at once for as long as it returns True, and otherwise every `interval` seconds."""
    stopped = threading.Event()

    def keep_cleaning() -> None:
        pause = CLEAN_UP_PAUSE_SECONDS
        while not stopped.wait(pause):
            try:
                has_more = clean_up()
            except StorageError as error:
                has_more = False
                log.warning("Expired results were not removed: %s", error)
            pause = CLEAN_UP_PAUSE_SECONDS if has_more else interval

    thread = threading.Thread(target=keep_cleaning, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
