"""Splits a CSV's lines into rows of cells, so that a stray quote costs one row at most, and not the table."""

import csv
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

STRAY_QUOTE = 'a cell that starts with " must end with one, and double those inside'
# Prompts hold commas and semicolons, so a writer that uses those must quote. With others, many never do.
NEED_QUOTES = ",;"
LONGEST_DOUBTFUL_ROW = 50  # lines. Without a limit, each of many stray quotes could be followed to the end


class SplitRow(NamedTuple):
    line: int  # on which it begins; a quoted cell may span several
    cells: list[str]
    problem: str | None = None


class Lines:
    """An iterator over lines that remembers those of the current row, and can give them out again."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._again: deque[str] = deque()
        self.taken: list[str] = []
        self.most = math.inf  # that one row may take

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        if len(self.taken) >= self.most:
            raise StopIteration
        self.taken.append(self._again.popleft() if self._again else next(self._lines))
        return self.taken[-1]

    def keep_only_the_first(self) -> None:
        self._again.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def are_whole_rows(lines: list[str], width: int) -> bool:
    """Say whether the lines of one quoted row would each be a full row of a TSV, as when two stray quotes pair up."""
    return len(lines) > 1 and all(line.count("\t") == width - 1 and not line.startswith("\t") for line in lines)


def split_rows(source: Iterator[str], first_line: int, delimiter: str) -> Iterator[SplitRow]:
    """Yield the header and each row. A row whose quotes make no sense ends with its first line."""
    lines = Lines(source)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    width = 0  # of the header
    doubtful_until = 0  # the lines before this one may be the rest of a cell whose quotes are broken
    stray_line = 0
    while True:
        lines.taken.clear()
        lines.most = LONGEST_DOUBTFUL_ROW if line < doubtful_until else math.inf
        try:
            cells = next(reader)
            is_sound = not (delimiter == "\t" and are_whole_rows(lines.taken, width))
        except StopIteration:
            return
        except csv.Error:
            is_sound = False

        problem = None
        if not is_sound:
            stray_line = line
            doubtful_until = max(doubtful_until, line + len(lines.taken))
            lines.keep_only_the_first()
            cells = lines.taken[0].rstrip("\n").split(delimiter)
            if delimiter in NEED_QUOTES:
                problem = STRAY_QUOTE
        elif line < doubtful_until and len(cells) != width and delimiter in NEED_QUOTES:
            problem = f"it may be part of the cell on line {stray_line}, whose quotes are broken"
        width = width or len(cells)
        yield SplitRow(line, cells, problem)
        line += len(lines.taken)
