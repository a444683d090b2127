"""Reads a table of numbers from text. A row that went missing would shift every later action, so none is skipped."""

import csv
import re
from typing import NamedTuple

import numpy as np

from visualgen.errors import quote
from visualgen.request.action_columns import is_counter

COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error, such as #DIV/0!
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
INTEGER = re.compile(r"[-+]?\d+")
MISSING = re.compile(r"|<?n/?a>?|null|none|nil|missing|\\n|#.*|\W{1,2}", re.IGNORECASE)
SEPARATORS = ' \t,;|"\ufeff'
SHORT_COUNT = 3  # a longer run of 0, 1, 2 and so on is nobody's action


class TextTable(NamedTuple):
    values: np.ndarray
    names: list[str] | None  # one for each column
    warnings: tuple[str, ...]


def parse_table(text: str, most_rows: int) -> TextTable:
    """Read rows of numbers, which may stand under a title, comments and a header."""
    lines = dict(enumerate(text.splitlines(), start=1))
    filled = {number: line for number, line in lines.items() if line.strip(SEPARATORS) and not COMMENT.match(line)}
    if len(filled) > most_rows + 100:
        raise ValueError(f"it has more than the limit of {most_rows:,} rows")
    delimiter = next((mark for mark in ";\t|," if sum(mark in line for line in filled.values()) > len(filled) / 2), " ")
    table = {number: split_cells(line, delimiter) for number, line in filled.items()}

    headings = find_headings(table)
    titles = list(headings.values())
    body = {number: cells for number, cells in table.items() if cells not in titles}  # a joined table repeats them
    warnings = check_counted_header(headings, table)
    # Where spaces divide, a title's words are cells too.
    values = read_numbers(body, header_width=len(titles[-1]) if titles and delimiter != " " else 0)
    for number in range(max(headings, default=0) + 1, max(body)):
        line = lines[number]
        if not line.strip(SEPARATORS) and (line.strip() or (delimiter == "\t" and "\t" in line)):
            raise ValueError(f"line {number} has only empty cells")

    comments = [lines[number] for number in range(1, min(body)) if COMMENT.match(lines[number])]
    # A title may come before the header, and units after it. TUM's files and numpy's have it in the last comment.
    candidates = titles + [split_comment(comment, delimiter) for comment in reversed(comments)]
    names = next((names for names in candidates if len(names) == values.shape[1]), None)
    return TextTable(values, names, warnings)


def find_headings(table: dict[int, list[str]]) -> dict[int, list[str]]:
    """Return the lines before the first row: a title, a header, and units."""
    headings: dict[int, list[str]] = {}
    for number, cells in table.items():
        has_header = any(len(heading) == len(cells) for heading in headings.values())
        is_words = not any(map(NUMBER.fullmatch, cells)) and not all(map(MISSING.fullmatch, cells))
        if not is_words and (has_header or not counts_columns(cells)):
            break
        headings[number] = cells
    return headings


def counts_columns(cells: list[str]) -> bool:
    """Say whether a line is 0, 1, 2 and so on, which is the header that pandas writes for an array."""
    named = [cell for cell in cells if not is_counter(cell)]
    return len(named) > 1 and named == [str(number) for number in range(len(named))]


def check_counted_header(headings: dict[int, list[str]], table: dict[int, list[str]]) -> tuple[str, ...]:
    """Refuse a header such as 0,1 that could well be an action. Where the rows are written otherwise, only warn."""
    for number, cells in headings.items():
        if len(cells) <= SHORT_COUNT and all(map(INTEGER.fullmatch, cells)):
            later = (cell for other, row in table.items() if other > number for cell in row)
            if any(map(INTEGER.fullmatch, later)):
                raise ValueError(
                    f"line {number} could be an action, or the header that pandas writes: give the columns names"
                )
            return (f"line {number} of the actions' file was taken for a header: if it is a row, write it as 0.0, 1.0",)
    return ()


def read_numbers(body: dict[int, list[str]], header_width: int) -> np.ndarray:
    rows: list[list[float]] = []
    for number, cells in body.items():
        wrong = [cell for cell in cells if not NUMBER.fullmatch(cell)]
        if wrong:
            raise ValueError(f"line {number}: {quote(wrong[0]) if wrong[0] else 'an empty cell'} is not a number")
        if len(cells) < header_width:
            raise ValueError(f"line {number} has {len(cells)} values, but the header has {header_width}")
        if rows and len(cells) != len(rows[0]):
            raise ValueError(f"line {number} has {len(cells)} values, but the first row has {len(rows[0])}")
        rows.append([float(cell) for cell in cells])
    if not rows:
        raise ValueError("it has no row of numbers")
    return np.array(rows)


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


def split_comment(comment: str, delimiter: str) -> list[str]:
    """Split a comment into names. numpy writes a header as it is given, so its delimiter may not be the rows'."""
    text = comment.strip().lstrip("#").strip()
    return split_cells(text, next((mark for mark in (delimiter.strip(), ",") if mark and mark in text), " "))
