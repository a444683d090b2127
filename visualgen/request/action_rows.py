"""Reads actions as people have them: arrays, lists, tensors, DataFrames, and .json, .npy or .csv files."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visualgen.errors import RequestError, quote
from visualgen.files import decode, parse_json, read_bytes

MAX_ACTION_BYTES = 64 << 20
MAX_ACTIONS = 100_000
LARGEST_VALUE = 1e9  # float32 would still hold it after scaling
ACTION_KEYS = ("action", "actions")
# Columns that count rows or time, and are no part of an action. pandas writes its index under the first two.
COUNTERS = ("", "unnamed: 0", "index", "frame", "frame_index", "step", "t", "time", "timestamp")
COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error, such as #DIV/0!
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


def read_actions(source: Any, name: str = "actions") -> np.ndarray:
    """Return finite float64 rows (steps, values). One flat list is one row, and a 4x4 matrix is a row of 16.

    `source` is an array, a tensor, nested lists, a DataFrame, or the path of a file. `name` starts the errors.
    """
    try:
        if isinstance(source, str | os.PathLike):
            name = f"{name}: {Path(source).name}"
            source = read_action_file(Path(source))
        return check_rows(to_array(source))
    except ValueError as error:
        raise RequestError(f"{name}: {error}") from None


def read_action_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in (".json", ".npy", ".csv", ".tsv", ".txt"):
        raise ValueError("the file must be .json, .npy or .csv. Read any other kind yourself, and pass the array")
    data = read_bytes(path, MAX_ACTION_BYTES)
    if suffix == ".npy":
        try:
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        except (ValueError, MemoryError) as error:  # the second, from a header that claims terabytes
            raise ValueError(f"it is not a whole .npy file of numbers: {error}") from None
    if suffix == ".json":
        return parse_json(decode(data))
    return parse_table(decode(data))


def to_array(source: Any) -> np.ndarray:
    """Convert whatever holds the numbers, without importing torch or pandas."""
    if hasattr(source, "detach"):  # a tensor, which may be on a GPU, in bfloat16, or part of a graph
        source = source.detach().cpu().double().numpy()
    elif hasattr(source, "columns") and hasattr(source, "to_dict"):
        source = from_columns(source.to_dict("list"))
    elif isinstance(source, Mapping):
        source = from_columns(source)
    elif isinstance(source, Sequence) and source and all(isinstance(row, Mapping) for row in source):
        source = from_records(source)
    if hasattr(source, "dtype") and source.dtype == object:  # such as a column that has an array in each cell
        source = list(source)

    if isinstance(source, list | tuple):
        lengths = [len(row) for row in source if isinstance(row, list | tuple) or np.ndim(row)]
        for number, length in enumerate(lengths):
            if length != lengths[0]:
                raise ValueError(f"row {number} has {length} values, but row 0 has {lengths[0]}")
    array = np.asarray(source)
    if array.dtype.kind not in "fiub":
        wrong = next((value for value in np.asarray(source, object).flat if not isinstance(value, int | float)), source)
        raise ValueError(f"it must hold only numbers (got {quote(wrong)})")
    return array.astype(np.float64)


def from_records(records: Sequence[Mapping[str, Any]]) -> Any:
    for number, record in enumerate(records):
        if record.keys() != records[0].keys():
            raise ValueError(f"row {number} has other keys than row 0")
    return from_columns({key: [record[key] for record in records] for key in records[0]})


def from_columns(columns: Mapping[Any, Any]) -> Any:
    """Return the column that is named `action`, or else all but the counters, side by side in their order."""
    for key in ACTION_KEYS:
        if key in columns:
            return columns[key]
    kept = {key: column for key, column in columns.items() if not is_counter(key)}
    if not all(np.ndim(column) in (1, 2) for column in kept.values()) or len(set(map(len, kept.values()))) != 1:
        raise ValueError(f"it needs the key 'action', or columns of one length (got the keys {quote(list(columns))})")
    return np.column_stack([to_array(column) for column in kept.values()])


def check_rows(array: np.ndarray) -> np.ndarray:
    """Shape the values as rows, and refuse too many, or any that is no ordinary number."""
    if array.size == 0:
        raise ValueError("it has no values")
    if array.ndim == 3 and array.shape[1:] == (4, 4):
        array = array.reshape(-1, 16)
    elif array.ndim == 3 and len(array) == 1:  # a batch of one
        array = array[0]
    elif array.ndim == 1:
        array = array[None]
    if array.ndim != 2:
        raise ValueError(f"it must have one row for each step (got the shape {array.shape})")
    if len(array) > MAX_ACTIONS:
        raise ValueError(f"it has {len(array):,} rows, which is more than the limit of {MAX_ACTIONS:,}")
    is_usable = np.abs(array) <= LARGEST_VALUE
    if not is_usable.all():
        row, channel = np.argwhere(~is_usable)[0]
        raise ValueError(f"row {row} has {array[row, channel]} in channel {channel}")
    return array


def parse_table(text: str) -> np.ndarray:
    """Read rows of numbers, which may stand under a title, comments and a header."""
    lines = {
        number: line
        for number, line in enumerate(text.splitlines(), start=1)
        if line.strip(' \t,;|"\ufeff') and not COMMENT.match(line)
    }
    if len(lines) > MAX_ACTIONS + 100:
        raise ValueError(f"it has more than the limit of {MAX_ACTIONS:,} rows")
    delimiter = next((mark for mark in ";\t|," if sum(mark in line for line in lines.values()) > len(lines) / 2), " ")
    table = {number: split_cells(line, delimiter) for number, line in lines.items()}

    headings: list[list[str]] = []
    rows: list[list[float]] = []
    for number, cells in table.items():
        if cells in headings:  # of a second table that was joined on
            continue
        if not rows and is_heading(cells):
            headings.append(cells)
            continue
        wrong = [cell for cell in cells if not NUMBER.fullmatch(cell)]
        if wrong:
            raise ValueError(f"line {number}: {quote(wrong[0]) if wrong[0] else 'an empty cell'} is not a number")
        # Where spaces divide, a title's words are cells too.
        if headings and len(cells) < len(headings[-1]) and delimiter != " ":
            raise ValueError(f"line {number} has {len(cells)} values, but the header has {len(headings[-1])}")
        if rows and len(cells) != len(rows[0]):
            raise ValueError(f"line {number} has {len(cells)} values, but the first row has {len(rows[0])}")
        rows.append([float(cell) for cell in cells])
    if not rows:
        raise ValueError("it has no row of numbers")
    for names in headings:  # a title may come before the header, and units after it
        if len(names) == len(rows[0]):
            return np.array(rows)[:, [not is_counter(name) for name in names]]
    return np.array(rows)


def is_counter(name: object) -> bool:
    """Say whether a column's name, such as "Time (s)", is one of COUNTERS."""
    return re.sub(r"(?<=.)[(\[].*", "", str(name)).strip().lower() in COUNTERS


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split a line. A comma that is left within a cell is a decimal one: no action runs to thousands."""
    try:
        cells = (
            line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        )
    except csv.Error as error:
        raise ValueError(f"a line cannot be read: {error}") from None
    cells = [cell.strip().replace("\N{MINUS SIGN}", "-").replace(",", ".") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def is_heading(cells: list[str]) -> bool:
    """Say whether a line is a title or a header. For an array, pandas writes the header 0, 1, 2 and so on."""
    named = [cell for cell in cells if not is_counter(cell)]
    if len(named) > 1 and named == [str(number) for number in range(len(named))]:
        return True
    return not any(NUMBER.fullmatch(cell) for cell in cells)
