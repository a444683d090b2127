"""From a table's records to requests, each with a key that stays the same from run to run."""

import hashlib
import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from visualgen.dataset.cells import EXTRA_SPECS, read_cell
from visualgen.dataset.inputs import ROLES, describe_input, save_object
from visualgen.dataset.modes import (
    CALL_COLUMNS,
    MODE_COLUMNS,
    find_conflict,
    imply_mode,
    read_computed_hint,
    spell_as_extras,
)
from visualgen.dataset.python_rows import as_json
from visualgen.dataset.row import BatchRow, asks_for_still, seed_from
from visualgen.dataset.table import ParsedTable, Record, column_name
from visualgen.errors import LONGEST_QUOTE, RequestError, printable, quote, suggest
from visualgen.files import compact
from visualgen.media.formats import CLIPS, check_format
from visualgen.request import extras
from visualgen.request.field_names import suggest_field
from visualgen.request.modes import HINT_KINDS
from visualgen.request.named_files import NamedFiles
from visualgen.request.prompt_files import PromptFile, read_prompt_file, read_text_only, unused_warning
from visualgen.request.prompts import names_a_file
from visualgen.server.wire import ImageBody, VideoBody, validate

ALIASES = {"image_reference": "image", "input_reference": "image", "video_reference": "video"}
# Request fields that no column may have as its name.
NOT_COLUMNS = {"n", "response_format", "audio_reference", *ALIASES}
REQUEST_FIELDS = {*ImageBody.model_fields, *VideoBody.model_fields} - NOT_COLUMNS
COLUMNS = {"id", "labels", "expect_still", *ROLES, *MODE_COLUMNS, *REQUEST_FIELDS, *EXTRA_SPECS}
# The type that a JSON cell must have in these columns, and its name in a message.
CELL_TYPES: dict[str, tuple[Any, str]] = {
    "prompt": (str | dict, "text"),
    "negative_prompt": (str | dict, "text"),
    "extra_params": (dict, "a JSON object"),
    "labels": (dict, "a JSON object"),
    "expect_still": (bool, "true or false"),
    **dict.fromkeys(("format", "units", "scaling", "poses"), (str, "a name")),
}
# A row that has the column overrides these settings of a request file too.
OVERRIDES = {"size": ("width", "height"), "fps": ("frame_rate",), "seconds": ("num_frames",)}
MOST_SUGGESTIONS = 20  # for files that are missing: each compares a name with the whole folder
MOST_NAMED_COLUMNS = 100


def check_columns(table: ParsedTable, labels: set[str]) -> None:
    """Refuse the columns that are neither settings nor labels, and a label that is no column."""
    first_lines: dict[str, int] = {}
    for record in table.records:
        for name in record.cells:
            first_lines.setdefault(name, record.line)
    unknown = [name for name in first_lines if name not in COLUMNS and name not in ALIASES and name not in labels]
    if unknown:
        raise RequestError(describe_unknown_columns(unknown, first_lines))
    absent = labels - first_lines.keys()
    if name := min(absent, default=""):
        raise RequestError(f"--label: no row has a value under {quote(name)}{suggest(name, first_lines)}")


def describe_unknown_columns(unknown: list[str], first_lines: dict[str, int]) -> str:
    named = unknown[:MOST_NAMED_COLUMNS]
    lines = [f"line {first_lines[name]}: unknown column {quote(name)}{suggest_field(name, COLUMNS)}" for name in named]
    if len(unknown) > len(named):
        lines.append(f"and {len(unknown) - len(named):,} more")
    flags = " ".join(f"--label {shlex.quote(printable(name[:LONGEST_QUOTE]))}" for name in named)
    lines.append(f"To keep such columns in the manifest as labels, pass {flags}. In Python, list them in labels=")
    return "\n".join(lines)


def pop_extra_params(fields: dict[str, Any]) -> dict[str, Any]:
    """Take extra_params out of `fields`, together with those of its keys that have columns of their own."""
    gathered = dict(fields.pop("extra_params", {}))
    for name in sorted(fields.keys() & EXTRA_SPECS.keys()):
        value = fields.pop(name)
        if gathered.setdefault(name, value) != value:
            raise RequestError(f"{name} has a column, and another value in extra_params")
    # A hint's file is kept apart from its other keys, so the hint can be judged only once the request is whole.
    without_hints = {key: value for key, value in gathered.items() if key not in HINT_KINDS}
    if problem := next(extras.find_problems(without_hints), None):
        raise RequestError(problem)
    return gathered


def merge_prompt_file(fields: dict[str, Any], request: PromptFile) -> dict[str, Any]:
    """Return a row's fields with its prompt file's text, and with that file's settings wherever the row has none."""
    merged = request.under(fields) | {"prompt": request.prompt}
    for column in OVERRIDES.keys() & fields.keys():
        for name in set(OVERRIDES[column]) - fields.keys():
            merged.pop(name, None)
    return merged


def files_under(named: NamedFiles, given: dict[str, Path], computed: list[str]) -> dict[str, Path]:
    """Merge a request file's inputs with the row's own, which win, as does a hint that the row has computed."""
    try:
        return named.without(computed).under(given)
    except RequestError as error:
        raise RequestError(f"{error} (in a table, as a cell of that column)") from None


class RowReader:
    """Makes rows from one table's records. A file that many rows name is read once.

    Paths are relative to `folder`. An input that a cell holds itself is saved in the set's folder, `out`.
    """

    def __init__(self, folder: Path, out: Path, default_format: str, labels: set[str]) -> None:
        self._folder = folder
        self._out = out
        self._default_format = default_format
        self._labels = labels
        self._read_prompt_file = cache(read_prompt_file)
        self._read_text_only = cache(read_text_only)
        self._describe_input = cache(describe_input)
        self._saved_objects: dict[tuple[str, int], Path] = {}  # by role and identity, as rows often share a picture
        self._repeats: Counter[str] = Counter()  # how many rows so far have made each request
        self._missing_files = 0

    def read(self, number: int, record: Record) -> BatchRow:
        labels = {name: as_json(cell) for name, cell in record.cells.items() if name in self._labels}
        settings = {name: cell for name, cell in record.cells.items() if name not in self._labels}
        row = BatchRow(number, record.line, labels, problem=record.problem)
        try:
            if not row.problem:
                self._fill(row, settings)
                self._identify(row)
        except RequestError as error:
            row.problem = str(error)
        return row

    def _fill(self, row: BatchRow, cells: dict[str, Any]) -> None:
        """Set the row's fields and inputs from its cells."""
        fields = self._read_cells(row, cells)
        row.labels = fields.pop("labels", {}) | row.labels
        row.expect_still = fields.pop("expect_still", False)
        given = {role: fields.pop(role) for role in ROLES if isinstance(fields.get(role), Path)}
        spell_as_extras(fields, set(given))
        computed = [kind for kind in HINT_KINDS if kind in fields and kind not in given]
        if extra_params := pop_extra_params(fields):
            fields["extra_params"] = extra_params

        has_prompt = "prompt" in fields
        prompt_file = fields.get("prompt", PromptFile(""))
        row.fields = merge_prompt_file(fields, prompt_file)
        if asks_for_still(row.fields) and self._default_format in CLIPS:
            row.fields.setdefault("format", "png")
        else:
            row.fields.setdefault("format", self._default_format)
        row.paths = files_under(prompt_file.files, given, computed)
        row.inputs = {role: self._describe_input(role, path) for role, path in row.paths.items()}
        imply_mode(row, video_is_the_files="video" not in given)
        if row.mode in ("forward_dynamics", "inverse_dynamics"):
            if "num_frames" in row.fields and "num_frames" not in fields:  # their length is their input's
                row.warnings += unused_warning(cells["prompt"], ["num_frames"])
                del row.fields["num_frames"]
        elif not has_prompt:
            raise RequestError("it has no prompt")
        if conflict := find_conflict(row):
            raise RequestError(conflict)

    def _read_cells(self, row: BatchRow, cells: dict[str, Any]) -> dict[str, Any]:
        fields = {}
        for column, cell in cells.items():
            name = ALIASES.get(column, column)
            if isinstance(cell, str) and not cell and name != "negative_prompt":  # that one replaces the built-in one
                continue
            if name in fields:
                raise RequestError(f"it names more than one {name}")
            try:
                fields[name] = self._read_field(row, name, read_cell(name, cell))
            except (ValueError, OSError, RuntimeError) as error:  # the last two, from an impossible path
                raise RequestError(f"{column}: {str(error).removeprefix(f'{name}: ')}") from None
        return fields

    def _read_field(self, row: BatchRow, name: str, value: Any) -> Any:
        """Check a cell's type, and follow it to the file that it names, if any."""
        if name in HINT_KINDS and (hint := read_computed_hint(name, value)) is not None:
            return hint
        if name in ROLES:
            return self._find_file(value) if isinstance(value, str) else self._save_object(name, value)
        value = as_json(value)
        if name in CELL_TYPES:
            cell_type, type_name = CELL_TYPES[name]
            if not isinstance(value, cell_type):
                raise ValueError(f"it must be {type_name} (got {quote(value)})")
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

    def _save_object(self, role: str, value: Any) -> Path:
        if isinstance(value, int | float):
            raise ValueError(f"it must be a path (got {quote(value)})")
        key = (role, id(value))  # the table keeps every cell alive, so no id is used twice
        if key not in self._saved_objects:
            self._saved_objects[key] = save_object(self._out, role, value)
        return self._saved_objects[key]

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
        hashes = {role: source.sha256 for role, source in row.inputs.items()}
        identity = [str(row.labels.get("id", "")), row.fields, hashes.pop("image", None)]
        if hashes:  # release 1 had only images
            identity.append(hashes)
        request = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        digest = hashlib.sha256(f"{request} {self._repeats[request]}".encode()).hexdigest()
        row.fields.setdefault("seed", seed_from(digest))
        check_fields(row)
        self._repeats[request] += 1
        row.key = digest[:12]


def check_fields(row: BatchRow) -> None:
    """Refuse the values that no server would take. Outside a plain row, the client's call judges the length."""
    left_out = () if row.is_plain else ("num_frames", *CALL_COLUMNS)
    fields = {name: value for name, value in row.fields.items() if name not in left_out}
    validate(ImageBody if row.is_still else VideoBody, replace(row, fields=fields, paths={}).body())


def read_rows(
    table: ParsedTable, folder: Path, format: str, labels: Sequence[str], *, out: Path | None = None
) -> Iterator[BatchRow]:
    """Check the table's columns now, and make its rows as they are asked for. A label is never a setting."""
    kept = {column_name(str(label)) for label in labels}
    check_columns(table, kept)
    reader = RowReader(folder, out or folder, format, kept | {"id"})
    return (reader.read(number, record) for number, record in enumerate(table.records, start=1))
