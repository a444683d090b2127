"""How a server stops. The first signal drains it, and the second stops it at once.

While it drains, it takes no new work and starts no job, but it finishes whatever a caller is waiting for.
"""

import asyncio
import logging
import math
import socket
import time
from types import FrameType
from typing import NamedTuple

import uvicorn

from visualgen.server.serving import Serving

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
LAST_REPLIES_SECONDS = 2  # for the 503s of requests that are cut off
MAX_PAUSED_SECONDS = 10  # of a download, as when a video is paused. The port is closed meanwhile, and the storage held


class Sending(NamedTuple):
    unsent_bytes: int
    since: float


class DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, serving: Serving) -> None:
        super().__init__(config)
        self._serving = serving
        self._deadline = math.inf  # of the drain
        self._has_announced = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Take a signal. A handler must take no lock, so this only sets flags, and `on_tick` does the rest."""
        if self._serving.draining:
            self.stop_now()
            return
        self._deadline = time.monotonic() + self._serving.settings.drain_seconds
        self._serving.supervisor.queue.draining = True

    def stop_now(self) -> None:
        """Stop the worker, so that waiting requests get a 503 at once. Jobs stay on disk. Any thread may call it."""
        self._serving.supervisor.queue.draining = True
        self._deadline = min(self._deadline, time.monotonic())
        self._serving.supervisor.stop(wait=False)
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        """Return whether to stop listening. uvicorn asks ten times a second."""
        if self._serving.draining and not self.should_exit:
            self._go_on_draining()
        return await super().on_tick(counter)

    def _go_on_draining(self) -> None:
        now = time.monotonic()
        has_work = self._serving.has_work()
        limit = self._serving.settings.drain_seconds
        if has_work and not self._has_announced:
            self._has_announced = True
            log.info("Finishing the work in hand, for up to %g s. A second signal, or Ctrl-C, stops at once", limit)
        if now >= self._deadline:
            if has_work:
                log.warning("The work in hand did not finish within %g s (--drain_seconds)", limit)
            self._serving.drain_has_expired = True
            self.stop_now()
        elif not has_work and now >= self._serving.supervisor.fetches_expected_until:
            self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop listening, and give the replies that are under way the rest of the drain."""
        self._serving.supervisor.stop(wait=False)
        for listener in self.servers:
            listener.close()
        await self._close_connections()
        await super().shutdown(sockets)

    async def _close_connections(self) -> None:
        """Close each connection after its reply. One that has paused, or is left at the deadline, is cut off."""
        started = time.monotonic()
        sending: dict[object, Sending] = {}  # by connection
        has_announced = False
        await asyncio.sleep(POLL_SECONDS)  # one that was just accepted has not shown its request yet
        while connections := list(self.server_state.connections):
            now = time.monotonic()
            if now - started > LAST_REPLIES_SECONDS and now < self._deadline and not has_announced:
                has_announced = True
                log.info("Finishing %d download(s). A second signal, or Ctrl-C, stops at once", len(connections))
            for connection in connections:
                connection.shutdown()
                unsent_bytes = connection.transport.get_write_buffer_size()
                if connection not in sending or sending[connection].unsent_bytes != unsent_bytes:
                    sending[connection] = Sending(unsent_bytes, since=now)
                has_paused = now - sending[connection].since > MAX_PAUSED_SECONDS
                if has_paused or now > self._deadline + LAST_REPLIES_SECONDS:
                    connection.transport.abort()
            await asyncio.sleep(POLL_SECONDS)
