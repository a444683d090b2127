"""Our own matcher: whole words and phrases only, in time linear in the text."""

import re
from collections.abc import Iterable, Iterator

from visualgen.errors import ConfigError, quote
from visualgen.guardrail.findings import Finding, Hit, split_fields
from visualgen.guardrail.lists import WordLists
from visualgen.guardrail.rewording import explain
from visualgen.guardrail.spelling import SKELETON, Spellings
from visualgen.guardrail.words import Word, readings, split_words

# Only digits and symbols: letting one letter stand for another confuses real words.
STAND_INS = {"a": "@4*", "e": "3*", "i": "1*", "l": "1", "o": "0@*", "s": "$5", "t": "7", "u": "*"}


def spell(entry: str) -> str:
    """Its words; or nothing, if its symbols matter, as in "18+" or an emoji."""
    words = split_words(entry)
    whole = words and words[0].start == 0 and (words[-1].end == len(entry) or not entry[-1].isascii())
    return " ".join(word.text for word in words) if whole else ""


def as_pattern(entry: str) -> str:
    return r"\b" * entry[0].isalnum() + re.escape(entry) + r"\b" * entry[-1].isalnum()


def plural(spelling: str) -> str:
    if re.search("[^aeiou]y$", spelling):
        return f"{spelling[:-1]}ies"
    return spelling + ("es" if spelling.endswith(("s", "x", "z", "ch", "sh")) else "s")


class Phrases:
    """One list. A loose one also matches plurals, stand-in letters and a phrase written as one word."""

    def __init__(self, entries: Iterable[str], *, loose: bool) -> None:
        spelt = {spelling: entry for entry in entries if (spelling := spell(entry))}
        self._plurals = {plural(spelling): entry for spelling, entry in spelt.items() if loose and len(spelling) > 2}
        joined = {spelling.replace(" ", ""): entry for spelling, entry in spelt.items() if loose}
        forms = self._plurals | joined | spelt
        self._plurals = {spelling: entry for spelling, entry in self._plurals.items() if spelling not in spelt}
        self._spellings = Spellings(forms.items(), STAND_INS if loose else {})
        # Most words start no entry, and one look-up rules them out.
        self._lengths: dict[str, set[int]] = {}
        for spelling in forms:
            self._lengths.setdefault(spelling.split()[0].translate(SKELETON), set()).add(spelling.count(" ") + 1)

    def find(self, words: list[Word]) -> Iterator[Hit]:
        for index, first in enumerate(words):
            for length in self._lengths.get(first.text.translate(SKELETON), ()):
                phrase = words[index : index + length]
                text = " ".join(word.text for word in phrase)
                found = self._spellings.find(text)
                if not found or any(word.after_pause for word in phrase[1:]):
                    continue
                entry, disguised = found
                if not disguised:
                    yield Hit(first.start, phrase[-1].end, entry, "plural" if text in self._plurals else "whole word")
                elif any(map(str.isalpha, text)):  # 455 is a number
                    yield Hit(first.start, phrase[-1].end, entry, "stand-in letters")


def trim_symbols(words: list[Word]) -> list[Word]:
    """In "@name" and "name@host" the symbol is punctuation, not a letter."""
    pieces = []
    for word in words:
        exact = word.end - word.start == len(word.text)  # else the places inside it are unknown
        for part in re.finditer(r"[^@$*]+", word.text):
            span = (word.start + part.start(), word.start + part.end()) if exact else (word.start, word.end)
            pieces.append(Word(part[0], *span, word.after_pause and not part.start()))
    return pieces


class Matcher:
    def __init__(self, lists: WordLists) -> None:
        self._categories = lists.categories
        self._blocked = (Phrases(lists.custom, loose=True), Phrases(lists.exact, loose=False))
        self._allowed = Phrases(
            [*lists.allowed, *(plural(entry) for entry in lists.allowed if " " in entry)], loose=False
        )
        symbols = sorted({entry for entry in (*lists.custom, *lists.exact) if entry and not spell(entry)})
        self._symbols = re.compile("|".join(map(as_pattern, symbols)), re.IGNORECASE) if symbols else None
        self._each_symbol = {entry: re.compile(re.escape(entry), re.IGNORECASE) for entry in symbols}
        if overlong := [entry for entry in (*lists.custom, *lists.exact) if len(entry) > 200]:
            raise ConfigError(
                f"blocklist: {quote(overlong[0])} is too long for an entry: write one word or phrase a line"
            )

    def findings(self, source: str, name: str) -> list[Finding]:
        """Check a whole prompt, plain or JSON. `name` is "prompt" or "negative_prompt"."""
        return [
            explain(field, hit, self._categories[hit.entry])
            for field in split_fields(source, name)
            for hit in self.find(field.text)
        ]

    def find(self, text: str) -> list[Hit]:
        hits: dict[tuple[int, int], Hit] = {}
        ways = readings(text)
        if "\\" in text:  # in JSON that did not parse, an escaped line break would glue an n to the next word
            ways += readings(re.sub(r"\\[nrt]", "  ", text))
        if re.search("[@$*]", text):
            ways += [trim_symbols(words) for words in ways]
        for words in ways:
            found = [hit for phrases in self._blocked for hit in phrases.find(words)]
            # For each place, how far the allowed phrase that covers it reaches. "Naked eye-catching" is none.
            allowed = [hit for hit in self._allowed.find(words if found else []) if text[hit.end : hit.end + 1] != "-"]
            reach = {
                place: hit.end
                for hit in sorted(allowed, key=lambda hit: hit.end)
                for place in range(hit.start, hit.end)
            }
            hits |= {hit[:2]: hit for hit in found if reach.get(hit.start, 0) < hit.end}
        if self._symbols:
            for symbol in self._symbols.finditer(text):
                entry = next(entry for entry, pattern in self._each_symbol.items() if pattern.fullmatch(symbol[0]))
                hits[symbol.span()] = Hit(*symbol.span(), entry, "whole word")
        return sorted(hits.values())
