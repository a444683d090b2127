"""Reads users' text, JSON and YAML as they really save them, and writes files whole or not at all.

Readers raise ValueError with the cause; callers say which file or field it was.
"""

import codecs
import json
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import charset_normalizer
import yaml

from visualgen.errors import MOST_DIGITS, excerpt, quote, suggest

MAX_TEXT_BYTES = 1 << 20
MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
MAX_YAML_NODES = 10_000  # counted with aliases expanded
PARTIAL_FILES = f".{32 * '[0-9a-f]'}.partial"  # a glob for the names that write_atomically uses

PathLike = str | os.PathLike[str]

# Patterns for the text around the place where parsing stopped, and what each means.
JSON_MISTAKES = (
    ("$", "there is no text"),
    (".?```", "remove the Markdown fence"),
    (r".?(//|/\*|#)", "JSON has no comments"),
    (",[]}]", "remove the comma before the closing bracket"),
    (".?['\u201c\u201d]", 'JSON needs straight "double quotes"'),
)

# charset-normalizer takes the last two only if the bytes start with their byte-order mark.
UNICODE_ENCODINGS = ("utf_8", "utf_16", "utf_32")


class DecodedText(NamedTuple):
    text: str  # without the mark
    mark: bytes  # the byte-order mark, which may be empty
    encoding: str  # of the bytes after the mark, such as "utf-8" or "utf-16-le"


def read_bytes(path: PathLike, limit: int) -> bytes:
    """Read a file of at most `limit` bytes. If it is missing, suggest a neighbour with a similar name."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        if path.is_symlink():
            raise ValueError(f"there is no file {excerpt(path.absolute())}: it is a link that leads nowhere") from None
        neighbours = os.listdir(path.parent) if path.parent.is_dir() else []  # noqa: PTH208
        raise ValueError(f"there is no file {excerpt(path.absolute())}{suggest(path.name, neighbours)}") from None
    except OSError as error:
        raise ValueError(f"cannot read {excerpt(path.absolute())}: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"the file is larger than the limit of {limit >> 20} MiB")
    return data


def detect_and_decode(data: bytes, code_pages: Sequence[str] = ()) -> DecodedText:
    """Decode by the byte-order mark, or else as UTF-8, or else in one of `code_pages`.

    The library's scoring of how plausible a text looks is turned off, by giving it nothing to sample. With it on,
    it takes some short texts for UTF-16, such as "50°C ± 2" in UTF-8, and turns down others that are valid.
    """
    encodings = [*UNICODE_ENCODINGS, *code_pages]
    # Nearly any bytes are valid UTF-16, so without a mark it is offered only when they start with an ASCII character.
    if data[:2].count(0) == 1:
        encodings = ["utf_16_le" if data[0] else "utf_16_be"]
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=encodings, steps=1, chunk_size=0, preemptive_behaviour=False
    )
    match = matches.best()
    if match is None:
        raise ValueError(describe_invalid_utf8(data))
    encoding = match.encoding
    if encoding in ("utf_16", "utf_32"):  # under these names, Python would write back in this machine's byte order
        encoding += "_le" if data.startswith(codecs.BOM_LE) else "_be"
    mark = "\ufeff".encode(encoding) if match.bom else b""
    return DecodedText(str(match), mark, codecs.lookup(encoding).name)


def describe_invalid_utf8(data: bytes) -> str:
    escaped = data.decode(errors="surrogateescape")  # each invalid byte becomes a lone surrogate
    valid_start, *_ = re.split("[\udc80-\udcff]", escaped, maxsplit=1)
    line = valid_start.count("\n") + 1
    return f"line {line} is not valid UTF-8: save the file as UTF-8"


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. A legacy code page is refused, since any guess could change the words."""
    return detect_and_decode(data).text


def find_encoding(data: bytes) -> tuple[bytes, str]:
    """Return the byte-order mark, which may be empty, and the encoding of what follows it."""
    decoded = detect_and_decode(data)
    return decoded.mark, decoded.encoding


def read_text(path: PathLike) -> str:
    """Read a text file, and end each of its lines with \\n."""
    text = decode(read_bytes(path, MAX_TEXT_BYTES))
    return re.sub(r"\r\n?", "\n", text)


def write_atomically(path: PathLike, data: bytes | BinaryIO) -> Path:
    """Write a file so that a reader, even after a crash, finds either its old contents or the new ones."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            if hasattr(data, "read"):
                shutil.copyfileobj(data, file)
            else:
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
    """Remove what `write_atomically` left when its process was killed. No other process may be writing there."""
    for path in folder.glob(PARTIAL_FILES):
        path.unlink()


def compact(prompt: str | dict[str, Any]) -> str:
    """Return a prompt as the one string that travels. A JSON prompt is written as NVIDIA's notebooks write it."""
    if isinstance(prompt, str):
        return prompt
    return json.dumps(prompt, separators=(",", ":"))


def parse_json(text: str) -> Any:
    """Parse JSON. Refuses repeated keys and deep nesting, and names the usual mistakes."""
    try:
        document = json.loads(text, object_pairs_hook=_refuse_repeated_keys, parse_int=_read_whole_number)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at line {error.lineno}, column {error.colno}: {_explain(error)}") from None
    _refuse_deep_nesting(document)
    return document


def _read_whole_number(digits: str) -> int:
    if len(digits) > MOST_DIGITS:
        raise ValueError(f"the number {quote(digits)} has more than {MOST_DIGITS} digits")
    return int(digits)


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {quote(key)} appears twice in one object")
        mapping[key] = value
    return mapping


def _explain(error: json.JSONDecodeError) -> str:
    character_before = error.doc[: error.pos].rstrip()[-1:]
    nearby = character_before + error.doc[error.pos : error.pos + 3]
    for pattern, cause in JSON_MISTAKES:
        if re.match(pattern, nearby):
            return cause
    return error.msg


def _refuse_deep_nesting(document: Any) -> None:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise ValueError(TOO_DEEP)


class _Loader(yaml.SafeLoader):
    """Refuses what YAML 1.1 would misread in silence, and what would take long to expand."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = 0
        self.nodes = 0  # so far, with aliases expanded
        self.sizes: dict[yaml.Node, int] = {}  # how many nodes each finished one holds

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Build the next node, and keep count of the depth and of the size that aliases would expand to."""
        nodes_before = self.nodes
        is_alias = self.check_event(yaml.AliasEvent)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if is_alias:
            # An alias of a node that is still open refers to itself, and has no end.
            self.nodes += self.sizes.get(node, MAX_YAML_NODES)
        else:
            self.nodes += 1
            self.sizes[node] = self.nodes - nodes_before
        if self.nodes > MAX_YAML_NODES:
            raise ValueError(f"it holds more than {MAX_YAML_NODES:,} values once its aliases are expanded")
        if not is_alias:
            _refuse_ambiguity(node)
        return node


def _refuse_ambiguity(node: yaml.Node) -> None:
    """Refuse a mapping that repeats a key, and a number that YAML reads in base 8 or 60."""
    if isinstance(node, yaml.MappingNode):
        first_lines: dict[str, int] = {}
        for key, _value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            line = key.start_mark.line + 1
            if key.value in first_lines:
                raise ValueError(f"line {line}: {quote(key.value)} is already set on line {first_lines[key.value]}")
            first_lines[key.value] = line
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
    """Parse one YAML document safely, and name the line and the usual mistakes if it is broken."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        context = excerpt(error.context or "not valid YAML")
        advice = ""
        if "\\t" in str(error.problem):
            advice = "; indent with spaces, not tabs"
        elif "\N{NO-BREAK SPACE}" in text:
            advice = "; the file holds no-break spaces"
        raise ValueError(f"{line}{context}: {excerpt(error.problem)}{advice}") from None
    except ValueError as error:  # the loader's own, or Python's for a !!float on text, which repeats all of it
        raise ValueError(excerpt(error)) from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # the last two, from a !!tag on the wrong value
        raise ValueError(f"not valid YAML: {excerpt(error)}") from None
