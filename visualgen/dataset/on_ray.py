"""Makes rows on a Ray cluster, in actors that each hold the model.

Ray places the actors, restarts those that die, and retries their rows. It retries a call only on the actor that it was
sent to, so if that one stays away, as when its node is lost and no other has room, the row goes to another here.
"""

import contextlib
import logging
import statistics
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from visualgen.dataset.dispatch import make_while_alive
from visualgen.dataset.endpoints import ChildEndpoint, ServedModel
from visualgen.dataset.manifest import RowResult
from visualgen.dataset.outcomes import TRIES, Outcomes, in_background, refusal_status
from visualgen.dataset.row import BatchRow
from visualgen.errors import GenerationError, RequestError, ServerError, VisualGenError, quote
from visualgen.launch import serve

LOOK_SECONDS = 5  # between looks at the cluster's size
WAIT_SECONDS = 0.2
CLOSING_SECONDS = 10
NODE = "a node of the cluster"


class ActorLostError(ServerError):
    """An actor has died, and was not back in time for Ray's retries."""


class ActorSettings(NamedTuple):
    """What an actor needs to start its server."""

    model: str
    options: dict[str, Any]  # of `serve`
    timeout: float | None
    ranks: int


class Answer(NamedTuple):
    """What an actor made, and with what."""

    result: RowResult
    served: ServedModel


class ModelActor:
    """Holds a server, as a batch on one machine does, so its rows take the same way and get the same pixels.

    The server ends with the actor. The first call that needs it starts it, so that a failure is that call's own error.
    """

    def __init__(self, settings: ActorSettings) -> None:
        self._settings = settings
        self._endpoint: ChildEndpoint | None = None

    def arrive(self) -> None:
        """Return once Ray has found this actor a place."""

    def load(self) -> ServedModel:
        """Start the server, unless it runs."""
        if self._endpoint is None:
            start = partial(serve, self._settings.model, **self._settings.options)
            self._endpoint = ChildEndpoint(start, self._settings.options.get("api_key"), self._settings.timeout)
        while not self._endpoint.ping():  # it is loading again after a crash
            time.sleep(WAIT_SECONDS)
        return self._endpoint.model()

    def make(self, row: BatchRow, inputs: dict[str, bytes]) -> Answer:
        """Make a row. Its inputs come with it, as the nodes need share no disk."""
        served = self.load()
        assert self._endpoint
        with tempfile.TemporaryDirectory() as folder:
            paths = {role: Path(folder, row.paths[role].name) for role in inputs}
            for role, path in paths.items():
                path.write_bytes(inputs[role])
            return Answer(make_while_alive(self._endpoint, replace(row, paths=paths)), served)


@dataclass
class Slot:
    """One actor, and the call that it is working on, which takes it to its next state or makes its `row`."""

    actor: Any
    state: Literal["unplaced", "placed", "loaded"] = "unplaced"
    call: Any = None
    row: BatchRow | None = None
    lost_loads: int = 0  # since it last loaded the model


class RayActors:
    """The workers of a batch on Ray: as many actors as the cluster has room for, or `most`."""

    def __init__(self, ray: Any, settings: ActorSettings, most: int | None) -> None:
        self._ray = ray
        self._settings = settings
        self._most = most
        self._slots: list[Slot] = []
        self._losses: Counter[str | None] = Counter()  # how many actors each row has lost, by its key
        self._feeding: Future[None] | None = None

    @property
    def is_ready(self) -> bool:
        return any(slot.state != "unplaced" for slot in self._slots)

    def begin(self, rows: list[BatchRow], outcomes: Outcomes) -> list[Future[None]]:
        self._wait_for_feeder()
        self._feeding = in_background(self._feed, deque(rows), outcomes)
        return [self._feeding]

    def close(self) -> None:
        self._wait_for_feeder()
        for slot in self._slots:
            self._ray.kill(slot.actor)

    def _wait_for_feeder(self) -> None:
        if self._feeding:
            with contextlib.suppress(TimeoutError):  # the cluster has gone
                self._feeding.exception(CLOSING_SECONDS)

    def _feed(self, waiting: deque[BatchRow], outcomes: Outcomes) -> None:
        next_look = 0.0
        while outcomes.is_open:
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + LOOK_SECONDS
                self._add_actors(outcomes)
            for slot in self._slots:
                self._give_work(slot, waiting, outcomes)
            calls = {slot.call: slot for slot in self._slots if slot.call is not None}
            if calls:
                ended, _ = self._ray.wait(list(calls), timeout=WAIT_SECONDS)
                for call in ended:
                    self._collect(calls[call], waiting, outcomes)

    def _add_actors(self, outcomes: Outcomes) -> None:
        """Ask for an actor for each place in the cluster, which may have grown, and for one at least."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        resource, amount = choose_resource(nodes, self._settings)
        room = sum(int(node.get(resource, 0) // amount) for node in nodes)
        if room == 0 and not self._slots:
            outcomes.say(f"Waiting for the cluster to get a node with {amount:g} {resource}(s), which an actor needs")
        wanted = min(self._most or max(room, 1), outcomes.rows_left)
        needs = {"num_gpus": amount, "num_cpus": 0} if resource == "GPU" else {"num_cpus": amount}
        while len(self._slots) < wanted:
            actor_class = self._ray.remote(max_restarts=-1, **needs)(ModelActor)
            self._slots.append(Slot(actor_class.remote(self._settings)))

    def _give_work(self, slot: Slot, waiting: deque[BatchRow], outcomes: Outcomes) -> None:
        """Give an idle actor its next call."""
        if slot.call is None and slot.state == "unplaced":
            slot.call = slot.actor.arrive.options(max_task_retries=-1).remote()
        elif slot.call is None and slot.state == "placed":
            slot.call = slot.actor.load.options(max_task_retries=1, retry_exceptions=[ServerError]).remote()
        while slot.call is None and waiting:
            row = waiting.popleft()
            try:
                row = row.with_inputs_in(outcomes.folder)
            except RequestError as error:
                outcomes.give_up(row, "invalid", error)
                continue
            inputs = {role: path.read_bytes() for role, path in row.paths.items()}
            make = slot.actor.make.options(max_task_retries=TRIES - 1, retry_exceptions=[ServerError, GenerationError])
            slot.call = make.remote(row, inputs)
            slot.row = row

    def _collect(self, slot: Slot, waiting: deque[BatchRow], outcomes: Outcomes) -> None:
        """Take the outcome of an actor's call. A model that cannot be loaded stops the run."""
        call = slot.call
        row = slot.row
        slot.call = None
        slot.row = None
        try:
            answer = self._get(call)
        except ActorLostError as error:
            if slot.state == "unplaced":  # that call is retried for ever, so this actor can never start
                raise ServerError(f"an actor could not start. Is this visualgen on every node? {error}") from None
            slot.state = "unplaced"
            if row:
                self._send_elsewhere(row, error, waiting, outcomes)
            else:
                self._count_lost_load(slot, error)
            return
        except VisualGenError as error:
            if row is None:
                raise ServerError(f"an actor could not load the model: {error}") from None
            if isinstance(error, RequestError):
                outcomes.give_up(row, refusal_status(error), error)
            else:
                outcomes.give_up(row, "failed", error)
                slot.state = "placed"  # it must show that its server still starts, or it could fail every row
            return

        if row:
            outcomes.check_server(answer.served, NODE)  # Ray may have restarted the actor on another node
            outcomes.finish(row, answer.result, NODE)
        elif slot.state == "placed":
            outcomes.check_server(answer, NODE)
            slot.state = "loaded"
            slot.lost_loads = 0
        else:
            slot.state = "placed"

    def _count_lost_load(self, slot: Slot, error: Exception) -> None:
        slot.lost_loads += 1
        if slot.lost_loads == TRIES:
            raise ServerError(
                f"an actor died {TRIES} times while loading the model. Is its node out of memory? {error}"
            )

    def _send_elsewhere(self, row: BatchRow, error: Exception, waiting: deque[BatchRow], outcomes: Outcomes) -> None:
        """Put a lost actor's row back in the queue, unless it seems to be what kills them."""
        self._losses[row.key] += 1
        if self._losses[row.key] >= TRIES:
            outcomes.give_up(row, "failed", error)
        else:
            outcomes.say(f"Line {row.line} will be tried again, as its actor was lost")
            waiting.appendleft(row)

    def _get(self, call: Any) -> Any:
        """Return a call's result, and raise our own errors as they were raised."""
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayActorError as error:
            raise ActorLostError(str(error)) from None
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, VisualGenError):
                raise cause from None
            raise ServerError(f"Ray reports: {error}") from None


def choose_resource(nodes: list[dict[str, float]], settings: ActorSettings) -> tuple[str, float]:
    """Say what one actor takes: a GPU for each rank, or else as many CPUs as a usual node has."""
    device = settings.options["device"]
    if device == "cuda" or (device is None and any(node.get("GPU") for node in nodes)):
        return "GPU", settings.ranks
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    return "CPU", statistics.median_high(sizes or [1])


@contextlib.contextmanager
def ray_actors(address: str, settings: ActorSettings, most: int | None) -> Iterator[RayActors]:
    """Join a running cluster, or use the one that this process has joined, and end the actors afterwards."""
    try:
        import ray
    except ModuleNotFoundError:
        raise RequestError(
            'a batch on Ray needs that extra, here and on each node: pip install "visualgen[ray]"'
        ) from None

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise ServerError(f"cannot join the Ray cluster at {quote(address)}: {error}") from None
            stack.callback(ray.shutdown)
        elif address not in ("auto", ray.get_runtime_context().gcs_address):
            raise ServerError(f'this process has joined a Ray cluster already: pass ray="auto", not {quote(address)}')
        yield stack.enter_context(contextlib.closing(RayActors(ray, settings, most)))
