"""Reads a CSV or JSON Lines file into records, as spreadsheets and scripts really save them."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from visualgen.errors import RequestError
from visualgen.files import decode, find_encoding, parse_json, read_bytes
from visualgen.hints import quote

MAX_TABLE_BYTES, MAX_ROWS = 256 << 20, 100_000
HEADER_WITHIN = 20  # lines: titles and notes may stand above it
DELIMITERS = ",;\t|"
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Record:
    line: int
    cells: dict[str, Any] = field(default_factory=dict)  # by column, without the empty ones
    problem: str | None = None


@dataclass(frozen=True)
class Table:
    records: list[Record]
    typed: bool  # whether cells have JSON's types, or are all text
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
    """Its index, and the delimiter that parts a column named prompt from the rest."""
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in DELIMITERS:
            cells = [column_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if "prompt" in cells:
                return index, delimiter if len(cells) > 1 else "\x1f"  # in a lone column, commas are text
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(f"no header with a column named prompt was found. The table starts with {quote(first)}")


def read_csv(text: str) -> Iterator[Record]:
    lines = list(io.StringIO(text))
    start, delimiter = find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        names = [column_name(cell) for cell in next(reader)]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"line {line}: the column {quote(twice[0])} appears twice")
        line = start + reader.line_num + 1
        for row in reader:
            filled = [(name, cell.strip()) for name, cell in zip_longest(names, row, fillvalue="") if cell.strip()]
            stray = [cell for name, cell in filled if not name]
            if filled and any(column_name(cell) != name for name, cell in filled):  # joined tables repeat the header
                problem = (
                    f"{quote(stray[0])} stands under no heading: is a {delimiter!r} left unquoted?" if stray else None
                )
                yield Record(line, {name: cell for name, cell in filled if name}, problem)
            line = start + reader.line_num + 1
    except csv.Error as error:  # where the later rows begin is then unknown
        advice = 'A cell that starts with " must end with one, and double those inside'
        raise ValueError(f"line {line} cannot be read ({error}). {advice}") from None


def to_record(line: int, document: Any) -> Record:
    if not isinstance(document, dict):
        return Record(line, problem=f"a row must be a JSON object (got {quote(document)})")
    cells = {column_name(name): value for name, value in document.items() if value is not None}
    if len(cells) < sum(value is not None for value in document.values()):
        return Record(line, cells, "two keys name the same column")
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
        typed = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or bool(re.match(r"\s*(\[\s*)?\{", text))
        records = list(islice((read_json_lines if typed else read_csv)(text), MAX_ROWS + 1))
        if not 0 < len(records) <= MAX_ROWS:
            raise ValueError(f"it has more than the limit of {MAX_ROWS:,} rows" if records else "it has no rows")
    except (ValueError, LookupError) as error:  # the second, from an unknown encoding
        raise RequestError(f"{path}: {error}") from None
    return Table(records, typed, warnings)
