"""Chooses results to reject, by name or by a threshold, and moves each into its row's history."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from visualgen.dataset.entries import Attempt, ManifestEntry
from visualgen.dataset.manifest import Manifest
from visualgen.dataset.messages import say
from visualgen.dataset.row import seed_after_rejections
from visualgen.dataset.stored import FILES, without_result
from visualgen.errors import RequestError, quote, suggest

DEFAULT_RETRIES = 2
COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
THRESHOLD = re.compile(
    r"\s*(?P<name>[^<>=!]*[^<>=!\s])\s*(?P<sign>[<>]=?|[=!]=)\s*(?P<limit>[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)\s*"
)
FLAGS = "flags"  # stands for how many flags a result has
SUSPICIOUS_COUNT = 20  # a threshold that rejects every one of so many results is likelier a slip than a verdict

Reasons = dict[int, str]  # why each row's result is rejected, by the row's number


class Threshold(NamedTuple):
    name: str
    sign: str
    limit: float

    def __str__(self) -> str:
        return f"{self.name} {self.sign} {self.limit:g}"

    def value_in(self, result: ManifestEntry | Attempt) -> float | None:
        if self.name == FLAGS and FLAGS not in result.scores:
            return len(result.flags or [])
        return result.scores.get(self.name)

    def rejects(self, result: ManifestEntry | Attempt) -> bool:
        value = self.value_in(result)
        return value is not None and COMPARISONS[self.sign](value, self.limit)


def as_list(given: Any) -> list[Any]:
    """Take one value, several or none alike."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def parse_thresholds(given: str | Iterable[str] | None) -> list[Threshold]:
    thresholds = []
    for text in as_list(given):
        found = THRESHOLD.fullmatch(text) if isinstance(text, str) else None
        if not found:
            raise RequestError(
                f"a threshold is a score's name, one of {' '.join(COMPARISONS)} and a number, such as 'match < 1'. "
                f"For several, give a list (got {quote(text)})"
            )
        thresholds.append(Threshold(found["name"], found["sign"], float(found["limit"])))
    return thresholds


def find_named(manifest: Manifest, names: Any, reason: str) -> Reasons:
    """Find rows by their ids or keys, or results by their files. A file that is rejected already is passed over."""
    if hasattr(names, "columns"):  # some rows of `table()`
        if "id" not in names.columns:
            raise RequestError("a table of rows to reject needs the column id")
        names = names["file"].fillna(names["id"]) if "file" in names.columns else names["id"]
    by_name: dict[str, list[ManifestEntry]] = defaultdict(list)
    for entry in manifest.entries:
        for name in {entry.id, entry.key, entry.file and PurePosixPath(entry.file).name} - {None}:
            by_name[str(name)].append(entry)
    earlier = {PurePosixPath(attempt.file).name for entry in manifest.entries for attempt in entry.history}

    reasons: Reasons = {}
    unknown = []
    for given in as_list(names):
        name = str(given)
        path = PurePosixPath(name.replace("\\", "/"))
        if name not in by_name and path.parent.name == FILES:
            name = path.name
        if name not in by_name and name not in earlier:
            unknown.append(str(given))
        reasons |= {entry.row: reason for entry in by_name.get(name, ()) if entry.status in ("done", "rejected")}
    if unknown and any(entry.shard for entry in manifest.entries):  # every task of an array gets the same list
        say(f"{len(unknown)} name(s) to reject are not in this shard, such as {quote(unknown[0])}")
    elif unknown:
        raise RequestError(
            f"nothing was rejected, as {manifest.folder} has no row or file named {quote(unknown)}"
            f"{suggest(unknown[0], by_name)}"
        )
    return reasons


def find_failing(manifest: Manifest, thresholds: list[Threshold], retries: int) -> Reasons:
    """Find the results that any threshold rejects, and the rows that it has rejected before and that may try again."""
    results: dict[int, ManifestEntry | Attempt] = {entry.row: entry for entry in manifest.with_status("done")}
    for entry in manifest.with_status("rejected"):
        if len(entry.history) <= retries:
            results[entry.row] = entry.history[-1]
    reasons: Reasons = {}
    for threshold in thresholds:
        for row, result in results.items():
            if threshold.rejects(result):
                reasons.setdefault(row, str(threshold))
    return reasons


def check_score_names(manifest: Manifest, thresholds: list[Threshold]) -> None:
    """Refuse a threshold on a score that no result has."""
    attempts = [attempt for entry in manifest.entries for attempt in entry.history]
    results: list[ManifestEntry | Attempt] = [*manifest.entries, *attempts]
    known = {FLAGS, *(name for result in results for name in result.scores)}
    for threshold in thresholds:
        if threshold.name not in known:
            raise RequestError(
                f"no row has the score {quote(threshold.name)}, so '{threshold}' was not applied. Add its scorer, "
                f"or choose from {', '.join(sorted(known))}{suggest(threshold.name, known)}"
            )


def check_thresholds(manifest: Manifest, thresholds: list[Threshold]) -> None:
    """Once the results are scored, refuse a threshold that is mistyped, or seems to be the wrong way round."""
    done = manifest.with_status("done")
    if done:
        check_score_names(manifest, thresholds)
    for threshold in thresholds:
        if len(done) >= SUSPICIOUS_COUNT and all(map(threshold.rejects, done)):
            raise RequestError(
                f"'{threshold}' is true of all {len(done)} results, so it was not applied. A threshold says which "
                "are bad: is its sign the wrong way round? To reject them all, name them by id"
            )


def warn_of_unscored(manifest: Manifest, thresholds: list[Threshold]) -> None:
    for threshold in thresholds:
        if count := sum(threshold.value_in(entry) is None for entry in manifest.with_status("done")):
            say(f"Warning: {count} result(s) have no {quote(threshold.name)}, so '{threshold}' lets them pass")


def would_be_made_again(entry: ManifestEntry, retries: int) -> bool:
    """Say whether a row has a retry left once its present result, if it has one, is rejected."""
    rejections = len(entry.history) + 1 if entry.status == "done" else len(entry.history)
    return rejections <= retries


def reject(manifest: Manifest, reasons: Reasons, retries: int) -> None:
    """Move results into their histories. A row waits for a new seed, unless it has been made again `retries` times."""
    for row, reason in reasons.items():
        entry = manifest.entry(row)
        after = without_result(entry)
        if entry.status == "done":
            kept = entry.model_dump(include={"seed", "file", "actions_file", "flags", "scores", "receipt"})
            after.history = [*entry.history, Attempt(reason=reason, **kept)]
        if would_be_made_again(entry, retries):
            after.seed = seed_after_rejections(str(entry.key), len(after.history))
        else:
            after.status = "rejected"
            after.error = after.history[-1].reason
        manifest.replace(after)
