"""Reads users' text, JSON and YAML as they really save them, and writes files whole or not at all.

Readers raise ValueError with the cause; callers say which file or field it was.
"""

import codecs
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import yaml

from visualgen.errors import quote, suggest

MAX_TEXT_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_YAML_NODES = 10_000  # counted with aliases expanded

PathLike = str | os.PathLike[str]

# What stands around the place where parsing stopped, and what that means.
JSON_SLIPS = (
    ("$", "there is no text"),
    (".?```", "remove the Markdown fence"),
    (r".?(//|/\*|#)", "JSON has no comments"),
    (",[]}]", "remove the comma before the closing bracket"),
    (".?['\u201c\u201d]", 'JSON needs straight "double quotes"'),
)

# UTF-32's marks begin with UTF-16's, so they go first.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def read_bytes(path: PathLike, limit: int) -> bytes:
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        neighbours = os.listdir(path.parent) if path.parent.is_dir() else []  # noqa: PTH208
        raise ValueError(f"there is no file {path.absolute()}{suggest(path.name, neighbours)}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path.absolute()}: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"the file is larger than the limit of {limit >> 20} MiB")
    return data


def find_encoding(data: bytes) -> tuple[bytes, str]:
    """The byte-order mark, which may be empty, and the encoding of what follows it."""
    for mark, encoding in MARKS:
        if data.startswith(mark):
            return mark, encoding
    if data[:2].count(0) == 1:  # UTF-16 without a mark, starting with an ASCII character
        return b"", "utf-16-le" if data[0] else "utf-16-be"
    return b"", "utf-8"


def decode(data: bytes) -> str:
    mark, encoding = find_encoding(data)
    try:
        return data.removeprefix(mark).decode(encoding)
    except UnicodeDecodeError as error:  # a legacy code page: any guess could change the words
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not valid {encoding.upper()}: save the file as UTF-8") from None


def read_text(path: PathLike) -> str:
    return re.sub(r"\r\n?", "\n", decode(read_bytes(path, MAX_TEXT_BYTES)))


def write_atomically(path: PathLike, data: bytes) -> Path:
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return path


def remove_partial_files(folder: Path) -> None:
    """What `write_atomically` leaves when its process is killed. No other process may be writing there."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        path.unlink()


def compact(prompt: str | dict[str, Any]) -> str:
    """A prompt as it travels: always one string, written as NVIDIA's notebooks write it."""
    return prompt if isinstance(prompt, str) else json.dumps(prompt, separators=(",", ":"))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {quote(key)} appears twice in one object")
        mapping[key] = value
    return mapping


def parse_json(text: str) -> Any:
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        document = json.loads(text, object_pairs_hook=_unique)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        near = text[: error.pos].rstrip()[-1:] + text[error.pos : error.pos + 3]
        cause = next((cause for pattern, cause in JSON_SLIPS if re.match(pattern, near)), error.msg)
        raise ValueError(f"not valid JSON at line {error.lineno}, column {error.colno}: {cause}") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return document
        level = [child for container in containers for child in container]
    raise too_deep


class _Loader(yaml.SafeLoader):
    """Refuses what YAML 1.1 would misread in silence, and what would take long to expand."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = self.nodes = 0
        self.sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        before, is_alias = self.nodes, self.check_event(yaml.AliasEvent)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        # An alias of a node that is still open refers to itself, and has no end.
        self.nodes += self.sizes.get(node, MAX_YAML_NODES) if is_alias else 1
        self.sizes.setdefault(node, self.nodes - before)
        if self.nodes > MAX_YAML_NODES:
            raise ValueError(f"it holds more than {MAX_YAML_NODES:,} values once its aliases are expanded")
        if not is_alias:
            _refuse_ambiguity(node)
        return node


def _refuse_ambiguity(node: yaml.Node) -> None:
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                raise ValueError(
                    f"line {key.start_mark.line + 1}: {quote(key.value)} is already set on line {lines[key.value]}"
                )
            lines[key.value] = key.start_mark.line + 1
    elif node.tag.endswith((":int", ":float")) and re.fullmatch(r"[-+]?0[0-9_]+|.*:.*", str(node.value)):
        raise ValueError(
            f"line {node.start_mark.line + 1}: YAML reads {quote(node.value)} as a number in base 8 or 60: "
            "write a plain number, or put text in quotes"
        )


# YAML 1.1 takes 1e-3 for text, since it wants a dot and a signed exponent.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        advice = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        advice = advice or "; the file holds no-break spaces" * ("\xa0" in text)
        raise ValueError(f"{line}{error.context or 'not valid YAML'}: {error.problem}{advice}") from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # the last two, from a !!tag on the wrong value
        raise ValueError(f"not valid YAML: {error}") from None
