"""Binds the port and opens the storage, then serves until a signal arrives or the model fails to load."""

import contextlib
import errno
import ipaddress
import logging
import os
import select
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from visualgen.errors import ServerError
from visualgen.request.service import Service
from visualgen.server.settings import Settings
from visualgen.server.storage import Storage
from visualgen.server.supervisor import Supervisor
from visualgen.server.worker import STOP_SIGNALS, EngineFactory, StorageError, load_runner

if TYPE_CHECKING:
    from visualgen.server.jobs import JobManager

log = logging.getLogger(__name__)

CLEAN_UP_INTERVAL_SECONDS = 60
CLEAN_UP_PAUSE_SECONDS = 0.01  # between batches, so that requests get their turn at the database
STORAGE_CHECK_SECONDS = 1
OWNER_CHECK_SECONDS = 0.5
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
            timeout_graceful_shutdown=1,
        )
        server = DrainingServer(config, serving)
        for number in STOP_SIGNALS:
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
                threading.Thread(target=call_when_owner_ends, args=(server.stop_now,), daemon=True).start()
            interval = min(CLEAN_UP_INTERVAL_SECONDS, settings.retention_seconds)
            with (
                repeating_in_background(partial(clean_up, serving.jobs), interval),
                repeating_in_background(partial(check_storage, storage), STORAGE_CHECK_SECONDS),
            ):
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


def call_when_owner_ends(stop: Callable[[], None]) -> None:
    """Stop the server at the end of its input, whose other end `vg.serve` holds, or when its parent has gone.

    The first alone is not enough, as a fork of a dead kernel, such as a DataLoader's worker, holds that end too.
    """
    owner = os.getppid()
    while os.getppid() == owner:
        is_readable, _, _ = select.select([sys.stdin], [], [], OWNER_CHECK_SECONDS)
        if is_readable and not os.read(sys.stdin.fileno(), 4096):
            break
    stop()


def clean_up(jobs: "JobManager") -> bool:
    """Remove some expired results, and return whether there may be more."""
    try:
        return jobs.clean_up()
    except StorageError as error:
        log.warning("Expired results were not removed: %s", error)
        return False


def check_storage(storage: Storage) -> None:
    """Keep the storage in place, so that waiting jobs are saved and /health knows, even while no request comes."""
    with contextlib.suppress(StorageError):  # it has been logged, once
        storage.keep_in_place()


@contextlib.contextmanager
def repeating_in_background(chore: Callable[[], bool | None], interval: float) -> Iterator[None]:
    """Call `chore` from a thread: at once for as long as it returns True, and otherwise every `interval` seconds."""
    stopped = threading.Event()

    def repeat() -> None:
        pause = CLEAN_UP_PAUSE_SECONDS
        while not stopped.wait(pause):
            pause = CLEAN_UP_PAUSE_SECONDS if chore() else interval

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
