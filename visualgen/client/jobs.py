"""The two ways to have a clip made: in one request, or as a job that the server runs meanwhile."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote as quote_url

from visualgen.client.bodies import Body, supplied_hints, to_wire
from visualgen.client.failures import explain_failure
from visualgen.client.receipts import NO_NOTES, Notes
from visualgen.client.results import Clip, read_clip
from visualgen.client.retries import MAX_OUTAGE_SECONDS, TurnedAwayError
from visualgen.client.transport import JOBS, SYNC, Form, Transport
from visualgen.errors import GenerationError, RequestError, ServerError, VisualGenError

UPSTREAM_STATES = {"generating": "in_progress", "postprocessing": "in_progress"}
MIN_POLL_SECONDS = 0.05
MAX_POLL_SECONDS = 2.0

OnProgress = Callable[[Any], object]  # gets a Job, or what stands for one while the client makes the chunks


class Job:
    """A clip that a server makes while the caller does something else.

    `status` is queued, in_progress, completed or failed. It, `progress` (in percent), `chunks` and `error` are as
    last seen. `chunks` is such as {"done": 3, "total": 10}, or None unless the clip is made in several.
    """

    def __init__(
        self, transport: Transport, state: dict[str, Any], body: Body | None = None, notes: Notes = NO_NOTES
    ) -> None:
        self.id: str = state["id"]
        self._transport = transport
        self._notes = notes
        if body is None:  # the job was found by its id, so only its state says what was asked for
            body = {"prompt": state.get("prompt", ""), "seed": state.get("seed"), "fps": state.get("fps")}
        self._body = body
        self._update(state)

    def _update(self, state: dict[str, Any]) -> None:
        self.status: str = UPSTREAM_STATES.get(state["status"], state["status"])
        self.progress: int | None = 100 if self.status == "completed" else state.get("progress")
        self.chunks: dict[str, int] | None = state.get("chunks")
        self._action: dict[str, Any] | None = state.get("action")
        error = state.get("error")  # an object from our server, and text from trtllm-serve
        self.error: str | None = error.get("message") if isinstance(error, dict) else error

    def refresh(self) -> Self:
        """Fetch the job's state again."""
        reply = self._transport.call("GET", job_route(self.id))
        self._update(self._transport.document(reply, "status"))
        return self

    def result(self, *, timeout: float | None = None, on_progress: Callable[["Job"], object] | None = None) -> Clip:
        """Wait for the clip, through a restart of the server too. A TimeoutError leaves the job running.

        `on_progress` gets the job after each poll.
        """
        started = time.monotonic()
        last_answer = started
        max_outage = min(timeout, MAX_OUTAGE_SECONDS) if timeout else MAX_OUTAGE_SECONDS
        while True:
            try:
                clip = self._poll()
                last_answer = time.monotonic()
            except ServerError:
                if time.monotonic() - last_answer > max_outage:
                    raise
                clip = None
            if on_progress:
                on_progress(self)
            if clip:
                return clip
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"{self.id} was last seen {self.status}, after {timeout:g} s")
            pause = waited / 20  # so that polling adds about 5% to the wait at most
            time.sleep(min(max(pause, MIN_POLL_SECONDS), MAX_POLL_SECONDS))

    def _poll(self) -> Clip | None:
        """Return the clip, or None if it is not ready yet. `result` does the waiting, and reports meanwhile."""
        reply = self._transport.call("GET", job_route(self.id), waits=False)
        self._update(self._transport.document(reply, "status"))
        if self.status in ("queued", "in_progress"):
            return None
        if self.status != "completed":
            raise GenerationError(explain_failure(self.error or f"the job is {self.status}"))
        reply = self._transport.call("GET", f"{job_route(self.id)}/content", waits=False)
        return read_clip(self._transport, reply, self._body, self._notes)

    def cancel(self) -> None:
        """Delete the job: it stops if it is running, and its clip is removed if it has finished."""
        try:
            self._transport.call("DELETE", job_route(self.id))
        except RequestError as error:
            if error.status != 404:
                raise

    def __repr__(self) -> str:
        parts = [f"job {self.id}", self.status]
        if self.progress is not None:
            parts.append(f"{self.progress}%")
        if self.chunks:
            parts.append(f"{self.chunks['done']} of {self.chunks['total']} chunks")
        return f"<{', '.join(parts)}>"


def job_route(id: str) -> str:
    return f"{JOBS}/{quote_url(id, safe='')}"


def wire_form(transport: Transport, body: Body) -> Body | Form:
    """Write a body for this server. Only ours takes a hint as a file."""
    return to_wire(body, takes_hint_file=bool(supplied_hints(body)) and transport.facts.is_ours)


def make_clip(transport: Transport, body: Body, notes: Notes = NO_NOTES) -> Clip:
    """Ask for a clip, and wait for the reply."""
    reply = transport.call("POST", SYNC, wire_form(transport, body), slow=True)
    return read_clip(transport, reply, body, notes)


def start_job(transport: Transport, body: Body, notes: Notes = NO_NOTES, *, accept: str = "*/*") -> Job:
    reply = transport.call("POST", JOBS, wire_form(transport, body), slow=True, accept=accept)
    return Job(transport, transport.document(reply, "status"), body, notes)


@dataclass(frozen=True)
class Waiting:
    """How the caller of a long call wants to wait."""

    wait: bool
    on_progress: OnProgress | None

    def __post_init__(self) -> None:
        if self.on_progress and not self.wait:
            raise RequestError("with wait=False, pass on_progress to the job's result()")

    def finish(self, job: Job) -> Clip | Job:
        """Return the job, or wait for its clip. The caller then has no hold on the job, so an interrupt cancels it."""
        if not self.wait:
            return job
        try:
            return job.result(on_progress=self.on_progress)
        except KeyboardInterrupt:
            with contextlib.suppress(VisualGenError):
                job.cancel()
            raise
        except TurnedAwayError:  # from a batch's `on_progress`
            raise
        except ServerError as error:
            raise ServerError(f"{error} Once it is back, client.job({job.id!r}).result() waits again") from error
