"""Rewordings for false positives, from a curated table. For anything else, a finding says why it has none."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from visualgen.errors import quote
from visualgen.guardrail.findings import KEY, NEGATIVE_NOTE, Field, Finding, Hit, split_fields

# Each phrase is harmless by itself, and its rewording draws the same picture.
TABLE = {
    r"(colou?rs?|chroma|ink|texture) bleeding": r"\1 smearing",
    r"(colou?r|chroma|ink|texture) bleed": r"\1 smear",
    r"bleeding([ -])edge": r"leading\1edge",
    r"lifeless (and|or) (sterile|artificial)": r"inert \1 \2",
    r"lifeless (lighting|colou?rs|palette|animation)": r"flat \1",
    r"naked eye": "unaided eye",
    r"naked flame": "open flame",
    r"shooting star(s?)": r"meteor\1",
    r"kill switch": "emergency stop",
    r"dead end": "cul-de-sac",
    r"(?:xbox|playstation|nintendo) (controllers?|consoles?)": r"game \1",
    r"(road|lane) marks": r"\1 markings",
    r"(skid|tire|tyre) marks": r"\1 trails",
    r"(\d+) ?\* ?(\d+)": r"\1 x \2",
    r"(\*{1,3})(\w[^*\n]{0,100}?)(?<=\w)\1": r"\2",  # Markdown emphasis
}
PHRASES = [(re.compile(rf"(?<![\w*]){pattern}(?![\w*])", re.IGNORECASE), new) for pattern, new in TABLE.items()]
# Near these words, the phrase may be meant literally.
INJURY = re.compile(
    r"\b(?:(?:blood|wound|injur|corpse|victim|stab[bs]|gash|flesh|dying|murder|dead bod)\w*|stab(?= ))", re.IGNORECASE
)
REACH = 120  # characters either side

ASTERISK = "asterisk"
BLANK_LINE = "a blank line in exact_match matches any word"
EMPTY = "empty prompt"
# Why there is no rewording, for the rules of NVIDIA's that refuse something other than a listed word.
REASONS = {
    ASTERISK: "NVIDIA's matcher takes any * for a censored word, so remove it",
    BLANK_LINE: "the fault is in the list, so remove the blank line from that file",
    EMPTY: "there is no text to reword",
    "one extra character": "it is the entry with one character more; if you mean something else, use a synonym",
    "joined words": "neighbouring words spell the entry; if that is by chance, change one",
}
NOT_HARMLESS = "it is in no phrase that is known to be harmless"


@dataclass(frozen=True)
class Rewording:
    """New text for the phrase from `start` to `end` of a field."""

    start: int
    end: int
    new: str


def around(start: int, end: int) -> tuple[int, int]:
    """Widen a span by `REACH` on each side."""
    return max(start - REACH, 0), end + REACH


def find_rewording(text: str, start: int, end: int) -> Rewording | None:
    """Find a phrase of the table around text[start:end] whose rewording removes that text."""
    refused = text[start:end].strip(".,;:!?\"'").lower()
    window = around(start, end)
    for pattern, template in PHRASES:
        for found in pattern.finditer(text, *window):
            old = found[0]
            new = found.expand(template)
            overlaps = found.start() < end and start < found.end()
            if overlaps and refused in old.lower() and refused not in new.lower():
                return Rewording(found.start(), found.end(), match_case(new, old))
    return None


def match_case(new: str, old: str) -> str:
    """Give the new text the capitals of the old: all of them, or the first."""
    if old.isupper():
        return new.upper()
    if old[0].isupper():
        return new[0].upper() + new[1:]
    return new


def objection(field: Field, hit: Hit, rewording: Rewording | None) -> str | None:
    """Say why the hit gets no rewording, or return None if it may have the table's."""
    if hit.rule in (BLANK_LINE, EMPTY):
        return REASONS[hit.rule]
    if field.name.endswith(KEY):
        return "it is in a JSON key, which is left for you to rename"
    if not rewording or hit.start == hit.end:
        return REASONS.get(hit.rule, NOT_HARMLESS)
    injury = INJURY.search(field.text, *around(hit.start, hit.end))
    if injury:
        phrase = field.text[rewording.start : rewording.end]
        return f"near {quote(injury[0])}, {quote(phrase)} may be meant literally"
    return None


def explain(field: Field, hit: Hit, category: str) -> Finding:
    """Turn a hit into a finding, with a rewording or the reason that there is none."""
    rewording = find_rewording(field.text, hit.start, hit.end)
    why_not = objection(field, hit, rewording)
    can_be_dropped = field.name.startswith("negative_prompt") and hit.rule not in (BLANK_LINE, EMPTY)
    return Finding(
        field=field.name,
        span=(hit.start, hit.end),
        text=field.text[hit.start : hit.end],
        entry=hit.entry,
        rule=hit.rule,
        suggestion=rewording.new if rewording and not why_not else None,
        category=category,
        why_no_suggestion=why_not,
        note=NEGATIVE_NOTE if can_be_dropped else None,
    )


def reword(source: str, name: str, findings: Iterable[Finding]) -> str:
    """Put the findings' suggestions into a prompt, and leave every other character as it was."""
    spans: dict[str, list[tuple[int, int]]] = {}  # by field
    for finding in findings:
        if finding.suggestion:
            spans.setdefault(finding.field, []).append(finding.span)

    pieces = []
    copied = 0  # how much of the source is in `pieces`
    for field in split_fields(source, name):
        for start, end in sorted(spans.get(field.name, [])):
            change = find_rewording(field.text, start, end)
            if not change or INJURY.search(field.text, *around(start, end)):
                continue
            if field.places[change.start] < copied:  # an earlier finding has reworded this phrase
                continue
            new = change.new
            if field.written != source:  # it goes inside a JSON string
                new = json.dumps(new, ensure_ascii=field.written.isascii())[1:-1]
            pieces.append(source[copied : field.places[change.start]])
            pieces.append(new)
            copied = field.places[change.end]
    pieces.append(source[copied:])
    return "".join(pieces)
