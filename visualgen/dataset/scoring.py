"""Runs scorers over a set's results, and keeps their numbers in the manifest, so that none is computed twice."""

import contextlib
import hashlib
import io
import math
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from visualgen.client.results import Clip
from visualgen.dataset.entries import ManifestEntry, ScorerRun, Scores, strict_json
from visualgen.dataset.inputs import ROLES
from visualgen.dataset.manifest import Manifest
from visualgen.dataset.messages import SHOWN_PROBLEMS, progress, say
from visualgen.dataset.scorer_names import Scorer
from visualgen.dataset.stored import find_input, open_result
from visualgen.errors import RequestError, quote
from visualgen.files import write_atomically

CACHE = ".cache"
OWN_KEYS = ("prompt", "seed", "mode", "expect_still")
FAILURES_AT_THE_START = 3  # after which it is the scorer that is broken, and not the rows


def row_for_scorers(folder: Path, entry: ManifestEntry) -> dict[str, Any]:
    """Describe a row as one flat dict. A label that has the name of another key gets `label_` before it."""
    row = {f"label_{name}" if name in (*OWN_KEYS, *ROLES) else name: value for name, value in entry.labels.items()}
    row |= {"id": entry.id} | {name: getattr(entry, name) for name in OWN_KEYS}
    for role, source in entry.inputs.items():
        row[role] = find_input(folder, source) or Path(source.path)
    return row


def version_for(scorer: Scorer, entry: ManifestEntry) -> str:
    """Hash all that a score depends on, but for the result and the inputs, with which an entry never changes."""
    described = strict_json([scorer.version, sorted(entry.labels.items()), entry.expect_still])
    return hashlib.sha256(described.encode()).hexdigest()[:12]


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
        scores[name] = number if math.isfinite(number) else None
    return scores


class Embeddings:
    """The vectors of a scorer that compares rows, by the name of each result's file."""

    def __init__(self, folder: Path, scorer: Scorer, *, afresh: bool) -> None:
        self._path = folder / CACHE / f"{scorer.version}.npz"
        self.by_file: dict[str, np.ndarray] = {}
        if not afresh:
            # What cannot be read is computed again.
            unreadable = contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
            with unreadable, np.load(self._path) as stored:
                self.by_file = dict(zip(stored["files"].tolist(), stored["vectors"], strict=True))
        self._saved = len(self.by_file)

    def save(self) -> None:
        if len(self.by_file) > self._saved:
            buffer = io.BytesIO()
            np.savez(buffer, files=list(self.by_file), vectors=np.stack(list(self.by_file.values())))
            write_atomically(self._path, buffer.getvalue())
            self._saved = len(self.by_file)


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
        self.failures: Counter[str] = Counter()  # by scorer
        self._first_errors: dict[str, Exception] = {}
        for entry in manifest.with_status("done"):
            self._working.update(scorer.name for scorer in scorers if self._is_known(scorer, entry))

    def score_all(self, save_if_due: Callable[[], None]) -> None:
        """Score each result that lacks a score, and then compare the rows."""
        if not self._scorers:
            return
        for entry in progress("Scoring", self._manifest.with_status("done")):
            self.score(entry)
            save_if_due()
        for scorer in self._scorers:
            if self.failures[scorer.name] and scorer.name not in self._working:
                raise self._first_errors[scorer.name]
            if scorer.compares_rows:
                self._compare(scorer)
            else:
                self._warn_if_idle(scorer)

    def score(self, entry: ManifestEntry) -> None:
        """Score one result. A scorer's error is kept with the row, and raised if the scorer has never worked."""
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
            return entry.file in self._embeddings[scorer.name].by_file
        earlier = entry.scorers.get(scorer.name)
        return not self._afresh and earlier is not None and earlier.version == version_for(scorer, entry)

    def _run(self, scorer: Scorer, clip: Clip, entry: ManifestEntry) -> Scores | None:
        """Return a row's scores, or None from a scorer that has only embedded it."""
        if scorer.compares_rows:
            self._embeddings[scorer.name].by_file[str(entry.file)] = np.asarray(scorer.function.embed(clip), np.float32)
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
        if scorer.name not in self._working and self.failures[scorer.name] >= FAILURES_AT_THE_START:
            raise error
        if self.failures[scorer.name] <= SHOWN_PROBLEMS:
            say(f"Line {entry.line} was not scored by {scorer.name}: {entry.score_errors[scorer.name]}")

    def _warn_if_idle(self, scorer: Scorer) -> None:
        runs = [entry.scorers[scorer.name] for entry in self._manifest.entries if scorer.name in entry.scorers]
        if runs and not any(run.names for run in runs):
            say(f"Warning: the scorer {scorer.name} gave no score, as it applies to none of these {len(runs)} row(s)")

    def _compare(self, scorer: Scorer) -> None:
        by_file = self._embeddings[scorer.name].by_file
        entries = [entry for entry in self._manifest.with_status("done") if entry.file in by_file]
        if entries:
            vectors = np.stack([by_file[str(entry.file)] for entry in entries])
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
        entry.scores = entry.scores | scores
        entry.scorers[scorer.name] = ScorerRun(version=version_for(scorer, entry), names=list(scores))

    def _forget(self, name: str, entry: ManifestEntry) -> None:
        if earlier := entry.scorers.pop(name, None):
            entry.scores = {key: value for key, value in entry.scores.items() if key not in earlier.names}
