"""Turns a table's cell into the value that its column takes, however a spreadsheet has written it."""

import re
from collections.abc import Callable
from typing import Any

from visualgen.errors import quote
from visualgen.files import parse_json
from visualgen.request.extras import MODE_SPECS, SPECS
from visualgen.request.modes import HINT_KINDS

EXTRA_SPECS = SPECS | MODE_SPECS  # the keys of extra_params, each of which may be a column
INTEGER_COLUMNS = ("seed", "width", "height", "num_frames", "num_inference_steps", "max_sequence_length")
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
BROKEN_FORMULA = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|SPILL!|ERROR!)")
GROUPED_DIGITS = re.compile(r"(?P<digits>[1-9]\d{0,2}(?P<gap>[,'\s])\d{3}((?P=gap)\d{3})*)(\.0+)?")  # 1,234.00
GROUPED_BY_DOTS = re.compile(r"(?P<digits>[1-9]\d{0,2}(\.\d{3}){2,})")  # 1.234.567
LOSSLESS_DIGITS = 15  # what a spreadsheet's numbers hold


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


def parse_numbers(text: str) -> list[float]:
    """Read one row of numbers, with or without brackets."""
    return [parse_float(number) for number in re.split(r"[,;\s]+", text.strip("[] "))]


def parser_for(column: str) -> Callable[[str], Any]:
    if column in HINT_KINDS:  # a path, a preset or true
        return str
    if column == "state":
        return parse_numbers
    extra_type = EXTRA_SPECS[column].type if column in EXTRA_SPECS else None
    if column in INTEGER_COLUMNS or extra_type == "int":
        return parse_integer
    if column in ("guidance_scale", "fps", "frame_rate", "seconds") or extra_type == "float":
        return parse_float
    if column in ("expect_still", "sound") or extra_type == "bool":
        return parse_boolean
    if column in ("extra_params", "labels") or extra_type == "list":
        return parse_json
    if column in ("format", "control", "domain", "units", "scaling", "poses") or extra_type:
        return str.lower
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
