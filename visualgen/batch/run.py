"""A batch from start to end: check every row, make what is missing, and write it all down."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from rich.progress import Progress

from visualgen.batch.dispatch import Dispatch, refusal_status
from visualgen.batch.manifest import MANIFEST, RETIRED, Manifest
from visualgen.batch.overview import PAGE, SHEET, write_overview
from visualgen.batch.rows import Row
from visualgen.batch.servers import Model, OwnServer, Server, check_same_model
from visualgen.errors import RequestError, ServerError, printable
from visualgen.request.receipt import ReceiptJson
from visualgen.request.service import Service
from visualgen.server.wire import ImageBody, VideoBody, validate

SHOWN_PROBLEMS = 20
LOCK = ".lock"


@dataclass(frozen=True)
class Source:
    """Where results come from. `check` gives a row's warnings, or None if it cannot tell."""

    model: Model
    check: Callable[[Row], list[str] | None]
    start: Callable[[], contextlib.AbstractContextManager[list[Server]]]


def own_server(service: Service, start: Callable[[], OwnServer]) -> Source:
    """Rows are checked here, before the weights load."""

    def check(row: Row) -> list[str]:
        body = validate(ImageBody, row.body()) if row.still else validate(VideoBody, row.body())
        return [
            *body.warnings(service.checkpoint),
            *service.admit(body.prompt, body.params(service.checkpoint)).warnings,
        ]

    @contextlib.contextmanager
    def running() -> Iterator[list[Server]]:
        with contextlib.closing(start()) as server:
            yield [server]

    return Source({"name": service.checkpoint.name, "fingerprint": service.fingerprint()}, check, running)


def running_servers(servers: list[Server]) -> Source:
    """One must answer now. The rest may join later."""
    found, troubles = [], []
    for server in servers:
        try:
            found.append((server, server.model()))
        except ServerError as error:
            troubles.append(str(error))
    if not found:
        raise ServerError("; ".join(troubles))
    first, model = found[0]
    for server, other in found[1:]:
        check_same_model(other, server.url, model, f"{first.url} runs")
    return Source(model, first.check, lambda: contextlib.nullcontext(servers))


@contextlib.contextmanager
def own_folder(folder: Path) -> Iterator[None]:
    """Keeps a second run out, and refuses to write over files that no run made."""
    if not (folder / MANIFEST).exists() and (there := [name for name in (PAGE, SHEET) if (folder / name).exists()]):
        raise RequestError(f"{folder} holds a {there[0]} that is not from a batch: pass another --out")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / LOCK, timeout=0):
            yield
    except Timeout:
        raise RequestError(f"another batch is writing to {folder}") from None


def warnings_in(receipt: ReceiptJson) -> list[str]:
    return [*receipt["warnings"], *(receipt["runtime"] or {}).get("config_notes", [])]


class Batch:
    def __init__(self, rows: list[Row], folder: Path, source: Source, bar: Progress) -> None:
        self.manifest, self._rows, self._source, self._bar = Manifest(folder, rows), rows, source, bar
        self._said: set[str] = set()
        for entry in self.manifest.having("done"):
            check_same_model(source.model, "this batch", entry["model"], f"{folder} was made with")

    def say(self, text: str) -> None:
        lines = (printable(line) for line in text.split("\n"))
        self._bar.console.out("\n    ".join(lines), highlight=False)

    def _log_progress(self) -> None:
        if not self._bar.console.is_terminal:  # a bar shows nothing in a log file until it ends
            self.say(self.summary())

    def _tally(self, warnings: Counter[str]) -> None:
        for warning, count in warnings.most_common(SHOWN_PROBLEMS):
            if warning not in self._said:
                self.say(f"Warning for {count} row(s): {warning}")
        self._said |= warnings.keys()

    def pending(self) -> list[Row]:
        return [self._rows[entry["row"] - 1] for entry in self.manifest.having("pending")]

    def check(self) -> None:
        """Marks the bad rows, and reports them before any work starts."""
        warnings = Counter(warning for row in self.pending() for warning in row.warnings)
        for row in self._bar.track(self.pending(), description="Checking"):
            try:
                found = self._source.check(row)
            except RequestError as error:
                self.manifest.mark(row, refusal_status(error), str(error))
                continue
            except ServerError:
                found = None
            if found is None:
                self.say("The server is not checking rows ahead, so its own rules apply as each row's turn comes")
                break
            warnings.update(found)
        bad = self.manifest.having("invalid", "blocked")
        for entry in bad[:SHOWN_PROBLEMS]:
            self.say(f"Line {entry['line']} is {entry['status']}: {entry['error']}")
        if len(bad) > SHOWN_PROBLEMS:
            self.say(f"And {len(bad) - SHOWN_PROBLEMS} more bad rows")
        self._tally(warnings)

    def make(self, patience: float) -> None:
        """The manifest and the overview are written however this ends."""
        self.manifest.save()
        try:
            if rows := self.pending():
                done = len(self.manifest.having("done"))
                total, task = done + len(rows), self._bar.add_task("Starting", total=None)
                with self._source.start() as servers:
                    self._bar.update(task, description="Making", total=total, completed=done)
                    dispatch = Dispatch(rows, self.manifest, self._source.model, patience, self.say)
                    dispatch.run(
                        servers, lambda left: self._bar.update(task, completed=total - left), self._log_progress
                    )
        finally:
            self.manifest.save()
            write_overview(self.manifest.folder, self.manifest.entries)
            receipts = (entry["receipt"] for entry in self.manifest.having("done"))
            self._tally(Counter(text for receipt in receipts for text in warnings_in(receipt)))

    def summary(self) -> str:
        entries, retired = self.manifest.entries, len(self.manifest.retired)
        counts = Counter(entry["status"] for entry in entries)
        counts.update(f"flagged {flag}" for entry in entries for flag in entry["flags"] or [])
        text = f"{len(entries)} rows: " + ", ".join(f"{count} {name}" for name, count in counts.most_common())
        return f"{text}. {retired} earlier result(s) match no row, and are listed in {RETIRED}" if retired else text
