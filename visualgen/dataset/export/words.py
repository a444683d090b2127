"""Small helpers for the text of an export, and of its warnings."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from visualgen.errors import quote

NAMES_SHOWN = 3
# Within a sentence, the folders of an absolute path. A URL's slashes, and those of "and/or", follow other characters.
FOLDERS = re.compile(r"""(?<![^\s'"`(\[=,])(?:/(?:[^\s/'"]+/)+|[A-Za-z]:\\(?:[^\s\\'"]+\\)+)""")
PROMPT_KEYS = ("prompt", "negative_prompt")


def counted(count: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(names: Sequence[str]) -> str:
    """Quote the first few names, and count the rest."""
    shown = ", ".join(quote(name) for name in names[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        return f"{shown} and {len(names) - NAMES_SHOWN:,} more"
    return shown


def as_text(value: Any) -> str:
    """Return text as it is, and any other value as JSON. UTF-8 has no lone surrogates, so they become escapes."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def without_folders(value: Any) -> Any:
    """Cut each absolute path down to its last part, at any depth of a JSON value. Prompts are left as they are."""
    if isinstance(value, dict):
        return {key: item if key in PROMPT_KEYS else without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_folders(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith("/"):
        return PurePosixPath(value).name
    if value[1:3] == ":\\":
        return PureWindowsPath(value).name
    return FOLDERS.sub("", value)
