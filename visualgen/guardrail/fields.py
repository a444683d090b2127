"""The pieces of text in a prompt: a plain one whole, or each string of a JSON one, with its place in the source."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from visualgen.files import parse_json

KEY = " (key)"
STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
CHARACTER = re.compile(r"(?i:\\ud[89ab]..\\ud[c-f]..)|\\u....|\\.|.", re.DOTALL)


@dataclass(frozen=True)
class Field:
    name: str
    text: str
    start: int  # where `written` begins in the source
    written: str  # the text as the source spells it, escapes and all

    @cached_property
    def places(self) -> list[int]:
        """Where each character of `text` begins in the source, and where the last one ends."""
        end = self.start + len(self.written)
        if self.written == self.text:
            return list(range(self.start, end + 1))
        return [*(self.start + character.start() for character in CHARACTER.finditer(self.written)), end]


def names_in(value: Any, name: str) -> Iterator[str]:
    """A name for each string, in file order. Keys count, as the model reads them too."""
    if isinstance(value, str):
        yield name
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from names_in(item, f"{name}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{name}.{key}" if re.fullmatch(r"\w{1,60}", key) else f"{name}[{json.dumps(key[:60])}]"
            yield path + KEY
            yield from names_in(item, path)


def split_fields(source: str, name: str) -> list[Field]:
    try:
        document = parse_json(source)
    except ValueError:
        document = None
    if not isinstance(document, dict | list):
        return [Field(name, source, 0, source)]
    strings = zip(names_in(document, name), STRING.finditer(source), strict=True)
    return [Field(path, json.loads(found[0]), found.start() + 1, found[0][1:-1]) for path, found in strings]
