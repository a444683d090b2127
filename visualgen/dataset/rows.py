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

from visualgen.client.bodies import image_body, video_body
from visualgen.dataset.table import ParsedTable, Record, column_name, read_cell
from visualgen.errors import RequestError, quote, suggest
from visualgen.files import compact, read_bytes
from visualgen.media.formats import CLIPS, STILLS, check_format
from visualgen.media.images import MAX_IMAGE_BYTES, open_image
from visualgen.request import extras
from visualgen.request.prompt_files import PromptFile, read_prompt_file, read_text_only, unused_warning
from visualgen.request.prompts import names_a_file
from visualgen.server.wire import ImageBody, VideoBody, validate

ALIASES = {"image_reference": "image", "input_reference": "image"}
# Request fields that no column may have as its name.
NOT_COLUMNS = {"n", "response_format", "video_reference", "audio_reference", *ALIASES}
COLUMNS = {"id", "image", *ImageBody.model_fields, *VideoBody.model_fields, *extras.SPECS} - NOT_COLUMNS
# The type that a JSON cell must have in these columns, and its name in a message.
CELL_TYPES: dict[str, tuple[Any, str]] = {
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
class BatchRow:
    """One request of a batch, or the reason that its record could not be made into one."""

    number: int  # from 1
    line: int  # in the table's file
    labels: dict[str, Any]
    fields: dict[str, Any] = field(default_factory=dict)  # with the prompt, the seed and the format
    image: Path | None = None
    image_sha256: str | None = None
    key: str | None = None  # None if the row cannot be read
    problem: str | None = None
    warnings: list[str] = field(default_factory=list)  # about the files that it names

    @property
    def is_still(self) -> bool:
        return self.fields["format"] in STILLS or asks_for_still(self.fields)

    def body(self, *, with_image: bool = True) -> dict[str, Any]:
        """Build the HTTP request's body. The image is read again each time, so that rows take little memory."""
        fields = dict(self.fields)
        prompt = fields.pop("prompt")
        seed = fields.pop("seed")
        if self.is_still:
            return image_body(prompt, seed, fields)
        image = None
        if self.image and with_image:
            image = read_image(self.image)
            if hashlib.sha256(image).hexdigest() != self.image_sha256:
                raise RequestError(f"image: {self.image} has changed since this run began")
        return video_body(prompt, image, seed, fields)

    def file_name(self, format: str) -> str:
        """Name the result's file by the row's id, or else the start of its prompt, and by its key."""
        title = str(self.labels.get("id", self.fields["prompt"][:200]))
        words = re.findall(r"[a-z0-9]+", title.lower())
        stem = "-".join(words)[:40].rstrip("-") if words else "row"
        return f"{stem}-{self.key}.{format}"


def asks_for_still(fields: dict[str, Any]) -> bool:
    return fields.get("extra_params", {}).get("output_type") == "image"


def read_image(path: Path) -> bytes:
    try:
        return read_bytes(path, MAX_IMAGE_BYTES)
    except ValueError as error:
        raise RequestError(f"image: {error}") from None


def hash_image(path: Path) -> str:
    """Check that an image can be decoded, and return its file's SHA-256."""
    data = read_image(path)
    open_image(data)
    return hashlib.sha256(data).hexdigest()


def check_columns(table: ParsedTable, labels: set[str]) -> None:
    """Refuse a column that is neither a setting nor a label, and a label that is no column."""
    first_lines: dict[str, int] = {}
    for record in table.records:
        for name in record.cells:
            first_lines.setdefault(name, record.line)
    unknown = first_lines.keys() - COLUMNS - ALIASES.keys() - labels
    if name := min(unknown, default=""):
        raise RequestError(
            f"line {first_lines[name]}: unknown column {quote(name)}{suggest(name, COLUMNS) or '.'} "
            f"To keep it in the manifest as a label, pass --label {quote(name)}"
        )
    absent = labels - first_lines.keys()
    if name := min(absent, default=""):
        raise RequestError(f"--label: no row has a value under {quote(name)}{suggest(name, first_lines)}")


def pop_extra_params(fields: dict[str, Any]) -> dict[str, Any]:
    """Take extra_params out of `fields`, together with those of its keys that have columns of their own."""
    gathered = dict(fields.pop("extra_params", {}))
    for name in fields.keys() & extras.SPECS.keys():
        value = fields.pop(name)
        if gathered.setdefault(name, value) != value:
            raise RequestError(f"{name} has a column, and another value in extra_params")
    if problem := next(extras.find_problems(gathered), None):
        raise RequestError(problem)
    return gathered


def merge_prompt_file(fields: dict[str, Any], request: PromptFile) -> dict[str, Any]:
    """Return a row's fields with its prompt file's text, and with that file's settings wherever the row has none."""
    merged = request.under(fields) | {"prompt": request.prompt}
    for column in OVERRIDES.keys() & fields.keys():
        for name in set(OVERRIDES[column]) - fields.keys():
            merged.pop(name, None)
    if image := request.first_frame(fields.get("image")):
        merged["image"] = image
    return merged


class RowReader:
    """Makes rows from one table's records. Paths are relative to `folder`. A file that many rows name is read once."""

    def __init__(self, folder: Path, default_format: str, labels: set[str]) -> None:
        self._folder = folder
        self._default_format = default_format
        self._labels = labels
        self._read_prompt_file = cache(read_prompt_file)
        self._read_text_only = cache(read_text_only)
        self._hash_image = cache(hash_image)
        self._repeats: Counter[str] = Counter()  # how many rows so far have made each request
        self._missing_files = 0

    def read(self, number: int, record: Record) -> BatchRow:
        labels = {name: cell for name, cell in record.cells.items() if name in self._labels}
        settings = {name: cell for name, cell in record.cells.items() if name not in self._labels}
        row = BatchRow(number, record.line, labels, problem=record.problem)
        if row.problem:
            return row
        try:
            self._fill(row, settings)
            self._identify(row)
        except RequestError as error:
            row.problem = str(error)
        return row

    def _fill(self, row: BatchRow, cells: dict[str, Any]) -> None:
        """Set the row's fields and image from its cells."""
        if len(cells.keys() & {"image", *ALIASES}) > 1:
            raise RequestError("it names more than one image")
        fields = {}
        for column, cell in cells.items():
            name = ALIASES.get(column, column)
            if cell == "" and name != "negative_prompt":  # an empty negative prompt replaces the built-in one
                continue
            try:
                fields[name] = self._read_field(row, name, read_cell(name, cell))
            except (ValueError, OSError, RuntimeError) as error:  # the last two, from an impossible path
                raise RequestError(f"{column}: {error}") from None
        if "prompt" not in fields:
            raise RequestError("it has no prompt")
        if extra_params := pop_extra_params(fields):
            fields["extra_params"] = extra_params
        fields = merge_prompt_file(fields, fields["prompt"])
        if asks_for_still(fields) and self._default_format in CLIPS:
            fields.setdefault("format", "png")
        else:
            fields.setdefault("format", self._default_format)
        row.image = fields.pop("image", None)
        row.fields = fields
        if row.image:
            if row.is_still:
                raise RequestError(f"an image starts a clip, but this row asks for a still ({fields['format']})")
            row.image_sha256 = self._hash_image(row.image)

    def _read_field(self, row: BatchRow, name: str, value: Any) -> Any:
        """Check a cell's type, and follow it to the file that it names, if any."""
        if name in CELL_TYPES:
            cell_type, type_name = CELL_TYPES[name]
            if not isinstance(value, cell_type):
                raise ValueError(f"it must be {type_name} (got {quote(value)})")
        if name == "image":
            return self._find_file(value)
        if name == "format":
            return check_format(value)
        if name == "prompt":
            return self._read_prompt(row, value)
        if name == "negative_prompt":
            return self._read_negative_prompt(row, value)
        return value

    def _read_prompt(self, row: BatchRow, value: str | dict[str, Any]) -> PromptFile:
        if isinstance(value, dict) or not names_a_file(value):
            return PromptFile(compact(value))
        path = self._find_file(value)
        request = self._read_prompt_file(path)
        row.warnings += unused_warning(path, request.unused)
        return request

    def _read_negative_prompt(self, row: BatchRow, value: str | dict[str, Any]) -> str:
        if isinstance(value, dict) or not names_a_file(value):
            return compact(value)
        text, warnings = self._read_text_only(self._find_file(value), "negative_prompt")
        row.warnings += warnings
        return text

    def _find_file(self, text: str) -> Path:
        """Resolve a cell's path. A missing file is left for its reader to refuse, which suggests a similar name."""
        path = self._folder / Path(text.strip().strip('"')).expanduser()  # Windows' "Copy as path" adds quotes
        if not path.exists():
            path = Path(str(path).replace("\\", "/"))
        if not path.exists():
            self._missing_files += 1
            if self._missing_files > MOST_SUGGESTIONS:
                raise ValueError(f"there is no file {path}")
        return path

    def _identify(self, row: BatchRow) -> None:
        """Give the row its key, and a seed if it has none, and check its request.

        The key follows the id and the request, not the row's place, so rows may be added, dropped and sorted.
        Stored data sets name keys: a change to this hash would make all their rows again.
        """
        identity = json.dumps([str(row.labels.get("id", "")), row.fields, row.image_sha256], sort_keys=True)
        request = hashlib.sha256(identity.encode()).hexdigest()
        digest = hashlib.sha256(f"{request} {self._repeats[request]}".encode()).hexdigest()
        row.fields.setdefault("seed", int(digest[-12:], 16))  # short enough for a spreadsheet to hold
        validate(ImageBody if row.is_still else VideoBody, row.body(with_image=False))
        self._repeats[request] += 1
        row.key = digest[:12]


def read_rows(table: ParsedTable, folder: Path, format: str, labels: Sequence[str]) -> Iterator[BatchRow]:
    """Check the table's columns now, and make its rows as they are asked for. A label is never a setting."""
    kept = {column_name(label) for label in labels}
    check_columns(table, kept)
    reader = RowReader(folder, format, kept | {"id"})
    return (reader.read(number, record) for number, record in enumerate(table.records, start=1))
