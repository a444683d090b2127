"""One line of a data set's manifest. docs/reference/manifest.md describes each key.

Users keep these files, so a field is never renamed or removed, and a new one needs a default.
"""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from visualgen.errors import RequestError, quote

RowStatus = Literal["done", "pending", "rejected", "invalid", "blocked", "failed"]
Mode = Literal["image", "video", "continuation", "transfer", "forward_dynamics", "inverse_dynamics", "policy"]
Scores = dict[str, float | None]  # None stands for a number that was NaN

FROZEN_WARNING = "the clip is frozen"


class ModelIdentity(BaseModel):
    name: str
    fingerprint: str | None  # trtllm-serve tells none

    def __str__(self) -> str:
        return f"{self.name} (fingerprint {self.fingerprint or 'unknown'})"


class InputFile(BaseModel):
    """A file that a row is made from."""

    path: str  # where the row named it
    sha256: str
    copied_to: str  # its place in the set's folder, where it is put just before the row is made


class MediaShape(BaseModel):
    """What decoding a whole result found."""

    num_frames: int
    width: int
    height: int
    frame_rate: float | None  # a still has none


class ScorerRun(BaseModel):
    """Which scores a scorer gave, and when they can be used again."""

    version: str  # a hash of the scorer, a dot, and a hash of the row that it was shown
    names: list[str]
    compares_rows: bool = False  # then they hold only while the rows keep their order


class Attempt(BaseModel):
    """A result that was rejected."""

    seed: int
    reason: str
    file: str
    actions_file: str | None = None
    pruned: bool = False  # whether those two have been deleted
    flags: list[str] | None = None
    scores: Scores = {}
    receipt: dict[str, Any] | None = None


class ManifestEntry(BaseModel):
    """One line of the manifest, the journal or the retired list, in format 1. Keys are written in this order."""

    model_config = ConfigDict(extra="allow")  # what a user has added to a finished row stays

    format: Literal[1] = 1
    row: int
    line: int
    key: str | None
    prompt: str | None
    seed: Any  # an invalid row keeps whatever its cell held
    image: str | None
    labels: dict[str, Any]
    status: RowStatus
    error: str | None = None
    # These five belong to a row that is done.
    file: str | None = None
    bytes: int | None = None
    flags: list[str] | None = None
    model: ModelIdentity | None = None
    receipt: dict[str, Any] | None = None

    revision: int = 2  # release 1 wrote none, nor any key below
    mode: Mode | None = None  # None for a row that cannot be read
    request: dict[str, Any] | None = None  # the row's other settings, from which it can be made again
    inputs: dict[str, InputFile] = {}  # by role: image, video, actions, stats, or a hint's kind
    expect_still: bool = False
    shard: tuple[int, int] | None = None  # which part of the table this folder holds, and of how many
    history: list[Attempt] = []  # oldest first
    # The rest belong to a row that is done.
    sha256: str | None = None  # of the file; None for a result of release 1
    shape: MediaShape | None = None  # None for the pt format, and until release 1's row is decoded
    actions_file: str | None = None
    scores: Scores = {}
    scorers: dict[str, ScorerRun] = {}  # by the scorer's name
    score_errors: dict[str, str] = {}  # by the scorer's name

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        return upgrade_release_1(stored) if isinstance(stored, dict) and is_from_release_1(stored) else stored

    @property
    def id(self) -> str:
        """The row's name: the `id` that it was given, or else its key, or else its place."""
        return str(self.labels.get("id", self.key or f"row-{self.row}"))

    def forget_scorer(self, name: str) -> list[str]:
        """Drop the scores that a scorer gave, and return their names."""
        names = self.scorers.pop(name).names if name in self.scorers else []
        self.scores = {key: value for key, value in self.scores.items() if key not in names}
        return names

    @property
    def warnings(self) -> list[str]:
        """What the receipt warns of, and what the config could not have, but for a stillness that was meant."""
        receipt = self.receipt or {}
        runtime = receipt.get("runtime") or {}  # trtllm-serve tells nothing of it
        warnings = [*(receipt.get("warnings") or []), *(runtime.get("config_notes") or [])]
        if not self.expect_still:
            return warnings
        warnings = [warning for warning in warnings if not warning.startswith(FROZEN_WARNING)]
        if "moving" in (self.flags or []):
            warnings.append("the clip moves, though its row expects it to be still")
        return warnings


def is_from_release_1(stored: dict[str, Any]) -> bool:
    """Tell a line that release 1 wrote. Code that builds an entry leaves `format` to its default."""
    return "format" in stored and not (stored.get("revision") and "score_errors" in stored)


def upgrade_release_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in what release 1's line implies. A user's own key that now has a meaning, as `scores` has, gets `own_`."""
    names = list(ManifestEntry.model_fields)
    taken = names[names.index("revision") :]
    upgraded = {f"own_{key}" if key in taken else key: value for key, value in stored.items()}
    receipt = stored.get("receipt")
    if not isinstance(receipt, dict):
        return upgraded
    request = receipt.get("request") or {}
    output_type = request.get("output_type") or (request.get("extra_params") or {}).get("output_type")
    upgraded["mode"] = "image" if output_type == "image" else "video"
    sha256 = (receipt.get("input_image") or {}).get("sha256")
    if stored.get("image") and sha256:
        copied_to = f"inputs/{sha256[:16]}{Path(stored['image']).suffix.lower()}"
        upgraded["inputs"] = {"image": {"path": stored["image"], "sha256": sha256, "copied_to": copied_to}}
    return upgraded


def read_entries(path: Path, *, may_be_cut: bool = False) -> Iterator[ManifestEntry]:
    """Yield the entries of a file, if it exists. If it `may_be_cut` by a kill, a line that is not JSON is skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            foreign = f"line {number} of {path} is not from visualgen batch: mend it, or pass another --out"
            try:
                stored = json.loads(line)
            except ValueError:
                if may_be_cut:
                    continue
                raise RequestError(foreign) from None
            if not isinstance(stored, dict) or not {"format", "key", "status", "file", "bytes"} <= stored.keys():
                raise RequestError(foreign)
            if stored["format"] != 1:
                raise RequestError(f"{path} has format {quote(stored['format'])}, and this visualgen reads 1")
            try:
                yield ManifestEntry.model_validate(stored)
            except ValidationError as error:
                problem = error.errors()[0]
                key = ".".join(map(str, problem["loc"]))
                raise RequestError(f"{foreign} ({key}: {problem['msg']})") from None


def without_infinities(value: Any) -> Any:
    """Replace the numbers that JSON lacks, at any depth: NaN by null, and an infinity by its name as text."""
    if isinstance(value, dict):
        return {key: without_infinities(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_infinities(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value


def strict_json(document: Any) -> str:
    try:
        return json.dumps(document, allow_nan=False)
    except ValueError:  # rare, and the walk is slow
        return json.dumps(without_infinities(document))


def to_json_lines(entries: Iterable[ManifestEntry]) -> bytes:
    return "".join(strict_json(entry.model_dump()) + "\n" for entry in entries).encode()
