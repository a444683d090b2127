"""Reads a CSV or JSON Lines file into records, as spreadsheets and scripts really save them."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from visualgen.errors import RequestError, quote
from visualgen.files import decode, find_encoding, parse_json, read_bytes

MAX_TABLE_BYTES, MAX_ROWS = 256 << 20, 100_000
HEADER_WITHIN = 20  # lines: titles and notes may stand above it
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
INDEX = "unnamed:_0"  # pandas' row numbers: it writes them under no heading, and reads them back under this one
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Record:
    line: int
    cells: dict[str, Any] = field(default_factory=dict)  # by column, without the empty ones
    problem: str | None = None


@dataclass(frozen=True)
class Table:
    records: list[Record]
    warnings: list[str]


def column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.replace("\ufeff", "").strip().lower())


def to_text(data: bytes, encoding: str | None, warnings: list[str]) -> str:
    if data.startswith(WORKBOOKS):
        raise ValueError("this is a workbook: save its sheet as CSV UTF-8")
    if encoding:
        return codecs.decode(data, encoding)
    try:
        return decode(data)
    except ValueError as error:
        # Excel's plain CSV is Windows-1252 in the West, where accents stand alone. Other scripts come in runs.
        if find_encoding(data)[1] != "utf-8" or re.search(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]", data):
            raise ValueError(f"{error}, or name its encoding with --encoding") from None
    text = data.decode("cp1252")
    sample = re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)[0]
    warnings.append(
        f"the table is not UTF-8, and was read as Windows-1252. If {quote(sample)} is wrong, pass --encoding"
    )
    return text


def find_header(lines: list[str]) -> tuple[int, str]:
    """Its index and its delimiter. A line that holds only `prompt` may be a title, so a wider one wins."""
    lone = None
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in DELIMITERS:
            cells = [column_name(cell.strip(' \n"')) for cell in line.split(delimiter)]
            if "prompt" in cells and sum(map(bool, cells)) > 1:
                return index, delimiter
        if lone is None and column_name(line.strip(f' \n"{DELIMITERS}')) == "prompt":
            lone = index, next((mark for mark in DELIMITERS if mark in line), NO_DELIMITER)
    if lone:
        return lone
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(f"no header with a column named prompt was found. The table starts with {quote(first)}")


def read_row(line: int, names: list[str], row: list[str], delimiter: str) -> Record | None:
    pairs = zip_longest(names, map(str.strip, row), fillvalue="")
    filled = [(name, cell) for name, cell in pairs if cell and name != INDEX]
    if all(column_name(cell) == name for name, cell in filled):  # it is empty, or the header of a joined table
        return None
    stray = [cell for name, cell in filled if not name]
    problem = f"{quote(stray[0])} stands under no heading: is a {delimiter!r} left unquoted?" if stray else None
    return Record(line, {name: cell for name, cell in filled if name}, problem)


def read_csv(text: str) -> Iterator[Record]:
    lines = list(io.StringIO(text))
    start, delimiter = find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        first, *rest = (column_name(cell) for cell in next(reader))
        names = [first or INDEX, *rest]
        if twice := [name for name in names if name not in ("", INDEX) and names.count(name) > 1]:
            raise ValueError(f"line {line}: the column {quote(twice[0])} appears twice")
        line = start + reader.line_num + 1
        for row in reader:
            if record := read_row(line, names, row, delimiter):
                yield record
            line = start + reader.line_num + 1
    except csv.Error as error:  # where the later rows begin is then unknown
        rule = 'a cell that starts with " must end with one, and double those inside'
        raise ValueError(f"line {line} cannot be read: {error if 'limit' in str(error) else rule}") from None


def is_gap(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def to_record(line: int, document: Any) -> Record:
    if not isinstance(document, dict):
        return Record(line, problem=f"a row must be a JSON object (got {quote(document)})")
    filled = [(column_name(name), value) for name, value in document.items() if not is_gap(value)]
    cells = {name: value for name, value in filled if name != INDEX}
    if len(dict(filled)) < len(filled):
        return Record(line, cells, "two keys name the same column")
    if isinstance(prompt := cells.get("prompt"), dict) and all(key.isdecimal() for key in prompt):
        return Record(line, cells, 'this is a whole table, by column: in pandas, pass orient="records"')
    return Record(line, cells)


def read_json_lines(text: str) -> Iterator[Record]:
    if text.lstrip().startswith("["):  # one array, as json.dump writes; its items count as lines
        yield from (to_record(number, item) for number, item in enumerate(parse_json(text), start=1))
        return
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line := line.removeprefix("\ufeff").strip():
                yield to_record(number, parse_json(line))
        except ValueError as error:
            yield Record(number, problem=str(error).replace("line 1, ", ""))


def read_table(path: Path, encoding: str | None = None) -> Table:
    warnings: list[str] = []
    try:
        text = to_text(read_bytes(path, MAX_TABLE_BYTES), encoding, warnings).removeprefix("\ufeff")
        text = re.sub(r"\r\r\n|\r\n?", "\n", text)
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or bool(re.match(r"\s*(\[\s*)?\{", text))
        records = list(islice((read_json_lines if is_json else read_csv)(text), MAX_ROWS + 1))
        if not 0 < len(records) <= MAX_ROWS:
            raise ValueError(f"it has more than the limit of {MAX_ROWS:,} rows" if records else "it has no rows")
    except (ValueError, LookupError) as error:  # the second, from an unknown encoding
        raise RequestError(f"{path}: {error}") from None
    return Table(records, warnings)
