"""Decides whether a request is sent again, and when: through a full queue, a restart or a lost reply."""

import enum
import math
import time
from dataclasses import dataclass

import requests

from visualgen.client.failures import describe_failure, server_message
from visualgen.errors import ServerError

GAP_SECONDS = 10  # the wait for a server that has gone without a word, as between two processes
MAX_OUTAGE_SECONDS = 300  # the wait for one that has said that it will be back, or that holds our work
MAX_RESTART_SECONDS = 1800  # the wait for a drain and a restart together
MIN_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 2
MAX_ASKED_PAUSE_SECONDS = 60
LATE_TRIES = 3  # of a job's creation whose reply does not come in time


class Setback(enum.Enum):
    """A failure that another try may get past."""

    BUSY = enum.auto()  # the queue is full
    DRAINING = enum.auto()  # the server takes no new work, and says when to come back
    UNREACHED = enum.auto()  # no connection was made
    BROKEN = enum.auto()  # the connection broke, here or behind a proxy, so the server may have the request
    LATE = enum.auto()  # no reply came in time: likewise


class Repeat(enum.Enum):
    """What it costs if a server gets a request twice."""

    FREE = enum.auto()  # a job's creation, on a server that knows it again by its Idempotency-Key
    WORK = enum.auto()  # time, but nothing stays behind: a synchronous request, a GET or a DELETE
    DUPLICATE = enum.auto()  # a second job


class SetbackError(ServerError):
    """One try of a request has failed. The defaults let it be pickled, as Ray does."""

    def __init__(self, message: str, setback: Setback = Setback.BROKEN, asked_pause: float = 0) -> None:
        super().__init__(message)
        self.setback = setback
        self.asked_pause = asked_pause


class TurnedAwayError(ServerError):
    """A server is draining or down, and does not have the request. Another server may take it."""


def setback_of(reply: requests.Response) -> Setback | None:
    """Name the setback that a reply stands for, or return None if it is the server's last word."""
    if reply.status_code == 429:
        return Setback.BUSY
    if reply.status_code == 503 and "retry-after" in reply.headers:
        return Setback.DRAINING
    # Some proxies say 503 where others say 502. A server's own 503, as for lack of memory, has a message.
    if reply.status_code == 502 or (reply.status_code == 503 and server_message(reply) is None):
        return Setback.BROKEN
    return Setback.LATE if reply.status_code == 504 else None


def asked_pause(reply: requests.Response) -> float:
    """Return the seconds that Retry-After asks us to wait, within limits."""
    asked = reply.headers.get("retry-after", "")
    if not asked.isdecimal():
        return 1
    return min(max(float(asked), 1), MAX_ASKED_PAUSE_SECONDS)


def raise_for_setback(reply: requests.Response) -> None:
    if setback := setback_of(reply):
        raise SetbackError(describe_failure(reply), setback, asked_pause(reply))


@dataclass
class Contact:
    """What all of a client's calls have seen of its server."""

    has_answered: bool = False  # if not, the URL may be mistyped, and nothing is waited for
    silent_since: float | None = None  # shared, so that only the first call waits for a server that has gone for good

    def note_answer(self) -> None:
        self.has_answered = True
        self.silent_since = None

    def note_silence(self) -> float:
        """Record that the server did not answer, and return the time until which it is worth waiting for."""
        since = self.silent_since or time.monotonic()
        self.silent_since = since
        return since + GAP_SECONDS if self.has_answered else -math.inf


class Retries:
    """The tries of one call. `timeout` bounds its waits for a place in the queue and for a restart."""

    def __init__(self, contact: Contact, repeat: Repeat, timeout: float | None) -> None:
        self.may_have_arrived = False
        self._contact = contact
        self._repeat = repeat
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._restart_deadline = math.inf
        self._expected_until = -math.inf  # a server that drains is expected back
        self._backoff = MIN_PAUSE_SECONDS
        self._late_tries = 0

    def pause_after(self, failure: SetbackError) -> float | None:
        """Return the seconds to wait before the next try, or None to give up."""
        now = time.monotonic()
        setback = failure.setback
        if setback in (Setback.BROKEN, Setback.LATE):
            self.may_have_arrived = True
            if self._repeat is Repeat.DUPLICATE:
                return None
        if setback is Setback.LATE:  # a request that was too slow once would be so again, unless its job now exists
            self._late_tries += 1
            return MIN_PAUSE_SECONDS if self._repeat is Repeat.FREE and self._late_tries < LATE_TRIES else None

        if setback is Setback.BUSY:
            self._restart_deadline = math.inf
            return failure.asked_pause if now + failure.asked_pause <= self._deadline else None

        self._restart_deadline = min(self._restart_deadline, now + MAX_RESTART_SECONDS)
        deadline = min(self._deadline, self._restart_deadline)
        if setback is Setback.DRAINING:
            pause = failure.asked_pause
            self._expected_until = now + pause + MAX_OUTAGE_SECONDS
        else:
            pause = self._backoff
            self._backoff = min(2 * pause, MAX_PAUSE_SECONDS)
            deadline = min(deadline, max(self._expected_until, self._contact.note_silence()))
        if now >= deadline:
            return None
        return min(pause, deadline - now)  # so that the last try falls at the deadline
