"""How a server stops. The first signal drains it, and the second stops it at once.

While it drains, it takes no new work and starts no job, but it finishes whatever a caller is waiting for.
"""

import asyncio
import logging
import math
import socket
import time
from types import FrameType

import uvicorn

from visualgen.server.serving import Serving

log = logging.getLogger(__name__)

FETCH_SECONDS = 1  # after the last result, for its caller to fetch the receipt, the image or the job's clip
POLL_SECONDS = 0.02


class DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, serving: Serving) -> None:
        super().__init__(config)
        self._serving = serving
        self._deadline = math.inf  # of the drain
        self._last_work_at = -math.inf
        self._last_result_count = 0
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
        self._deadline = -math.inf
        self._serving.supervisor.stop(wait=False)
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        """Return whether to stop listening. uvicorn asks ten times a second."""
        result_count = self._serving.supervisor.generations["completed"]
        if result_count != self._last_result_count or (self._serving.draining and self._serving.has_work()):
            self._last_result_count = result_count
            self._last_work_at = time.monotonic()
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
        elif not has_work and now - self._last_work_at >= FETCH_SECONDS:
            self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop listening, and give downloads the rest of the drain. uvicorn's own wait is the short one after that."""
        self._serving.supervisor.stop(wait=False)
        for listener in self.servers:
            listener.close()
        while time.monotonic() < self._deadline:
            for connection in list(self.server_state.connections):
                connection.shutdown()  # one that is in use closes after its reply
            await asyncio.sleep(POLL_SECONDS)
            if not self.server_state.connections:
                break
        await super().shutdown(sockets)
