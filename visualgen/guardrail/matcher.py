"""`vg.Guardrail`, and the matcher behind it: whole words and phrases only, in time linear in the text."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from visualgen.files import PathLike, compact
from visualgen.guardrail.findings import Finding, Hit, Report, split_fields
from visualgen.guardrail.lists import WordLists, load_lists
from visualgen.guardrail.rewording import explain
from visualgen.guardrail.words import LETTER, SKELETON, FoldedWord, Spellings, plural, readings, spell, split_words

# Only digits and symbols: letting one letter stand for another confuses real words.
STAND_INS = {"a": "@4*", "e": "3*", "i": "1*", "l": "1", "o": "0@*", "s": "$5", "t": "7", "u": "*"}


class Guardrail:
    """Checks prompts against word lists: a modest default, or the folder `blocklist` in NVIDIA's layout."""

    def __init__(self, *, blocklist: PathLike | None = None) -> None:
        self._lists = load_lists(blocklist)
        self._matcher = Matcher(self._lists)

    def check(self, prompt: str | dict[str, Any], *, negative_prompt: str | dict[str, Any] | None = None) -> Report:
        """Check prompts that are plain text, JSON text or a dict. The report has `safe` and `findings`, and prints."""
        if negative_prompt is None:
            negative_prompt = ""
        if not isinstance(prompt, str | dict) or not isinstance(negative_prompt, str | dict):
            raise TypeError("a prompt must be a string or a dict")
        findings = self._find(compact(prompt), "prompt")
        findings += self._find(compact(negative_prompt), "negative_prompt")
        return Report(tuple(findings))

    def _find(self, source: str, name: str) -> list[Finding]:
        return self._matcher.findings(source, name)


class Matcher:
    def __init__(self, lists: WordLists) -> None:
        custom, exact, allowed = lists.entries
        self._categories = lists.categories
        self._blocked = (Phrases(custom, loose=True), Phrases(exact, loose=False))
        allowed_plurals = [plural(entry) for entry in allowed if " " in entry]
        self._allowed = Phrases([*allowed, *allowed_plurals], loose=False)

        # Entries such as "18+" are not words, so they are matched as they are written.
        literals = sorted({entry for entry in custom + exact if not spell(entry)})
        self._literals = {entry: re.compile(literal_pattern(entry), re.IGNORECASE) for entry in literals}
        self._any_literal = re.compile("|".join(map(literal_pattern, literals)), re.IGNORECASE)

    def findings(self, source: str, name: str) -> list[Finding]:
        """Check a whole prompt, plain or JSON. `name` is "prompt" or "negative_prompt"."""
        findings = []
        for field in split_fields(source, name):
            for hit in self.find(field.text):
                findings.append(explain(field, hit, self._categories[hit.entry]))
        return findings

    def find(self, text: str) -> list[Hit]:
        """Find the entries in one piece of text, in order, with one hit for each span."""
        hits = []
        for words in all_readings(text):
            hits += self._word_hits(text, words)
        if self._literals:
            hits += self._literal_hits(text)
        by_span = {(hit.start, hit.end): hit for hit in hits}
        return sorted(by_span.values())

    def _word_hits(self, text: str, words: list[FoldedWord]) -> list[Hit]:
        """Find the blocked words and phrases that no allowed phrase covers."""
        hits = [hit for phrases in self._blocked for hit in phrases.find(words)]
        if not hits:
            return []
        allowed_until: dict[int, int] = {}  # for each place in an allowed phrase, where the longest such phrase ends
        for allowed in self._allowed.find(words):
            if text.startswith("-", allowed.end):  # "naked eye-catching" is not "naked eye"
                continue
            for place in range(allowed.start, allowed.end):
                allowed_until[place] = max(allowed_until.get(place, 0), allowed.end)
        return [hit for hit in hits if allowed_until.get(hit.start, 0) < hit.end]

    def _literal_hits(self, text: str) -> Iterator[Hit]:
        for found in self._any_literal.finditer(text):
            entry = next(entry for entry, pattern in self._literals.items() if pattern.fullmatch(found[0]))
            yield Hit(found.start(), found.end(), entry, "whole word")


class Phrases:
    """One word list. A loose one also matches plurals, stand-in letters and a phrase written as one word."""

    def __init__(self, entries: Iterable[str], *, loose: bool) -> None:
        as_listed = {}  # like the other forms below, it maps a spelling to its entry
        pauses: dict[str, set[int]] = {}  # by spelling, the words that follow an entry's own comma or full stop
        for entry in entries:
            if spelling := spell(entry):
                as_listed[spelling] = entry
                pauses.setdefault(spelling, set()).update(pauses_in(split_words(entry)))
        self._pauses = {entry: pauses[spelling] for spelling, entry in as_listed.items()}
        plurals = {}
        joined = {}
        if loose:
            plurals = {plural(spelling): entry for spelling, entry in as_listed.items() if len(spelling) > 2}
            joined = {spelling.replace(" ", ""): entry for spelling, entry in as_listed.items()}
        forms = plurals | joined | as_listed
        self._spellings = Spellings(forms, STAND_INS if loose else {})
        self._plurals = plurals.keys() - as_listed.keys()

        # The lengths of the phrases, in words, by the skeleton of their first word.
        # Most words start no entry, and one look-up rules them out.
        self._lengths: dict[str, set[int]] = {}
        for spelling in forms:
            words = spelling.split()
            self._lengths.setdefault(words[0].translate(SKELETON), set()).add(len(words))

    def find(self, words: list[FoldedWord]) -> Iterator[Hit]:
        for index, first in enumerate(words):
            for length in self._lengths.get(first.text.translate(SKELETON), ()):
                phrase = words[index : index + length]
                text = " ".join(word.text for word in phrase)
                found = self._spellings.find(text)
                if not found or not pauses_in(phrase) <= self._pauses[found.entry]:
                    continue
                if not found.with_stand_ins:
                    rule = "plural" if text in self._plurals else "whole word"
                    yield Hit(first.start, phrase[-1].end, found.entry, rule)
                elif any(map(str.isalpha, text)):  # 455 is a number
                    yield Hit(first.start, phrase[-1].end, found.entry, "stand-in letters")


def pauses_in(phrase: list[FoldedWord]) -> set[int]:
    """Return the places of the words that follow a pause inside a phrase: {1} for "Mr. Smith"."""
    return {place for place, word in enumerate(phrase) if place and word.after_pause}


def all_readings(text: str) -> list[list[FoldedWord]]:
    """Split the text into words in each way that a reader might."""
    ways = readings(text)
    if "\\" in text:  # in JSON that did not parse, an escaped line break would glue an n to the next word
        ways += readings(re.sub(r"\\[nrt]", "  ", text))
    if re.search("[@$*]", text):
        ways += [split_at_symbols(words) for words in ways]
    return ways


def split_at_symbols(words: list[FoldedWord]) -> list[FoldedWord]:
    """Read @, $ and * as punctuation and not as letters, as in "@name" and "name@host"."""
    pieces = []
    for word in words:
        kept_its_length = word.end - word.start == len(word.text)
        for part in re.finditer(r"[^@$*]+", word.text):
            after_pause = word.after_pause and part.start() == 0
            if kept_its_length:
                pieces.append(FoldedWord(part[0], word.start + part.start(), word.start + part.end(), after_pause))
            else:  # folding has moved the places inside the word
                pieces.append(FoldedWord(part[0], word.start, word.end, after_pause))
    return pieces


def literal_pattern(entry: str) -> str:
    """Make a regular expression that matches the entry as it is written, but not inside a longer word."""
    before = f"(?<!{LETTER})" if re.match(LETTER, entry[0]) else ""
    after = f"(?!{LETTER})" if re.match(LETTER, entry[-1]) else ""
    return before + r"\s+".join(map(re.escape, entry.split())) + after
