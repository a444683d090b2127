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
    start: int
    end: int
    new: str


def around(start: int, end: int) -> tuple[int, int]:
    return max(start - REACH, 0), end + REACH


def find_rewording(text: str, start: int, end: int) -> Rewording | None:
    """The table's rewording of the phrase around text[start:end], if it removes that text."""
    window = around(start, end)
    for pattern, template in PHRASES:
        for found in pattern.finditer(text, *window):
            new, core = found.expand(template), text[start:end].strip(".,;:!?\"'").lower()
            if found.start() < end and start < found.end() and core in found[0].lower() and core not in new.lower():
                cased = (
                    new.upper() if found[0].isupper() else new[0].upper() + new[1:] if found[0][0].isupper() else new
                )
                return Rewording(*found.span(), cased)
    return None


def objection(field: Field, hit: Hit, rewording: Rewording | None) -> str | None:
    """Say why the hit gets no rewording, or return None if it may have the table's."""
    if hit.rule in (BLANK_LINE, EMPTY):
        return REASONS[hit.rule]
    if field.name.endswith(KEY):
        return "it is in a JSON key, which is left for you to rename"
    if not rewording or hit.start == hit.end:
        return REASONS.get(hit.rule, NOT_HARMLESS)
    if injury := INJURY.search(field.text, *around(hit.start, hit.end)):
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
    """`source` with the findings' suggestions in place, and every other character as it was."""
    spans: dict[str, list[tuple[int, int]]] = {}
    for finding in (finding for finding in findings if finding.suggestion):
        spans.setdefault(finding.field, []).append(finding.span)
    pieces, done = [], 0
    for field in split_fields(source, name):
        for span in sorted(spans.get(field.name, [])):
            change = find_rewording(field.text, *span)
            if change and not INJURY.search(field.text, *around(*span)) and field.places[change.start] >= done:
                quoted = json.dumps(change.new, ensure_ascii=field.written.isascii())
                escaped = change.new if field.written == source else quoted[1:-1]
                pieces += [source[done : field.places[change.start]], escaped]
                done = field.places[change.end]
    return "".join([*pieces, source[done:]])
