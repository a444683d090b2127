"""The review page: one HTML file that holds every row as JSON, and a script that shows some of them at a time.

All that a user wrote travels in that JSON, as text. So does a seed, since JavaScript would round one of 64 bits.
"""

import base64
import contextlib
import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote as quote_url

from visualgen.dataset.entries import Attempt, InputFile, ManifestEntry, Scores
from visualgen.dataset.review.previews import VIDEOS, find_preview, may_need_preview
from visualgen.dataset.review.samples import UNREADABLE
from visualgen.dataset.review.wording import TEMPLATES, as_text, count_flagged, count_statuses
from visualgen.dataset.setups import setup_of
from visualgen.dataset.stored import inside

SCRIPT = Path(__file__).with_name("page.js")
STYLE = Path(__file__).with_name("page.css")

PICTURES = (".png", ".jpeg", ".jpg", ".webp", ".gif", ".avif", ".bmp")

# In characters. The rows share TEXT_BUDGET, so that a prompt or an error is cut sooner in a larger set.
LONGEST_NAME = 200
LONGEST_TEXT = 4000
SHORTEST_CUT = 400
TEXT_BUDGET = 20_000_000

Json = dict[str, Any]


def render_page(folder: Path, entries: Sequence[ManifestEntry]) -> bytes:
    """Fill in the template. Its policy lets only this script and this style run, and loads nothing from elsewhere."""
    script = SCRIPT.read_text(encoding="utf-8")
    style = STYLE.read_text(encoding="utf-8")
    rows = json.dumps(describe_rows(folder, entries), separators=(",", ":"), allow_nan=False)
    page = TEMPLATES.get_template("page.html.jinja").render(
        name=folder.resolve().name,
        total=len(entries),
        counts=count_statuses(entries),
        flagged=count_flagged(entries),
        rows=rows.replace("<", "\\u003c"),  # or a prompt could end its element
        script=script,
        script_hash=hash_for_policy(script),
        style=style,
        style_hash=hash_for_policy(style),
    )
    return page.encode(errors="replace")


def hash_for_policy(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def describe_rows(folder: Path, entries: Sequence[ManifestEntry]) -> list[Json]:
    """Return what the script needs of each row. A row's set-up is named only if there are several."""
    longest = min(LONGEST_TEXT, max(SHORTEST_CUT, TEXT_BUDGET // max(len(entries), 1)))
    describer = RowDescriber(folder, longest)
    rows = [describer.row(entry) for entry in entries]
    setups = [setup.name if (setup := setup_of(entry.receipt)) else None for entry in entries]
    if len(set(setups) - {None}) > 1:
        for row, name in zip(rows, setups, strict=True):
            row["setup"] = name
    return rows


class RowDescriber:
    """Turns entries into the page's JSON. Names go in pairs and not in objects, whose keys JavaScript reorders."""

    def __init__(self, folder: Path, longest: int) -> None:
        self.folder = folder
        self.longest = longest
        self.inputs: dict[str, Json | None] = {}  # by `copied_to`, since many rows may share one

    def row(self, entry: ManifestEntry) -> Json:
        labels = [(name, value) for name, value in entry.labels.items() if name != "id"]
        row = {
            "row": entry.row,
            "line": entry.line,
            "id": short(entry.id),
            "status": entry.status,
            "mode": entry.mode,
            "prompt": self.text(entry.prompt or ""),
            "seed": None if entry.seed is None else short(entry.seed),
            "labels": [[short(name), short(value)] for name, value in labels if value is not None],
            "scores": describe_scores(entry.scores),
            "flags": [short(flag) for flag in entry.flags or []],
            "warnings": [self.text(warning) for warning in entry.warnings],
            "error": self.text(entry.error or ""),
            "scoreErrors": [[short(name), self.text(error)] for name, error in entry.score_errors.items()],
            "inputs": [[short(role), media] for role, source in entry.inputs.items() if (media := self.input(source))],
            "history": [self.attempt(attempt) for attempt in entry.history],
        }
        if entry.status == "done" and entry.file:
            row["result"] = self.media(entry.file)
            row["actions"] = self.media(entry.actions_file) if entry.actions_file else None
            row["mark"] = mark_of(entry)
            row["aspect"] = round(entry.shape.width / entry.shape.height, 3) if entry.shape else None
        return without_empty(row)

    def attempt(self, attempt: Attempt) -> Json:
        described = {
            "seed": short(attempt.seed),
            "reason": self.text(attempt.reason),
            "flags": [short(flag) for flag in attempt.flags or []],
            "scores": describe_scores(attempt.scores),
            "result": None if attempt.pruned else self.media(attempt.file),
        }
        return without_empty(described)

    def input(self, source: InputFile) -> Json | None:
        """Describe the set's copy of an input, if it has one."""
        if source.copied_to not in self.inputs:
            self.inputs[source.copied_to] = None
            with contextlib.suppress(*UNREADABLE):
                if inside(self.folder, source.copied_to).is_file():
                    self.inputs[source.copied_to] = self.media(source.copied_to)
        return self.inputs[source.copied_to]

    def media(self, file: str) -> Json | None:
        """Give a file's address, the element that shows it, and any preview. One outside the folder gets none."""
        try:
            inside(self.folder, file)
            url = quote_url(file)
        except ValueError:  # which a RequestError is, and what a name that is not Unicode raises
            return None
        preview = find_preview(self.folder, file) if may_need_preview(file) else None
        suffix = PurePosixPath(preview or file).suffix
        tag = "img" if suffix in PICTURES else "video" if suffix in VIDEOS else None
        return without_empty({"url": url, "tag": tag, "preview": preview and quote_url(preview)})

    def text(self, value: Any) -> str:
        return as_text(value, self.longest)


def short(value: Any) -> str:
    return as_text(value, LONGEST_NAME)


def describe_scores(scores: Scores) -> list[list[Any]]:
    return [[short(name), value if value is None or math.isfinite(value) else None] for name, value in scores.items()]


def mark_of(entry: ManifestEntry) -> str:
    """Name a result in the browser's storage. Another set may have a file of the same name, but not its receipt."""
    identity = ascii((entry.file, entry.bytes, (entry.receipt or {}).get("id")))
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def without_empty(described: Json) -> Json:
    return {key: value for key, value in described.items() if value not in (None, "", [])}
