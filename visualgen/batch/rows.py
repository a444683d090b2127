"""From a table's records to requests, each with a key that stays the same from run to run."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from visualgen.batch.cells import read_cell
from visualgen.batch.table import Record, Table, column_name
from visualgen.client.bodies import image_body, video_body
from visualgen.errors import RequestError, quote, suggest
from visualgen.files import compact, read_bytes
from visualgen.media.formats import CLIPS, STILLS, check_format
from visualgen.media.images import MAX_IMAGE_BYTES, open_image
from visualgen.request import extras
from visualgen.request.prompt_files import PromptFile, read_prompt_file, read_text_only, unused_warning
from visualgen.request.prompts import names_a_file
from visualgen.server.wire import ImageBody, VideoBody, validate

ALIASES = {"image_reference": "image", "input_reference": "image"}
NOT_COLUMNS = {"n", "response_format", "video_reference", "audio_reference", *ALIASES}
COLUMNS = {"id", "image", *ImageBody.model_fields, *VideoBody.model_fields, *extras.SPECS} - NOT_COLUMNS
KINDS: dict[str, tuple[Any, str]] = {
    "prompt": (str | dict, "text"),
    "negative_prompt": (str | dict, "text"),
    "image": (str, "a path"),
    "format": (str, "a name"),
    "extra_params": (dict, "a JSON object"),
}
# A row that has the column overrides these settings of a request file too.
OVERRIDES = {"size": ("width", "height"), "fps": ("frame_rate",), "seconds": ("num_frames",)}
MOST_SUGGESTIONS = 20  # for files that are missing: each compares a name with the whole folder


@dataclass
class Row:
    number: int
    line: int
    labels: dict[str, Any]
    fields: dict[str, Any] = field(default_factory=dict)  # with the prompt, the seed and the format
    image: Path | None = None
    image_sha256: str | None = None
    key: str | None = None  # None if the row cannot be read
    problem: str | None = None
    warnings: list[str] = field(default_factory=list)  # about the files that it names

    @property
    def still(self) -> bool:
        return self.fields["format"] in STILLS or self.fields.get("extra_params", {}).get("output_type") == "image"

    def body(self, *, with_image: bool = True) -> dict[str, Any]:
        fields = dict(self.fields)
        prompt, seed = fields.pop("prompt"), fields.pop("seed")
        if self.still:
            return image_body(prompt, seed, fields)
        data = read_image(self.image) if self.image and with_image else None
        if data and hashlib.sha256(data).hexdigest() != self.image_sha256:
            raise RequestError(f"image: {self.image} has changed since this run began")
        return video_body(prompt, data, seed, fields)

    def file_name(self, format: str) -> str:
        words = re.findall(r"[a-z0-9]+", str(self.labels.get("id", self.fields["prompt"][:200])).lower())
        return f"{'-'.join(words)[:40].rstrip('-') or 'row'}-{self.key}.{format}"


def read_image(path: Path) -> bytes:
    try:
        return read_bytes(path, MAX_IMAGE_BYTES)
    except ValueError as error:
        raise RequestError(f"image: {error}") from None


def check_columns(table: Table, labels: set[str]) -> None:
    lines = {name: record.line for record in reversed(table.records) for name in record.cells}
    if unknown := min(lines.keys() - COLUMNS - ALIASES.keys() - labels, default=None):
        raise RequestError(
            f"line {lines[unknown]}: unknown column {quote(unknown)}{suggest(unknown, COLUMNS) or '.'} "
            f"To keep it in the manifest as a label, pass --label {quote(unknown)}"
        )
    if absent := min(labels - lines.keys(), default=None):
        raise RequestError(f"--label: no row has a value under {quote(absent)}{suggest(absent, lines)}")


def gather_extras(fields: dict[str, Any]) -> dict[str, Any]:
    """The row's extra_params, with the keys that have columns of their own. All are taken out of `fields`."""
    gathered = dict(fields.pop("extra_params", {}))
    for name in fields.keys() & extras.SPECS.keys():
        value = fields.pop(name)
        if gathered.setdefault(name, value) != value:
            raise RequestError(f"{name} has a column, and another value in extra_params")
    if problem := next(extras.find_problems(gathered), None):
        raise RequestError(problem)
    return gathered


def with_request(fields: dict[str, Any], request: PromptFile) -> dict[str, Any]:
    """A row's fields, with its prompt file's text, and that file's settings wherever the row has none."""
    merged = request.under(fields) | {"prompt": request.prompt}
    for column in OVERRIDES.keys() & fields.keys():
        for name in set(OVERRIDES[column]) - fields.keys():
            merged.pop(name, None)
    if image := request.first_frame(fields.get("image")):
        merged["image"] = image
    return merged


class RowReader:
    """Paths are relative to `folder`. A file that many rows name is read once."""

    def __init__(self, folder: Path, format: str, labels: set[str]) -> None:
        self._folder, self._format, self._labels = folder, format, labels
        self._read_request = cache(read_prompt_file)
        self._read_text = cache(read_text_only)
        self._hash = cache(self._check_image)
        self._repeats: Counter[str] = Counter()
        self._missing = 0

    def read(self, number: int, record: Record) -> Row:
        row = Row(number, record.line, {name: cell for name, cell in record.cells.items() if name in self._labels})
        try:
            if record.problem:
                raise RequestError(record.problem)
            self._fill(row, {name: cell for name, cell in record.cells.items() if name not in self._labels})
            self._identify(row)
        except RequestError as error:
            row.problem = str(error)
        return row

    def _path(self, text: str) -> Path:
        path = self._folder / Path(text.strip().strip('"')).expanduser()  # Windows' "Copy as path" adds quotes
        path = path if path.exists() else Path(str(path).replace("\\", "/"))
        if not path.exists():
            self._missing += 1
            if self._missing > MOST_SUGGESTIONS:
                raise ValueError(f"there is no file {path}")
        return path

    @staticmethod
    def _check_image(path: Path) -> str:
        data = read_image(path)
        open_image(data)
        return hashlib.sha256(data).hexdigest()

    def _value(self, row: Row, name: str, value: Any) -> Any:
        if name in KINDS and not isinstance(value, KINDS[name][0]):
            raise ValueError(f"it must be {KINDS[name][1]} (got {quote(value)})")
        if name == "image":
            return self._path(value)
        if name == "format":
            return check_format(value)
        if name not in ("prompt", "negative_prompt"):
            return value
        if not (isinstance(value, str) and names_a_file(value)):
            return PromptFile(compact(value)) if name == "prompt" else compact(value)
        path = self._path(value)
        if name == "prompt":
            request = self._read_request(path)
            row.warnings += unused_warning(path, request.unused)
            return request
        text, warnings = self._read_text(path, name)
        row.warnings += warnings
        return text

    def _fill(self, row: Row, cells: dict[str, Any]) -> None:
        if len(cells.keys() & {"image", *ALIASES}) > 1:
            raise RequestError("it names more than one image")
        fields = {}
        for column, cell in cells.items():
            name = ALIASES.get(column, column)
            try:
                if cell != "" or name == "negative_prompt":
                    fields[name] = self._value(row, name, read_cell(name, cell))
            except (ValueError, OSError, RuntimeError) as error:  # the last two, from an impossible path
                raise RequestError(f"{column}: {error}") from None
        if "prompt" not in fields:
            raise RequestError("it has no prompt")
        if gathered := gather_extras(fields):
            fields["extra_params"] = gathered
        fields = with_request(fields, fields["prompt"])
        wants_still = fields.get("extra_params", {}).get("output_type") == "image"
        fields.setdefault("format", "png" if wants_still and self._format in CLIPS else self._format)
        row.image, row.fields = fields.pop("image", None), fields
        if row.image and row.still:
            raise RequestError(f"an image starts a clip, but this row asks for a still ({fields['format']})")
        row.image_sha256 = self._hash(row.image) if row.image else None

    def _identify(self, row: Row) -> None:
        """The key follows the id and the request, not the row's place: rows may be added, dropped and sorted."""
        identity = json.dumps([str(row.labels.get("id", "")), row.fields, row.image_sha256], sort_keys=True)
        request = hashlib.sha256(identity.encode()).hexdigest()
        digest = hashlib.sha256(f"{request} {self._repeats[request]}".encode()).hexdigest()
        row.fields.setdefault("seed", int(digest[-12:], 16))  # short enough for a spreadsheet to hold
        validate(ImageBody if row.still else VideoBody, row.body(with_image=False))
        self._repeats[request] += 1
        row.key = digest[:12]


def read_rows(table: Table, folder: Path, format: str, labels: Sequence[str]) -> Iterator[Row]:
    """A label is never a setting, whatever its name."""
    kept = {column_name(label) for label in labels}
    check_columns(table, kept)
    reader = RowReader(folder, format, kept | {"id"})
    return (reader.read(number, record) for number, record in enumerate(table.records, start=1))
