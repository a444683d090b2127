"""From a spreadsheet's text to a request's numbers, flags and objects. Each raises ValueError with the cause."""

import re
from collections.abc import Callable
from typing import Any

from visualgen.errors import quote
from visualgen.files import parse_json
from visualgen.request.extras import SPECS

TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
BROKEN_FORMULA = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|SPILL!|ERROR!)")
GROUPED = re.compile(r"(?P<digits>[1-9]\d{0,2}([,'\s])\d{3}(\2\d{3})*)(\.0+)?|[1-9]\d{0,2}(\.\d{3}){2,}")
LOSSLESS_DIGITS = 15  # what a spreadsheet's numbers hold


def whole_number(text: str) -> int:
    text = text.removeprefix("'")  # it keeps a spreadsheet from rounding a long number
    if re.fullmatch(r"[0-9.,]+[eE]\+?[0-9]+", text):
        raise ValueError(f"a spreadsheet has rounded it to {quote(text)}: format the column as text, and type it again")
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", text):
        raise ValueError(f"{quote(text)} could be {text[:-4]} or {text[:-4]}000: write it with digits alone")
    if grouped := GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", grouped["digits"] or text))
    found = re.fullmatch(r"\+?(-?[0-9]{1,30})([.,]0+)?", text)
    if not found:
        raise ValueError(f"{quote(text)} is not a whole number")
    if found[2] and len(found[1]) > LOSSLESS_DIGITS:
        raise ValueError(f"{quote(text)} has been through a float, which loses digits: store the column as text")
    return int(found[1])


def number(text: str) -> float:
    """No setting that takes fractions goes above 1,000, so a comma is a decimal one."""
    if not re.fullmatch(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?", text) or text == "1,000":
        raise ValueError(f"{quote(text)} is not a plain number")
    return float(text.replace(",", "."))


def truth(text: str) -> bool:
    if text.lower() not in TRUTHS:
        raise ValueError(f"{quote(text)} is neither true nor false")
    return TRUTHS[text.lower()]


def size(text: str) -> str:
    return re.sub(r"\s*[x\xd7]\s*", "x", text.lower())


READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(
        ("seed", "width", "height", "num_frames", "num_inference_steps", "max_sequence_length"), whole_number
    ),
    **dict.fromkeys(("guidance_scale", "fps", "frame_rate", "seconds"), number),
    **{name: {"bool": truth, "float": number}.get(spec.type, str.lower) for name, spec in SPECS.items()},
    "extra_params": parse_json,
    "size": size,
    "format": str.lower,
}


def read_cell(column: str, value: Any) -> Any:
    if READERS.get(column) is number and type(value) is int:
        value = str(value)  # so that 8 in JSON is the 8.0 of a CSV
    if READERS.get(column) is whole_number and isinstance(value, float):
        value = f"{value:.1f}" if value.is_integer() else str(value)  # pandas writes a column with gaps as floats
    if not isinstance(value, str):
        return value
    if BROKEN_FORMULA.fullmatch(value):
        raise ValueError(f"it holds a spreadsheet's error, {value}")
    return READERS.get(column, str)(value.strip())
