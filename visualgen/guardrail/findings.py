"""What a check finds, and how it is put into words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from visualgen.hints import quote

# Guidance mixes the two prompts' predictions as negative + scale * (prompt - negative).
NEGATIVE_NOTE = (
    "Negative prompts are checked too, as on trtllm-serve: with a guidance_scale below 1, a model draws what they name."
    " They only list what to avoid, so you can simply drop the refused words"
)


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
    findings: tuple[Finding, ...]

    @property
    def safe(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.safe  # else `if guardrail.check(prompt):` would pass everything

    def __str__(self) -> str:
        lines = [describe(finding) for finding in self.findings]
        return "\n".join(lines + notes_of(self.findings)) or "No findings"
