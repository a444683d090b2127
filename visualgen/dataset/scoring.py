"""Runs scorers over a set's results, and keeps their numbers in the manifest, so that none is computed twice."""

import contextlib
import hashlib
import io
import math
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from visualgen.client.results import Clip
from visualgen.dataset.entries import ManifestEntry, ScorerRun, Scores, strict_json
from visualgen.dataset.inputs import ROLES
from visualgen.dataset.manifest import Manifest
from visualgen.dataset.messages import SHOWN_PROBLEMS, progress, say
from visualgen.dataset.scorer_names import BEFORE_VERSION, Scorer
from visualgen.dataset.stored import find_input, open_result
from visualgen.errors import RequestError, quote
from visualgen.files import write_atomically

CACHE = ".cache"
OWN_KEYS = ("prompt", "seed", "mode", "expect_still")
LARGEST_SCORE = 1e30  # stands for infinity, which JSON lacks, and which a threshold must still catch
TRIAL_ROWS = 10  # if a scorer fails on all of so many, it is broken, and not the rows


def row_for_scorers(folder: Path, entry: ManifestEntry) -> dict[str, Any]:
    """Describe a row as one flat dict. A label that has the name of another key gets `label_` before it."""
    row = {f"label_{name}" if name in (*OWN_KEYS, *ROLES) else name: value for name, value in entry.labels.items()}
    row |= {"id": entry.id} | {name: getattr(entry, name) for name in OWN_KEYS}
    for role, source in entry.inputs.items():
        row[role] = find_input(folder, source) or Path(source.path)
    return row


def version_for(scorer: Scorer, entry: ManifestEntry) -> str:
    """Hash all that a score depends on, but for the result and the inputs, with which an entry never changes."""
    described = strict_json([sorted(entry.labels.items()), entry.expect_still])
    return f"{scorer.version}.{hashlib.sha256(described.encode()).hexdigest()[:12]}"


def read_scores(returned: Any) -> Scores:
    """Check what a scorer returned. True and False count as 1 and 0, and NaN as no value."""
    if not isinstance(returned, Mapping):
        raise RequestError(f'a scorer must return a dict such as {{"sharpness": 0.8}} (got {quote(returned)})')
    scores: Scores = {}
    for name, value in returned.items():
        try:
            number = math.nan if value is None else float(value)
        except (TypeError, ValueError, RuntimeError):
            number = None
        if number is None or isinstance(value, str) or not isinstance(name, str):
            raise RequestError(f"a score is a number, named by text (got {quote(name)}: {quote(value)})")
        scores[name] = None if math.isnan(number) else min(max(number, -LARGEST_SCORE), LARGEST_SCORE)
    return scores


def result_name(entry: ManifestEntry) -> str:
    """Name one result. A file that is deleted and made again keeps its name, but may have other pixels."""
    return f"{entry.file} {entry.sha256}"


class Embeddings:
    """The vectors of a scorer that compares rows, by `result_name`."""

    def __init__(self, folder: Path, scorer: Scorer, *, afresh: bool) -> None:
        self._path = folder / CACHE / f"{scorer.version}.npz"
        self.by_result: dict[str, np.ndarray] = {}
        if not afresh:
            # What cannot be read is computed again.
            unreadable = contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
            with unreadable, np.load(self._path) as stored:
                self.by_result = dict(zip(stored["files"].tolist(), stored["vectors"], strict=True))
        self._saved = len(self.by_result)

    def add(self, entry: ManifestEntry, embedded: Any) -> None:
        vector = np.asarray(embedded, np.float32)
        first = next(iter(self.by_result.values()), vector)
        if vector.shape != first.shape:
            raise RequestError(f"embed must always give one shape (got {vector.shape}, after {first.shape})")
        self.by_result[result_name(entry)] = vector

    def save(self) -> None:
        if len(self.by_result) > self._saved:
            buffer = io.BytesIO()
            np.savez(buffer, files=list(self.by_result), vectors=np.stack(list(self.by_result.values())))
            write_atomically(self._path, buffer.getvalue())
            self._saved = len(self.by_result)


class Scoring:
    """Some scorers at work on a manifest. With `afresh`, what they gave before is not used."""

    def __init__(self, manifest: Manifest, scorers: list[Scorer], *, afresh: bool = False) -> None:
        self._manifest = manifest
        self._scorers = scorers
        self._afresh = afresh
        self._embeddings = {
            scorer.name: Embeddings(manifest.folder, scorer, afresh=afresh)
            for scorer in scorers
            if scorer.compares_rows
        }
        self._seen: set[str | None] = set()  # files, in this run
        self._working: set[str] = set()  # the scorers that have scored any row
        self.superseded: set[str] = set()  # earlier scorers, whose names these have taken over
        self._replaced: dict[str, set[str]] = defaultdict(set)  # by scorer, the names that its last version gave
        self.failures: Counter[str] = Counter()  # by scorer
        self._first_errors: dict[str, Exception] = {}
        for entry in manifest.with_status("done"):
            self._working.update(scorer.name for scorer in scorers if self._is_known(scorer, entry))

    @property
    def has_scorers(self) -> bool:
        return bool(self._scorers)

    def score_all(self, save_if_due: Callable[[], None]) -> None:
        """Score each result that lacks a score, and then compare the rows. A scorer that works on none raises."""
        if not self._scorers:
            return
        done = self._manifest.with_status("done")
        for entry in progress("Scoring", done[:: max(len(done) // TRIAL_ROWS, 1)]):  # from all over the table
            self.score(entry)
        for scorer in self._scorers:
            if self.failures[scorer.name] and scorer.name not in self._working:
                raise self._first_errors[scorer.name]
        for entry in progress("Scoring", done):
            self.score(entry)
            save_if_due()
        for scorer in self._scorers:
            if scorer.compares_rows:
                self._compare(scorer)
            else:
                self._warn_if_idle(scorer)
        self._clear_away_earlier_versions(done)

    def score(self, entry: ManifestEntry) -> None:
        """Score one result. A scorer's error is kept with the row, so that it never stops the making of others."""
        if entry.file in self._seen:
            return
        self._seen.add(entry.file)
        due = [scorer for scorer in self._scorers if not self._is_known(scorer, entry)]
        if not due:
            return
        clip = open_result(self._manifest.folder, entry)
        for scorer in due:
            entry.score_errors.pop(scorer.name, None)
            try:
                scores = self._run(scorer, clip, entry)
            except Exception as error:
                self._note_error(scorer, entry, error)
                continue
            self._working.add(scorer.name)
            if scores is not None:
                self._keep(scorer, entry, scores)

    def save(self) -> None:
        for embeddings in self._embeddings.values():
            embeddings.save()
        for scorer in self._scorers:
            scorer.note_use()

    def _is_known(self, scorer: Scorer, entry: ManifestEntry) -> bool:
        if scorer.compares_rows:
            return result_name(entry) in self._embeddings[scorer.name].by_result
        earlier = entry.scorers.get(scorer.name)
        return not self._afresh and earlier is not None and earlier.version == version_for(scorer, entry)

    def _run(self, scorer: Scorer, clip: Clip, entry: ManifestEntry) -> Scores | None:
        """Return a row's scores, or None from a scorer that has only embedded it."""
        if scorer.compares_rows:
            self._embeddings[scorer.name].add(entry, scorer.function.embed(clip))
            return None
        if clip.format != "pt":
            clip.frames.flags.writeable = False  # the next scorer gets the same array
        return read_scores(scorer.function(clip, row_for_scorers(self._manifest.folder, entry)))

    def _note_error(self, scorer: Scorer, entry: ManifestEntry, error: Exception) -> None:
        self._forget(scorer.name, entry)
        entry.score_errors[scorer.name] = f"{type(error).__name__}: {error}"
        error.add_note(f"The scorer {scorer.name} was at line {entry.line}. Every result that was made is kept.")
        self._first_errors.setdefault(scorer.name, error)
        self.failures[scorer.name] += 1
        if self.failures[scorer.name] <= SHOWN_PROBLEMS:
            say(f"Line {entry.line} was not scored by {scorer.name}: {entry.score_errors[scorer.name]}")

    def _warn_if_idle(self, scorer: Scorer) -> None:
        runs = [entry.scorers[scorer.name] for entry in self._manifest.entries if scorer.name in entry.scorers]
        if runs and not any(run.names for run in runs):
            say(f"Warning: the scorer {scorer.name} gave no score, as it applies to none of these {len(runs)} row(s)")

    def _compare(self, scorer: Scorer) -> None:
        by_result = self._embeddings[scorer.name].by_result
        entries = [entry for entry in self._manifest.with_status("done") if result_name(entry) in by_result]
        if entries:
            vectors = np.stack([by_result[result_name(entry)] for entry in entries])
            compared = scorer.function.compare(vectors, [entry.row for entry in entries])
            for entry, scores in zip(entries, compared, strict=True):
                self._keep(scorer, entry, read_scores(scores))

    def _keep(self, scorer: Scorer, entry: ManifestEntry, scores: Scores) -> None:
        """Store scores. They replace those of the same names from an earlier run's scorer."""
        self._forget(scorer.name, entry)
        for other, run in list(entry.scorers.items()):
            if shared := scores.keys() & run.names:
                if any(other == each.name for each in self._scorers):
                    raise RequestError(
                        f"the scorers {other} and {scorer.name} both give {quote(min(shared))}: "
                        "wrap one in a function that renames it"
                    )
                entry.scorers[other] = ScorerRun(version="", names=[name for name in run.names if name not in shared])
                if other not in self.superseded and BEFORE_VERSION not in other:
                    say(
                        f"Warning: {quote(sorted(shared))} now come from the scorer {scorer.name}, and not from {other}"
                    )
                self.superseded.add(other)
        entry.scores = entry.scores | scores
        entry.scorers[scorer.name] = ScorerRun(version=version_for(scorer, entry), names=list(scores))
        entry.scorers[scorer.name].compares_rows = scorer.compares_rows

    def _forget(self, name: str, entry: ManifestEntry) -> None:
        self._replaced[name].update(entry.forget_scorer(name))

    def _clear_away_earlier_versions(self, done: list[ManifestEntry]) -> None:
        """Drop what is left of a lambda that has been edited, and name the scores that an edit has taken away."""
        present = {scorer.name for scorer in self._scorers}
        edited = {name for name in self.superseded if BEFORE_VERSION in name}
        for entry in done:
            for name in edited:
                self._forget(name, entry)
            for name in entry.score_errors.keys() - present:
                if BEFORE_VERSION in name:
                    del entry.score_errors[name]
        kept = {name for entry in done for name in entry.scores}
        for scorer, names in self._replaced.items():
            if gone := sorted(names - kept):
                say(f"Warning: the scores {quote(gone)} are dropped, as the scorer {scorer} no longer gives them")
        self._replaced.clear()
