"""A clip that a server makes while the caller does something else."""

import time
from collections.abc import Callable
from typing import Any, Self
from urllib.parse import quote as quote_url

from visualgen.client.replies import read_clip
from visualgen.client.results import Clip
from visualgen.client.transport import Transport, explain_failure
from visualgen.errors import GenerationError, RequestError

UPSTREAM_STATES = {"generating": "in_progress", "postprocessing": "in_progress"}
SHORTEST_POLL, LONGEST_POLL = 0.05, 2.0


def job_route(id: str) -> str:
    return f"/v1/videos/{quote_url(id, safe='')}"


class Job:
    """`status` is queued, in_progress, completed or failed. It, `progress` and `error` are as last seen."""

    def __init__(self, transport: Transport, state: dict[str, Any], body: dict[str, Any] | None = None) -> None:
        self.id: str = state["id"]
        self._transport = transport
        self._body = body or {"prompt": state.get("prompt", ""), "seed": state.get("seed")}
        self._take(state)

    def _take(self, state: dict[str, Any]) -> None:
        error = state.get("error")
        self.status: str = UPSTREAM_STATES.get(state["status"], state["status"])
        self.progress: int | None = 100 if self.status == "completed" else state.get("progress")  # percent
        self.error: str | None = error.get("message") if isinstance(error, dict) else error

    def refresh(self) -> Self:
        self._take(self._transport.document(self._transport.call("GET", job_route(self.id)), "status"))
        return self

    def result(self, *, timeout: float | None = None, on_progress: Callable[["Job"], object] | None = None) -> Clip:
        """Wait for the clip. `on_progress` gets the job after each poll. A TimeoutError leaves it running."""
        started = time.monotonic()
        while True:
            self.refresh()
            if on_progress:
                on_progress(self)
            if self.status == "completed":
                reply = self._transport.call("GET", f"{job_route(self.id)}/content")
                return read_clip(self._transport, reply, self._body)
            if self.status not in ("queued", "in_progress"):
                raise GenerationError(explain_failure(self.error or f"the job is {self.status}"))
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"{self.id} is still {self.status} after {timeout:g} s")
            time.sleep(min(max(waited / 20, SHORTEST_POLL), LONGEST_POLL, (timeout or LONGEST_POLL)))

    def cancel(self) -> None:
        """Delete the job: it stops if it is running, and its clip is removed if it has finished."""
        try:
            self._transport.call("DELETE", job_route(self.id))
        except RequestError as error:
            if error.status != 404:
                raise

    def __repr__(self) -> str:
        return f"<job {self.id}, {self.status}{'' if self.progress is None else f', {self.progress}%'}>"
