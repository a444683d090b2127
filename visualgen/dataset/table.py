"""Reads a CSV or JSON Lines file as spreadsheets and scripts really save it: first its records, then their cells."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from visualgen.errors import RequestError, quote
from visualgen.files import describe_invalid_utf8, detect_and_decode, parse_json, read_bytes
from visualgen.request.extras import SPECS

MAX_TABLE_BYTES = 256 << 20
MAX_ROWS = 100_000
HEADER_WITHIN = 20  # lines: titles and notes may stand above it
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
PANDAS_INDEX = "unnamed:_0"  # pandas writes its row numbers under no heading, and reads them back under this one
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .xls
# In Windows-1252, accents stand alone. Other scripts come in runs, and damaged Unicode keeps its pairs or its mark.
NOT_WINDOWS_1252 = re.compile(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]|\xff\xfe|\xfe\xff")

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
BROKEN_FORMULA = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|SPILL!|ERROR!)")
GROUPED_DIGITS = re.compile(r"(?P<digits>[1-9]\d{0,2}(?P<gap>[,'\s])\d{3}((?P=gap)\d{3})*)(\.0+)?")  # 1,234.00
GROUPED_BY_DOTS = re.compile(r"(?P<digits>[1-9]\d{0,2}(\.\d{3}){2,})")  # 1.234.567
LOSSLESS_DIGITS = 15  # what a spreadsheet's numbers hold


@dataclass(frozen=True)
class Record:
    """A row as the file has it."""

    line: int
    cells: dict[str, Any] = field(default_factory=dict)  # by column, without the empty ones
    problem: str | None = None


@dataclass(frozen=True)
class ParsedTable:
    records: list[Record]
    warnings: list[str]


def read_table(path: Path, encoding: str | None = None) -> ParsedTable:
    """Read a table. A fault in one row goes into its record, and only a fault of the whole file is raised."""
    try:
        text, warnings = decode_table(read_bytes(path, MAX_TABLE_BYTES), encoding)
        text = re.sub(r"\r\r\n|\r\n?", "\n", text.removeprefix("\ufeff"))
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r"\s*(\[\s*)?\{", text)
        unread = read_json_lines(text) if is_json else read_csv(text)
        records = list(islice(unread, MAX_ROWS + 1))
        if not records:
            raise ValueError("it has no rows")
        if len(records) > MAX_ROWS:
            raise ValueError(f"it has more than the limit of {MAX_ROWS:,} rows")
    except (ValueError, LookupError) as error:  # the second, from an unknown encoding
        raise RequestError(f"{path}: {error}") from None
    return ParsedTable(records, warnings)


def decode_table(data: bytes, encoding: str | None) -> tuple[str, list[str]]:
    """Return a table's text and any warnings. Unlike other files it may be Windows-1252, which Excel saves CSV in."""
    if data.startswith(WORKBOOK_SIGNATURES):
        raise ValueError("this is a workbook: save its sheet as CSV UTF-8")
    if encoding:
        return data.decode(encoding), []
    try:
        decoded = detect_and_decode(data, code_pages=["cp1252"])
        if decoded.encoding != "cp1252":
            return decoded.text, []
        if NOT_WINDOWS_1252.search(data):
            raise ValueError(describe_invalid_utf8(data))
    except ValueError as error:
        raise ValueError(f"{error}, or name its encoding with --encoding") from None
    accented_words = re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", decoded.text)
    sample = quote(accented_words[0])
    return decoded.text, [
        f"the table is not UTF-8, and was read as Windows-1252. If {sample} is wrong, pass --encoding"
    ]


def column_name(heading: str) -> str:
    """Spell a heading as a field's name: `Num Frames` gives `num_frames`."""
    return re.sub(r"[\s-]+", "_", heading.replace("\ufeff", "").strip().lower())


def read_csv(text: str) -> Iterator[Record]:
    """Yield a record for each row under the header, with the line on which it begins."""
    lines = list(io.StringIO(text))
    start, delimiter = find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1  # where the row that is being read begins; a quoted cell may span several lines
    try:
        names = [column_name(cell) for cell in next(reader)]
        if not names[0]:
            names[0] = PANDAS_INDEX
        for name in names:
            if name not in ("", PANDAS_INDEX) and names.count(name) > 1:
                raise ValueError(f"line {line}: the column {quote(name)} appears twice")
        line = start + reader.line_num + 1
        for cells in reader:
            if record := record_from_csv(line, names, cells, delimiter):
                yield record
            line = start + reader.line_num + 1
    except csv.Error as error:  # where the later rows begin is then unknown
        cause = 'a cell that starts with " must end with one, and double those inside'
        if "limit" in str(error):
            cause = str(error)
        raise ValueError(f"line {line} cannot be read: {cause}") from None


def find_header(lines: list[str]) -> tuple[int, str]:
    """Return the header's index and its delimiter. A lone `prompt` may be a title, so a wider header wins."""
    lone_prompt = None
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in DELIMITERS:
            names = [column_name(cell.strip(' \n"')) for cell in line.split(delimiter)]
            filled = [name for name in names if name]
            if "prompt" in filled and len(filled) > 1:
                return index, delimiter
        if lone_prompt is None and column_name(line.strip(f' \n"{DELIMITERS}')) == "prompt":
            delimiter = next((mark for mark in DELIMITERS if mark in line), NO_DELIMITER)
            lone_prompt = (index, delimiter)
    if lone_prompt:
        return lone_prompt
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(f"no header with a column named prompt was found. The table starts with {quote(first)}")


def record_from_csv(line: int, names: list[str], cells: list[str], delimiter: str) -> Record | None:
    """Pair cells with their columns. Returns None for an empty row, and for the header of a table joined on."""
    pairs = zip_longest(names, map(str.strip, cells), fillvalue="")
    filled = [(name, cell) for name, cell in pairs if cell and name != PANDAS_INDEX]
    if all(column_name(cell) == name for name, cell in filled):
        return None
    stray = [cell for name, cell in filled if not name]
    problem = None
    if stray:
        problem = f"{quote(stray[0])} stands under no heading: is a {delimiter!r} left unquoted?"
    return Record(line, {name: cell for name, cell in filled if name}, problem)


def read_json_lines(text: str) -> Iterator[Record]:
    if text.lstrip().startswith("["):  # one array, as json.dump writes; its items count as lines
        for number, item in enumerate(parse_json(text), start=1):
            yield record_from_json(number, item)
        return
    for number, line in enumerate(text.split("\n"), start=1):
        line = line.removeprefix("\ufeff").strip()  # each of several joined files may bring its mark
        if not line:
            continue
        try:
            yield record_from_json(number, parse_json(line))
        except ValueError as error:
            yield Record(number, problem=str(error).replace("line 1, ", ""))


def record_from_json(line: int, document: Any) -> Record:
    if not isinstance(document, dict):
        return Record(line, problem=f"a row must be a JSON object (got {quote(document)})")
    filled = [(column_name(name), value) for name, value in document.items() if not is_gap(value)]
    cells = {name: value for name, value in filled if name != PANDAS_INDEX}
    if len(dict(filled)) < len(filled):
        return Record(line, cells, "two keys name the same column")
    prompt = cells.get("prompt")
    if isinstance(prompt, dict) and all(key.isdecimal() for key in prompt):
        return Record(line, cells, 'this is a whole table, by column: in pandas, pass orient="records"')
    return Record(line, cells)


def is_gap(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_integer(text: str) -> int:
    """Read a whole number as a spreadsheet writes it. Refuses one that is ambiguous or has lost digits."""
    text = text.removeprefix("'")  # it keeps a spreadsheet from rounding a long number
    if re.fullmatch(r"[0-9.,]+[eE]\+?[0-9]+", text):
        raise ValueError(f"a spreadsheet has rounded it to {quote(text)}: format the column as text, and type it again")
    if ambiguous := re.fullmatch(r"(?P<start>[1-9][0-9]{0,2})[.,]000", text):
        start = ambiguous["start"]
        raise ValueError(f"{quote(text)} could be {start} or {start}000: write it with digits alone")
    for pattern in (GROUPED_DIGITS, GROUPED_BY_DOTS):
        if grouped := pattern.fullmatch(text):
            return int(re.sub(r"\D", "", grouped["digits"]))
    found = re.fullmatch(r"\+?(?P<whole>-?[0-9]{1,30})(?P<zeros>[.,]0+)?", text)
    if not found:
        raise ValueError(f"{quote(text)} is not a whole number")
    if found["zeros"] and len(found["whole"]) > LOSSLESS_DIGITS:
        raise ValueError(f"{quote(text)} has been through a float, which loses digits: store the column as text")
    return int(found["whole"])


def parse_float(text: str) -> float:
    """Read a number. No setting that takes fractions goes above 1,000, so a comma is a decimal one."""
    if not re.fullmatch(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?", text) or text == "1,000":
        raise ValueError(f"{quote(text)} is not a plain number")
    return float(text.replace(",", "."))


def parse_boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError(f"{quote(text)} is neither true nor false")
    return BOOLEANS[text.lower()]


def parse_size(text: str) -> str:
    """Spell a size as `96x64`, whatever spaces or multiplication sign it has."""
    return re.sub(r"\s*[x\xd7]\s*", "x", text.lower())


def parser_for(column: str) -> Callable[[str], Any]:
    extra_type = SPECS[column].type if column in SPECS else None
    if column in ("seed", "width", "height", "num_frames", "num_inference_steps", "max_sequence_length"):
        return parse_integer
    if column in ("guidance_scale", "fps", "frame_rate", "seconds") or extra_type == "float":
        return parse_float
    if extra_type == "bool":
        return parse_boolean
    if column == "format" or extra_type:
        return str.lower
    if column == "extra_params":
        return parse_json
    if column == "size":
        return parse_size
    return str


def read_cell(column: str, value: Any) -> Any:
    """Turn a cell into the number, flag or object that its column takes. Raises ValueError with the cause."""
    parse = parser_for(column)
    if parse is parse_float and type(value) is int:
        value = str(value)  # so that 8 in JSON is the 8.0 of a CSV
    if parse is parse_integer and isinstance(value, float):  # pandas writes a column with gaps as floats
        value = f"{value:.1f}" if value.is_integer() else str(value)
    if not isinstance(value, str):
        return value
    if BROKEN_FORMULA.fullmatch(value):
        raise ValueError(f"it holds a spreadsheet's error, {value}")
    return parse(value.strip())
