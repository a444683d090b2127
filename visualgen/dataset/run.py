"""A batch from start to end: check every row, make what is missing, and write it all down."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.progress import Progress

from visualgen.dataset.dataset import RETIRED, Manifest, ModelIdentity, write_overview
from visualgen.dataset.dispatch import ChildEndpoint, Dispatcher, Endpoint, check_same_model, refusal_status
from visualgen.dataset.rows import BatchRow
from visualgen.errors import RequestError, ServerError, printable
from visualgen.execution.devices import UNNAMED_GPU, this_cpu
from visualgen.execution.dtypes import default_dtype
from visualgen.execution.fast import PARTS
from visualgen.request.service import Service
from visualgen.server.wire import ImageBody, VideoBody, make_plan, validate

SHOWN_PROBLEMS = 20


@dataclass(frozen=True)
class ServerPool:
    """The servers that make a batch's rows: one that it starts itself, or some that are running."""

    model: ModelIdentity
    check: Callable[[BatchRow], list[str] | None]  # gives a row's warnings, or None if it cannot tell
    start: Callable[[], contextlib.AbstractContextManager[list[Endpoint]]]
    service: Service | None = None  # of the server that it starts itself


def own_server(service: Service, start_child: Callable[[], ChildEndpoint]) -> ServerPool:
    """Describe a server that starts only once there is work. Rows are checked here, before any weights load."""
    checkpoint = service.checkpoint

    def check(row: BatchRow) -> list[str]:
        body = validate(ImageBody, row.body()) if row.is_still else validate(VideoBody, row.body())
        return list(make_plan(body, service).warnings)

    @contextlib.contextmanager
    def start() -> Iterator[list[Endpoint]]:
        with contextlib.closing(start_child()) as endpoint:
            yield [endpoint]

    return ServerPool(ModelIdentity(name=checkpoint.name, fingerprint=service.fingerprint()), check, start, service)


def running_servers(endpoints: list[Endpoint]) -> ServerPool:
    """Check that the servers run one model. One must answer now, and the rest may join later."""
    models = {}
    troubles = []
    for endpoint in endpoints:
        try:
            models[endpoint] = endpoint.model()
        except ServerError as error:
            troubles.append(str(error))
    if not models:
        raise ServerError("; ".join(troubles))
    first, *others = models
    for endpoint in others:
        check_same_model(models[endpoint], endpoint.url, models[first], f"{first.url} runs")
    return ServerPool(models[first], first.check, lambda: contextlib.nullcontext(endpoints))


def describe_arithmetic(runtime: dict[str, Any]) -> str:
    """Name the dtype in a receipt's `runtime`, and whatever `fast` chose, as in `float32 with weights INT8`."""
    fast = runtime.get("fast") or {}
    chosen = [f"{part} {fast[part]}" for part in PARTS if fast.get(part)]
    return f"{runtime['dtype']} with {', '.join(chosen)}" if chosen else runtime["dtype"]


class BatchRun:
    """One run over a table's rows, which goes on from whatever `folder` holds, and reports through `bar`."""

    def __init__(self, rows: list[BatchRow], folder: Path, pool: ServerPool, bar: Progress) -> None:
        self.manifest = Manifest(folder, rows)
        self._rows = rows
        self._pool = pool
        self._bar = bar
        self._reported_warnings: set[str] = set()
        for entry in self.manifest.with_status("done"):
            if entry.model:
                check_same_model(pool.model, "this batch", entry.model, f"{folder} was made with")

    def pending(self) -> list[BatchRow]:
        return [self._rows[entry.row - 1] for entry in self.manifest.with_status("pending")]

    def check(self) -> None:
        """Mark the bad rows, and report them before any work starts."""
        warnings: Counter[str] = Counter()
        for row in self.pending():
            warnings.update(row.warnings)
        for row in self._bar.track(self.pending(), description="Checking"):
            try:
                found = self._pool.check(row)
            except RequestError as error:
                self.manifest.mark(row, refusal_status(error), str(error))
                continue
            except ServerError:
                found = None
            if found is None:
                self.say("The server is not checking rows ahead, so its own rules apply as each row's turn comes")
                break
            warnings.update(found)
        bad = self.manifest.with_status("invalid", "blocked")
        for entry in bad[:SHOWN_PROBLEMS]:
            self.say(f"Line {entry.line} is {entry.status}: {entry.error}")
        if len(bad) > SHOWN_PROBLEMS:
            self.say(f"And {len(bad) - SHOWN_PROBLEMS} more bad rows")
        self._report_warnings(warnings)
        self._warn_of_changed_flags()

    def make(self, patience: float) -> None:
        """Make the pending rows. The manifest and the overview are written however this ends."""
        self.manifest.save()
        try:
            if rows := self.pending():
                self._dispatch(rows, patience)
        finally:
            self.manifest.save()
            write_overview(self.manifest)
            self._report_warnings(self._receipt_warnings())
            self._warn_of_mixture()

    def summary(self) -> str:
        """Count the rows by status and by flag, as in `5 rows: 4 done, 1 invalid, 1 flagged frozen`."""
        entries = self.manifest.entries
        counts: Counter[str] = Counter(entry.status for entry in entries)
        for entry in entries:
            counts.update(f"flagged {flag}" for flag in entry.flags or [])
        text = f"{len(entries)} rows: " + ", ".join(f"{count} {name}" for name, count in counts.most_common())
        if self.manifest.retired:
            text += f". {len(self.manifest.retired)} earlier result(s) match no row, and are listed in {RETIRED}"
        return text

    def say(self, text: str) -> None:
        """Print above the progress bar, with control characters escaped and later lines indented."""
        lines = [printable(line) for line in text.split("\n")]
        self._bar.console.out("\n    ".join(lines), highlight=False)

    def _dispatch(self, rows: list[BatchRow], patience: float) -> None:
        done = len(self.manifest.with_status("done"))
        total = done + len(rows)
        task = self._bar.add_task("Starting", total=None)

        def show_progress(rows_left: int) -> None:
            self._bar.update(task, completed=total - rows_left)

        with self._pool.start() as endpoints:
            self._bar.update(task, description="Making", total=total, completed=done)
            dispatcher = Dispatcher(rows, self.manifest, self._pool.model, patience, self.say)
            dispatcher.run(endpoints, on_progress=show_progress, on_save=self._log_progress)

    def _log_progress(self) -> None:
        if not self._bar.console.is_terminal:  # a bar shows nothing in a log file until it ends
            self.say(self.summary())

    def _runtimes(self) -> list[dict[str, Any]]:
        """List how each finished row was made. trtllm-serve tells nothing of it."""
        receipts = [entry.receipt for entry in self.manifest.entries if entry.receipt]
        return [receipt["runtime"] for receipt in receipts if receipt["runtime"]]

    def _warn_of_changed_flags(self) -> None:
        """Before any work, warn if the flags would have the rest made otherwise than the finished rows were."""
        service = self._pool.service
        runtimes = self._runtimes()
        if service is None or not runtimes or not self.pending():
            return
        # Only torch knows whether there is a GPU. Unless a flag says, the device is taken to be the last row's.
        on_cpu = (service.device or runtimes[-1]["device"]) == "cpu"
        dtype = service.dtype or default_dtype(this_cpu() if on_cpu else UNNAMED_GPU, service.checkpoint)
        unlike: Counter[str] = Counter()
        for runtime in runtimes:
            if runtime["dtype"] != dtype:
                unlike[f"in {runtime['dtype']}"] += 1
            if service.fast != bool(runtime.get("fast")):
                unlike["without --fast" if service.fast else "with --fast"] += 1
        for how, count in unlike.items():
            self.say(f"Warning: {count} finished row(s) were made {how}, and the rest will not be")

    def _warn_of_mixture(self) -> None:
        counts = Counter(describe_arithmetic(runtime) for runtime in self._runtimes())
        if len(counts) > 1:
            ways = "; ".join(f"{count} in {arithmetic}" for arithmetic, count in counts.most_common())
            self.say(f"Warning: the rows were not all computed alike: {ways}. Each row's receipt says which")

    def _receipt_warnings(self) -> Counter[str]:
        warnings: Counter[str] = Counter()
        for entry in self.manifest.entries:
            if entry.receipt:
                runtime = entry.receipt["runtime"] or {}  # trtllm-serve tells nothing of it
                warnings.update(entry.receipt["warnings"])
                warnings.update(runtime.get("config_notes", []))
        return warnings

    def _report_warnings(self, warnings: Counter[str]) -> None:
        """Print the commonest warnings, each only once in a run."""
        for warning, count in warnings.most_common(SHOWN_PROBLEMS):
            if warning not in self._reported_warnings:
                self.say(f"Warning for {count} row(s): {warning}")
        self._reported_warnings.update(warnings)
