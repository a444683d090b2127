"""What a check finds: in which field of a prompt, at which place, and how that is put into words."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from visualgen.errors import quote
from visualgen.files import parse_json

KEY = " (key)"  # ends the name of a field that is a JSON key
STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
# One character of a JSON string as it is written: a surrogate pair, an escape, or itself.
CHARACTER = re.compile(r"(?i:\\ud[89ab]..\\ud[c-f]..)|\\u....|\\.|.", re.DOTALL)
# Guidance mixes the two prompts' predictions as negative + scale * (prompt - negative).
NEGATIVE_NOTE = (
    "Negative prompts are checked too, as on trtllm-serve: with a guidance_scale below 1, a model draws what they name."
    " They only list what to avoid, so you can simply drop the refused words"
)


@dataclass(frozen=True)
class Field:
    """One piece of text to check: a whole plain prompt, or one string of a JSON prompt."""

    name: str
    text: str
    start: int  # where `written` begins in the source, which is the prompt as it was sent
    written: str  # the text as the source spells it, escapes and all

    @cached_property
    def places(self) -> list[int]:
        """Where each character of `text` begins in the source, and where the last one ends."""
        end = self.start + len(self.written)
        if self.written == self.text:
            return list(range(self.start, end + 1))
        starts = [self.start + character.start() for character in CHARACTER.finditer(self.written)]
        return [*starts, end]


def split_fields(source: str, name: str) -> list[Field]:
    """Split a JSON prompt into its strings. Any other prompt is one field, called `name`."""
    try:
        document = parse_json(source)
    except ValueError:
        document = None
    if not isinstance(document, dict | list):
        return [Field(name, source, 0, source)]
    fields = []
    for path, found in zip(names_in(document, name), STRING.finditer(source), strict=True):
        quoted = found[0]
        fields.append(Field(path, text=json.loads(quoted), start=found.start() + 1, written=quoted[1:-1]))
    return fields


def names_in(value: Any, name: str) -> Iterator[str]:
    """Name each string of a JSON value by its path, in file order. Keys count, as the model reads them too."""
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


class Hit(NamedTuple):
    """A match inside one piece of text."""

    start: int
    end: int
    entry: str
    rule: str


@dataclass(frozen=True)
class Finding:
    """One reason to refuse a prompt."""

    field: str  # "prompt", or a path such as "negative_prompt.subjects[0].description"
    span: tuple[int, int]  # within that field's text
    text: str  # what stands there
    entry: str  # the line of the word list that it matches
    rule: str
    suggestion: str | None  # a rewording, only where the phrase is known to be harmless
    category: str = ""  # the name of the file that holds the entry, without ".txt"
    why_no_suggestion: str | None = None
    note: str | None = None  # in a negative prompt: why that is checked, and what to do

    def __str__(self) -> str:
        line = describe(self)
        return f"{line}. {self.note}" if self.note else line


def describe(finding: Finding) -> str:
    """Put a finding into one line. Its note is left out, so that a list of findings can give it once."""
    cause = f"matches the entry {quote(finding.entry)}" if finding.entry else "is refused"
    advice = f"try {quote(finding.suggestion)}" if finding.suggestion else f"no rewording: {finding.why_no_suggestion}"
    return (
        f"{finding.field}: {quote(finding.text)} {cause} (rule: {finding.rule}); "
        f"category {quote(finding.category)}; {advice}"
    )


def notes_of(findings: Sequence[Finding]) -> list[str]:
    """Collect the findings' notes, each once."""
    return list(dict.fromkeys(finding.note for finding in findings if finding.note))


@dataclass(frozen=True)
class Report:
    """All that one check found. It is true if the prompts are safe."""

    findings: tuple[Finding, ...]

    @property
    def safe(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.safe  # else `if guardrail.check(prompt):` would pass everything

    def __str__(self) -> str:
        lines = [describe(finding) for finding in self.findings]
        return "\n".join(lines + notes_of(self.findings)) or "No findings"
