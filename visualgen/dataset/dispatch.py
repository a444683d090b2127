"""Sends rows to servers, a row at a time for each, and carries on when one of the servers fails."""

from collections import Counter, defaultdict, deque
from concurrent.futures import Future, wait

from visualgen.client.retries import TurnedAwayError
from visualgen.dataset.endpoints import Endpoint
from visualgen.dataset.manifest import RowResult
from visualgen.dataset.outcomes import TRIES, Outcomes, in_background, refusal_status
from visualgen.dataset.row import BatchRow
from visualgen.errors import CheckpointError, ConfigError, GenerationError, RequestError, ServerError

# A machine that loses power closes no connection, so a server is pinged while it works.
PING_SECONDS = 10
MISSED_PINGS = 3
PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 30
FREE_RETURNS = 20  # of one row, so that a server which says that it is ready and takes nothing cannot hold up the end


def make_while_alive(endpoint: Endpoint, row: BatchRow) -> RowResult:
    """Wait for a row's result for as long as its server answers pings."""
    making = in_background(endpoint.make, row)
    missed = 0
    while wait([making], PING_SECONDS).not_done:
        try:
            endpoint.ping()
            missed = 0
        except ServerError:
            missed += 1
            if missed == MISSED_PINGS:
                raise
    return making.result()


class Servers:
    """The workers of a batch without Ray."""

    def __init__(self, endpoints: list[Endpoint]) -> None:
        self._endpoints = endpoints
        self._ready: set[Endpoint] = set()

    @property
    def is_ready(self) -> bool:
        return bool(self._ready)

    def begin(self, rows: list[BatchRow], outcomes: Outcomes) -> list[Future[None]]:
        dispatcher = Dispatcher(rows, outcomes, self._ready)
        return [in_background(dispatcher.feed, endpoint) for endpoint in self._endpoints]


class Dispatcher:
    """A queue of rows, from which one thread for each endpoint takes the next. It keeps `ready` up to date."""

    def __init__(self, rows: list[BatchRow], outcomes: Outcomes, ready: set[Endpoint]) -> None:
        self._outcomes = outcomes
        self._waiting = deque(rows)
        self._failed_on: dict[int, list[Endpoint]] = defaultdict(list)  # by the row's number
        self._returns: Counter[int] = Counter()  # likewise
        self._ready = ready
        self._changed = outcomes.changed

    def feed(self, endpoint: Endpoint) -> None:
        """Keep one server busy for as long as rows are left."""
        failure_streak = 0
        last_trouble = None
        while self._outcomes.is_open:
            trouble = self._probe(endpoint)
            if trouble and trouble != last_trouble:
                self._outcomes.say(f"Waiting for a server: {trouble}")
            last_trouble = trouble
            if trouble:
                self._outcomes.stopped.wait(PAUSE_SECONDS)
                continue
            row = self._take_row(endpoint)
            if row is None:
                continue
            if self._try_row(endpoint, row):
                failure_streak = 0
            else:
                # Back off, or a server that fails everything quickly would take every row.
                failure_streak = min(failure_streak + 1, 10)
                pause = PAUSE_SECONDS * (2**failure_streak - 1)
                self._outcomes.stopped.wait(min(pause, LONGEST_PAUSE_SECONDS))

    def _probe(self, endpoint: Endpoint) -> str | None:
        """Return why a server cannot take a row now, or None if it can. A restart may have changed its model."""
        try:
            if not endpoint.ping():
                raise ServerError(f"{endpoint.url} is not ready")
            self._outcomes.check_server(endpoint.model(), endpoint.url)
        except (ServerError, GenerationError, CheckpointError, ConfigError) as error:
            self._ready.discard(endpoint)
            return str(error)
        self._ready.add(endpoint)
        return None

    def _take_row(self, endpoint: Endpoint) -> BatchRow | None:
        """Take the next row, or wait a little and return None. One that failed here is left to the other servers."""
        with self._changed:
            if not self._outcomes.is_open:
                return None
            ready = self._ready.copy()
            for row in self._waiting:
                untried = ready.difference(self._failed_on.get(row.number, ()))
                if endpoint in untried or not untried:
                    self._waiting.remove(row)
                    return row
            self._changed.wait(2)
            return None

    def _try_row(self, endpoint: Endpoint, row: BatchRow) -> bool:
        """Send a row and record the outcome. Returns False if the server failed, which refusing a bad row is not."""
        try:
            result = make_while_alive(endpoint, row.with_inputs_in(self._outcomes.folder))
        except RequestError as error:
            self._outcomes.give_up(row, refusal_status(error), error)
            return True
        except TurnedAwayError as error:
            self._put_back(endpoint, row, error)
            return False
        except (ServerError, GenerationError) as error:
            self._retry(endpoint, row, error)
            return False
        self._outcomes.finish(row, result, endpoint.url)
        return True

    def _put_back(self, endpoint: Endpoint, row: BatchRow, error: TurnedAwayError) -> None:
        """Offer a row that a draining server did not take to the next that is free. That is not one of its tries."""
        with self._changed:
            self._returns[row.number] += 1
            if self._returns[row.number] <= FREE_RETURNS:
                self._waiting.appendleft(row)
                self._changed.notify_all()
                return
        self._retry(endpoint, row, error)

    def _retry(self, endpoint: Endpoint, row: BatchRow, error: Exception) -> None:
        with self._changed:
            self._failed_on[row.number].append(endpoint)
            if len(self._failed_on[row.number]) >= TRIES:
                self._outcomes.give_up(row, "failed", error)
                return
            self._waiting.append(row)
            self._changed.notify_all()
        self._outcomes.say(f"Line {row.line} will be tried again: {error}")
