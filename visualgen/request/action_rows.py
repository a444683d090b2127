"""Reads actions as people have them: arrays, lists, tensors, DataFrames, and .json, .npy, .csv or safetensors files."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from visualgen.errors import RequestError, excerpt, quote
from visualgen.files import decode, parse_json, read_bytes
from visualgen.media.formats import ACTION_LABELS
from visualgen.request.action_columns import EPISODE, TIME, bare, is_counter
from visualgen.request.action_text import parse_table
from visualgen.request.domains import DOMAINS

MAX_ACTION_BYTES = 64 << 20
MAX_ACTIONS = 100_000
LARGEST_VALUE = 1e9  # float32 would still hold it after scaling
ACTION_KEYS = ("action", "actions")
UNITS = ("physical", "model")


@dataclass(frozen=True)
class ActionTable:
    """Rows of actions, and whatever their source says about them."""

    rows: np.ndarray
    names: tuple[str, ...] = ()  # one for each value in a row, or none
    times: dict[str, np.ndarray] = field(default_factory=dict)  # the columns that hold time, by name
    units: str | None = None
    domain: str | None = None
    warnings: tuple[str, ...] = ()


def read_actions(source: Any, name: str = "actions") -> np.ndarray:
    """Return just the rows of `read_action_table`."""
    return read_action_table(source, name).rows


def read_action_table(source: Any, name: str = "actions") -> ActionTable:
    """Read finite float64 rows (steps, values). One flat list is one row, and so is a 4x4 or 3x4 matrix among several.

    `source` is an array, a tensor, nested lists, a DataFrame, or the path of a file. `name` starts the errors.
    """
    try:
        if isinstance(source, str | os.PathLike):
            name = f"{name}: {excerpt(Path(source).name)}"
            source = read_action_file(Path(source))
        table = to_table(source)
        return replace(table, rows=check_rows(table.rows))
    except ValueError as error:
        raise RequestError(f"{name}: {error}") from None


def read_action_file(path: Path) -> Any:
    """Parse a file by its suffix, into something that `to_table` takes."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return read_saved_result(path)
    if suffix not in (".json", ".npy", ".csv", ".tsv", ".txt"):
        raise ValueError(
            "the file must be .json, .npy or .csv, or a result saved as .safetensors. "
            "Read any other kind yourself, and pass the array"
        )
    data = read_bytes(path, MAX_ACTION_BYTES)
    if suffix == ".npy":
        try:
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        except (ValueError, MemoryError) as error:  # the second, from a header that claims terabytes
            raise ValueError(f"it is not a whole .npy file of numbers: {error}") from None
    if suffix == ".json":
        return parse_json(decode(data))
    values, names, warnings = parse_table(decode(data), MAX_ACTIONS)
    table = side_by_side(list(zip(names, values.T, strict=True))) if names else ActionTable(values)
    return replace(table, warnings=warnings)


def read_saved_result(path: Path) -> dict[str, Any]:
    """Read a safetensors file's actions and their labels. Its frames, which may be large, stay on the disk."""
    try:
        with safe_open(path.expanduser(), "numpy") as file:
            metadata = file.metadata() or {}
            return {"action": file.get_tensor("action")} | {
                label: metadata.get(key) for label, key in ACTION_LABELS.items()
            }
    except (SafetensorError, OSError, TypeError) as error:  # the last, for a dtype that numpy lacks
        raise ValueError(f"its tensor 'action' cannot be read: {error}") from None


def to_table(source: Any) -> ActionTable:
    """Convert whatever holds the numbers, without importing pandas."""
    if isinstance(source, ActionTable):
        return source
    if hasattr(source, "columns") and hasattr(source, "to_dict"):
        return from_columns(source.to_dict("list"))
    if isinstance(source, Mapping):
        return from_columns(source)
    if isinstance(source, Sequence) and source and all(isinstance(row, Mapping) for row in source):
        return from_records(source)
    return ActionTable(to_array(source))


def to_array(source: Any) -> np.ndarray:
    if hasattr(source, "detach"):  # a tensor, which may be on a GPU, in bfloat16, or part of a graph
        source = source.detach().cpu().double().numpy()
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


def from_records(records: Sequence[Mapping[str, Any]]) -> ActionTable:
    for number, record in enumerate(records):
        if record.keys() != records[0].keys():
            raise ValueError(f"row {number} has other keys than row 0")
    return from_columns({key: [record[key] for record in records] for key in records[0]})


def from_columns(columns: Mapping[Any, Any]) -> ActionTable:
    """Take the column that is named `action`, with any labels beside it, or else all but the counters."""
    named = [(str(name), column) for name, column in columns.items()]
    key = next((key for key in ACTION_KEYS if key in columns), None)
    if key is None:
        return side_by_side(named)
    refuse_several_episodes(named)
    units = columns.get("units")
    domain = columns.get("domain")
    # Other programs use these two keys for other things, so only our own values count.
    return replace(
        to_table(columns[key]),
        times=find_times(named),
        units=units if isinstance(units, str) and units in UNITS else None,
        domain=domain if isinstance(domain, str) and domain in DOMAINS else None,
    )


def side_by_side(columns: list[tuple[str, Any]]) -> ActionTable:
    """Join all but the counters, in their order."""
    refuse_several_episodes(columns)
    kept = [(name, column) for name, column in columns if not is_counter(name)]
    if not all(np.ndim(column) in (1, 2) for _, column in kept) or len({len(column) for _, column in kept}) != 1:
        keys = quote([name for name, _ in columns])
        raise ValueError(f"it needs the key 'action', or columns of one length (got the keys {keys})")
    rows = np.column_stack([to_array(column) for _, column in kept])
    names = tuple(name for name, _ in kept) if len(kept) == rows.shape[1] else ()
    return ActionTable(rows, names, find_times(columns))


def refuse_several_episodes(columns: list[tuple[str, Any]]) -> None:
    for name, column in columns:
        if EPISODE.fullmatch(bare(name)) and np.ndim(column) == 1:
            count = len(set(map(str, column)))
            if count > 1:
                raise ValueError(f"it holds {count} episodes, by its column {quote(name)}: give the rows of one")


def find_times(columns: list[tuple[str, Any]]) -> dict[str, np.ndarray]:
    """Return the columns that hold time as plain numbers."""
    arrays = {name: np.asarray(column) for name, column in columns if TIME.fullmatch(bare(name))}
    return {
        name: times.astype(np.float64)
        for name, times in arrays.items()
        if times.ndim == 1 and times.dtype.kind in "fiu"
    }


def check_rows(array: np.ndarray) -> np.ndarray:
    """Shape the values as rows, and refuse too many, or any that is no ordinary number."""
    if array.size == 0:
        raise ValueError("it has no values")
    if array.ndim == 3 and array.shape[1:] in ((4, 4), (3, 4)):
        array = array.reshape(len(array), -1)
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
