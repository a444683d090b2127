"""What a check finds, and how it is put into words."""

from dataclasses import dataclass
from typing import NamedTuple

from visualgen.hints import quote


class Hit(NamedTuple):
    """A match inside one piece of text."""

    start: int
    end: int
    entry: str
    rule: str


@dataclass(frozen=True)
class Finding:
    field: str  # "prompt", or a path such as "negative_prompt.subjects[0].description"
    span: tuple[int, int]  # within that field's text
    text: str  # what stands there
    entry: str  # the line of the word list that it matches
    rule: str
    suggestion: str | None  # a rewording, only where the phrase is known to be harmless

    def __str__(self) -> str:
        cause = f"matches the entry {quote(self.entry)}" if self.entry else "is refused"
        advice = f"; try {quote(self.suggestion)}" if self.suggestion else ""
        return f"{self.field}: {quote(self.text)} {cause} (rule: {self.rule}){advice}"


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]

    @property
    def safe(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.safe  # else `if guardrail.check(prompt):` would pass everything
