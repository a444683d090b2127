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
from visualgen.client.bodies import image_body, image_bytes, video_body
from visualgen.errors import RequestError
from visualgen.files import compact, read_bytes
from visualgen.hints import quote, suggest
from visualgen.media.formats import STILLS, check_format
from visualgen.media.images import MAX_IMAGE_BYTES, open_image
from visualgen.request import extras
from visualgen.request.prompts import names_a_file, read_prompt
from visualgen.server.wire import ImageBody, VideoBody, validate

ALIASES = {"image_reference": "image", "input_reference": "image"}
NOT_COLUMNS = {"n", "response_format", "video_reference", "audio_reference", *ALIASES}
COLUMNS = {"id", "image", *ImageBody.model_fields, *VideoBody.model_fields, *extras.SPECS} - NOT_COLUMNS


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
    seen = {name: record.line for record in reversed(table.records) for name in record.cells}
    for name in seen.keys() - COLUMNS - ALIASES.keys() - labels:
        raise RequestError(
            f"line {seen[name]}: unknown column {quote(name)}{suggest(name, COLUMNS) or '.'} "
            f"To keep it in the manifest as a label, pass --label {quote(name)}"
        )
    for name in labels - seen.keys():
        raise RequestError(f"--label: no row has a value under {quote(name)}{suggest(name, seen)}")


class RowReader:
    """Paths are relative to `folder`. A file that many rows name is read once."""

    def __init__(self, folder: Path, format: str) -> None:
        self._folder, self._format = folder, format
        self._prompt, self._hash = cache(read_prompt), cache(self._check_image)
        self._repeats: Counter[str] = Counter()

    def _path(self, text: str) -> Path:
        path = self._folder / Path(text.strip().strip('"')).expanduser()  # Windows' "Copy as path" adds quotes
        return path if path.exists() else Path(str(path).replace("\\", "/"))

    @staticmethod
    def _check_image(path: Path) -> str:
        data = read_image(path)
        open_image(image_bytes(data))
        return hashlib.sha256(data).hexdigest()

    def _read(self, name: str, cell: Any) -> Any:
        try:
            value = read_cell(name, cell)
            if name == "image" and not isinstance(value, str):
                raise ValueError(f"it must be a path (got {quote(value)})")
            if name == "extra_params" and not isinstance(value, dict):
                raise ValueError(f"it must be a JSON object (got {quote(value)})")
            if name in ("prompt", "negative_prompt") and isinstance(value, dict | str):
                return (
                    self._prompt(self._path(value))
                    if isinstance(value, str) and names_a_file(value)
                    else compact(value)
                )
            return self._path(value) if name == "image" else check_format(str(value)) if name == "format" else value
        except (ValueError, OSError, RuntimeError) as error:  # the last two, from an impossible path
            raise RequestError(f"{name}: {error}") from None

    def fill(self, row: Row, cells: dict[str, Any]) -> None:
        if len(cells.keys() & {"image", *ALIASES}) > 1:
            raise RequestError("it names more than one image")
        named = {ALIASES.get(name, name): cell for name, cell in cells.items()}
        fields = {
            name: self._read(name, cell) for name, cell in named.items() if cell != "" or name == "negative_prompt"
        }
        if not isinstance(fields.get("prompt"), str):
            raise RequestError(
                f"prompt: it must be text (got {quote(fields['prompt'])})" if "prompt" in fields else "it has no prompt"
            )
        for name in sorted(fields.keys() & extras.SPECS.keys()):
            if fields.setdefault("extra_params", {}).setdefault(name, value := fields.pop(name)) != value:
                raise RequestError(f"{name} has a column, and another value in extra_params")
        for problem in extras.find_problems(fields.get("extra_params", {})):
            raise RequestError(problem)
        wants_still = fields.get("extra_params", {}).get("output_type") == "image"
        fields.setdefault("format", "png" if wants_still and self._format in ("mp4", "avi") else self._format)
        row.image, row.fields = fields.pop("image", None), fields
        if row.image and row.still:
            raise RequestError(f"an image starts a clip, but this row asks for a still ({fields['format']})")
        row.image_sha256 = self._hash(row.image) if row.image else None

        # The key follows the request, not the row's place: rows may be added, dropped and sorted between runs.
        request = hashlib.sha256(json.dumps([fields, row.image_sha256], sort_keys=True).encode()).hexdigest()
        digest = hashlib.sha256(f"{request} {self._repeats[request]}".encode()).hexdigest()
        fields.setdefault("seed", int(digest[-12:], 16))  # short enough for a spreadsheet to hold
        validate(ImageBody if row.still else VideoBody, row.body(with_image=False))
        self._repeats[request] += 1
        row.key = digest[:12]


def read_rows(table: Table, folder: Path, format: str, labels: Sequence[str]) -> Iterator[Row]:
    kept, reader = {column_name(label) for label in labels}, RowReader(folder, format)
    check_columns(table, kept)
    for number, record in enumerate(table.records, start=1):
        yield read_row(number, record, kept | {"id"}, reader)


def read_row(number: int, record: Record, labels: set[str], reader: RowReader) -> Row:
    row = Row(number, record.line, {name: cell for name, cell in record.cells.items() if name in labels})
    try:
        if record.problem:
            raise RequestError(record.problem)
        reader.fill(
            row, {name: cell for name, cell in record.cells.items() if name != "id" and name in {*COLUMNS, *ALIASES}}
        )
    except RequestError as error:
        row.problem = str(error)
    return row
