"""A clip that a server makes while the caller does something else."""

import time
from collections.abc import Callable
from typing import Any, Self
from urllib.parse import quote as quote_url

from visualgen.client.results import Clip, read_clip
from visualgen.client.transport import Transport, explain_failure
from visualgen.errors import GenerationError, RequestError, ServerError

UPSTREAM_STATES = {"generating": "in_progress", "postprocessing": "in_progress"}
SHORTEST_POLL, LONGEST_POLL = 0.05, 2.0
PATIENCE_SECONDS = 300  # with a server that does not answer


def job_route(id: str) -> str:
    return f"/v1/videos/{quote_url(id, safe='')}"


class Job:
    """`status` is queued, in_progress, completed or failed. It, `progress` and `error` are as last seen."""

    def __init__(self, transport: Transport, state: dict[str, Any], body: dict[str, Any] | None = None) -> None:
        self.id: str = state["id"]
        self._transport = transport
        self._body = body or {"prompt": state.get("prompt", ""), "seed": state.get("seed"), "fps": state.get("fps")}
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
        """Wait for the clip, through a restart of the server too. A TimeoutError leaves the job running.

        `on_progress` gets the job after each poll.
        """
        started = last_answer = time.monotonic()
        while True:
            try:
                clip, last_answer = self._poll(), time.monotonic()
            except ServerError:
                if time.monotonic() - last_answer > min(PATIENCE_SECONDS, timeout or PATIENCE_SECONDS):
                    raise
                clip = None
            if on_progress:
                on_progress(self)
            if clip:
                return clip
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"{self.id} was last seen {self.status}, after {timeout:g} s")
            time.sleep(min(max(waited / 20, SHORTEST_POLL), LONGEST_POLL))

    def _poll(self) -> Clip | None:
        if self.refresh().status in ("queued", "in_progress"):
            return None
        if self.status != "completed":
            raise GenerationError(explain_failure(self.error or f"the job is {self.status}"))
        return read_clip(self._transport, self._transport.call("GET", f"{job_route(self.id)}/content"), self._body)

    def cancel(self) -> None:
        """Delete the job: it stops if it is running, and its clip is removed if it has finished."""
        try:
            self._transport.call("DELETE", job_route(self.id))
        except RequestError as error:
            if error.status != 404:
                raise

    def __repr__(self) -> str:
        return f"<job {self.id}, {self.status}{'' if self.progress is None else f', {self.progress}%'}>"
