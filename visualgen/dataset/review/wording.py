"""How the page and the notebook put a set's values into words."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import jinja2

from visualgen.dataset.entries import ManifestEntry, RowStatus

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def as_text(value: Any, longest: int) -> str:
    """Write any value as text. A long one loses its middle, since an error ends with what to do about it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) <= longest:
        return text
    tail = longest // 4
    return f"{text[: longest - tail]} [\N{HORIZONTAL ELLIPSIS}] {text[-tail:]}"


def count_statuses(entries: Sequence[ManifestEntry]) -> dict[str, int]:
    counts = Counter(entry.status for entry in entries)
    return {status: counts[status] for status in get_args(RowStatus)}


def count_flagged(entries: Sequence[ManifestEntry]) -> int:
    return sum(1 for entry in entries if entry.flags)
