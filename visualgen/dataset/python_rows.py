"""Takes rows from Python, as dicts or a DataFrame, and gives the records that a table's file would."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from visualgen.dataset.table import ParsedTable, Record, record_from_json, within_limit
from visualgen.errors import RequestError, quote

ROWS_ARE = "rows must be a table's path, a list of dicts, a DataFrame or vg.grid(...)"


def read_python_rows(rows: Any) -> ParsedTable:
    """Make a record of each row. Its place, from 1, stands for its line."""
    if hasattr(rows, "itertuples"):
        rows = rows_of_pandas(rows)
    elif hasattr(rows, "iter_rows"):  # polars
        rows = rows.iter_rows(named=True)
    if isinstance(rows, Mapping):
        raise RequestError(f"{ROWS_ARE} (got one dict: put it in a list)")
    if isinstance(rows, bytes) or not isinstance(rows, Iterable):
        raise RequestError(f"{ROWS_ARE} (got {quote(rows)})")
    try:
        return ParsedTable(within_limit(record_from_python(place, row) for place, row in enumerate(rows, 1)), [])
    except ValueError as error:
        raise RequestError(f"rows: {error}") from None


def rows_of_pandas(frame: Any) -> Iterable[dict[str, Any]]:
    """Yield a DataFrame's rows without their gaps. An index that has a name is a column."""
    if any(frame.index.names):
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise ValueError(f"the column {quote(frame.columns[frame.columns.duplicated()][0])} appears twice")
    gaps = frame.isna().to_numpy()
    for values, is_gap in zip(frame.itertuples(index=False, name=None), gaps, strict=True):
        yield {name: value for name, value, gap in zip(frame.columns, values, is_gap, strict=True) if not gap}


def record_from_python(place: int, row: Any) -> Record:
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        return Record(place, problem=f"a row must be a dict or a prompt (got {quote(row)})")
    record = record_from_json(place, {str(name): plain_cell(value) for name, value in row.items()})
    name = record.cells.get("id")
    if isinstance(name, float) and name.is_integer():  # one gap turns a DataFrame's whole column into floats
        record.cells["id"] = int(name)
    return record


def plain_cell(value: Any) -> Any:
    """Turn a path into text, and numpy's numbers into Python's. Pictures and arrays are left for their columns."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def as_json(value: Any) -> Any:
    """Copy a value as the manifest will hold it. What JSON has no kind for, such as a date, becomes text."""
    if isinstance(value, str | int | float):
        return value
    try:
        return json.loads(json.dumps(value, default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd)))
    except (TypeError, ValueError):  # a key that is not text, or a list that holds itself
        return str(value)
