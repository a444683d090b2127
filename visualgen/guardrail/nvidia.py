"""Predicts the verdict of cosmos_guardrail's word lists, quirks included. docs/guides/guardrail.md lists the rules.

Like the original, it reads a JSON prompt as raw text, keys and escapes included.
"""

import bisect
import re
import string
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

from visualgen.guardrail.findings import Field, Finding, Hit, split_fields
from visualgen.guardrail.lists import WordLists
from visualgen.guardrail.rewording import ASTERISK, BLANK_LINE, EMPTY, explain
from visualgen.guardrail.spelling import Spellings
from visualgen.guardrail.wordnet import Lemmas

PUBLICLY_KNOWN = ("bleeding", "lifeless")  # the only entries of the gated lists that NVIDIA has named
PUBLIC_CATEGORY = "known to be on NVIDIA's list"
NO_ENTRY_CATEGORY = "formatting"  # for an asterisk or an empty prompt, which no list holds
STAND_INS = {"a": "@*4", "e": "*3", "i": "*l1", "o": "*0@", "u": "*v", "v": "*u", "l": "1", "s": "$5", "t": "7"}
WORD = re.compile(r"""[a-z0-9@$*"']+""")
# Close to NLTK's word tokenizer: punctuation, quotes and clitics come off, while hyphens and slashes stay.
TOKEN = re.compile(
    r"""(?:[^\s;@#$%&?!*()\[\]{}<>"`:,.'-]|[:,](?=\d)|-(?!-)|\.(?![.\s\])}>"']|$)"""
    r"""|(?<=\w)'(?!(?i:[smd]|ll|re|ve)\b)(?=\w))+|\.{2,}|--|(?<=\w)'\w+|\S"""
)
PARTIAL_FROM = 4  # characters in an entry


class Piece(NamedTuple):
    """A word as the censor sees it, and where it came from."""

    text: str
    gap: str  # what separates it from the word before
    start: int
    end: int


def split_pieces(text: str) -> list[Piece]:
    pieces, previous = [], 0
    for found in WORD.finditer(text):
        pieces.append(Piece(found[0], text[previous : found.start()], *found.span()))
        previous = found.end()
    return pieces


class NvidiaMatcher:
    """With no lists it knows only the public entries, so finding nothing proves nothing."""

    def __init__(self, lists: WordLists | None) -> None:
        custom, exact, allowed = (lists.custom, lists.exact, lists.allowed) if lists else (PUBLICLY_KNOWN, (), ())
        self._categories = lists.categories if lists else dict.fromkeys(PUBLICLY_KNOWN, PUBLIC_CATEGORY)
        # With nothing in custom/, NVIDIA's censor falls back on a list of its own.
        self.complete = bool(lists and lists.custom)
        self._allowed = {entry.lower() for entry in allowed}
        censored = {entry.lower(): entry for entry in custom if entry.lower() not in self._allowed}
        self._censored = Spellings(censored.items(), STAND_INS)
        self._longest = max(map(len, censored), default=0)
        self._joins = max([1, *(len(WORD.sub("", entry)) for entry in censored)])
        self._lemmas = Lemmas(lists.folder if lists else None)
        self._exact = {" ".join(entry.lower().split()): entry for entry in exact}
        self._exact_lengths: dict[str, set[int]] = {}
        for entry in filter(None, self._exact):
            self._exact_lengths.setdefault(re.split(r"\b", entry)[1 if re.match(r"\w", entry) else 0], set()).add(
                len(entry)
            )
        # One extra character spoils an entry's start or its end, never both.
        partial = [entry for entry in self._exact if len(entry) >= PARTIAL_FROM]
        self._starts = {(entry[:2], len(entry) + 1) for entry in partial}
        self._ends = {(entry[-2:], len(entry) + 1) for entry in partial}
        self._word_counts = {entry.count(" ") + 1 for entry in partial}

    def find(self, source: str, name: str) -> list[Finding]:
        """`source` is the prompt exactly as it is sent."""
        if not source:
            return [explain(Field(name, "", 0, ""), Hit(0, 0, "", EMPTY), NO_ENTRY_CATEGORY)]
        text = re.sub(r"[^\x00-\x7f]", " ", source)
        lower, hits = text.lower(), {}
        for hit in (
            *self._lemma_hits(text),
            *self._censor(lower),
            *self._partial_hits(lower),
            *self._whole_hits(lower),
        ):
            hits[hit.start] = hit  # a later rule gives the plainer reason
        for found in re.finditer(r"\*+", text):
            hits.setdefault(found.start(), Hit(*found.span(), "", ASTERISK))
        fields = split_fields(source, name) or [Field(name, source, 0, source)]
        starts = [field.start for field in fields]
        findings = []
        for hit in sorted(hits.values()):
            field = fields[max(bisect.bisect_right(starts, hit.start + 1) - 1, 0)]
            category = NO_ENTRY_CATEGORY if hit.rule == ASTERISK else self._categories[hit.entry]
            findings.append(explain(field, locate(field, hit), category))
        return list({(finding.field, finding.span[0]): finding for finding in findings}.values())

    def _censor(self, text: str) -> Iterator[Hit]:
        """Words alone, then joined to those that follow, with and without what lies between."""
        pieces = split_pieces(text)
        for index, first in enumerate(pieces):
            glued = spaced = ""
            # When it may join only one word, the original looks ahead from every other word.
            joins = 0 if self._joins == 1 and index % 2 else self._joins
            for piece in pieces[index : index + joins + 1]:
                glued, spaced = glued + piece.text, spaced + piece.gap * bool(spaced) + piece.text
                if len(glued) > self._longest:
                    break
                plain = self._censored.find(spaced)
                found = plain or (self._censored.find(glued) if glued != spaced else None)
                if found and not self._restored(text, first):
                    rule = "stand-in letters" if found[1] else "whole word" if plain else "joined words"
                    yield Hit(first.start, piece.end, found[0], rule)
                    break

    def _restored(self, text: str, piece: Piece) -> bool:
        """A whitelisted word is put back after censoring, even where it began a longer match."""
        before, after = text[max(piece.start - 50, 0) : piece.start + 1], text[piece.start + 1 : piece.end + 50]
        return (before.split()[-1] + re.split(r"\s", after)[0]).strip(string.punctuation) in self._allowed

    def _lemma_hits(self, text: str) -> Iterator[Hit]:
        """The censor again, on the text split into tokens with each noun in its base form."""
        tokens = list(TOKEN.finditer(text))
        lemmas, starts, place = [], [], 0
        for token in tokens:
            readings = self._lemmas.readings(token[0])
            lemma = next((form for form in readings[1:] if self._censored.find(form)), readings[0])
            if lemma == '"':  # NLTK rewrites quotes, and only the closing kind counts as a word
                lemma = "``" if not token.start() or text[token.start() - 1] in " ([{<" else "''"
            lemmas.append(lemma.lower())
            starts.append(place)
            place += len(lemma) + 1
        for hit in self._censor(" ".join(lemmas)):
            first, last = (bisect.bisect_right(starts, edge) - 1 for edge in (hit.start, hit.end - 1))
            changed = any(lemmas[n] != tokens[n][0].lower() for n in range(first, last + 1))
            start = tokens[first].start() + hit.start - starts[first]
            end = tokens[last].end() - (starts[last] + len(lemmas[last]) - hit.end)
            yield Hit(start, end, hit.entry, "plural" if changed else hit.rule)

    def _whole_hits(self, text: str) -> Iterator[Hit]:
        if "" in self._exact and (word := re.search(r"\w+", text)):
            yield Hit(*word.span(), "", BLANK_LINE)
        kept = [found.start() for found in re.finditer(r"\S|(?<=\S)\s", text)]  # runs of spaces count as one
        tight = re.sub(r"\s+", " ", text).lstrip()
        edges = {found.start() for found in re.finditer(r"\b", tight)}
        for run in re.finditer(r"\w+|\W+", tight):
            for length in self._exact_lengths.get(run[0], ()):
                start, end = run.start(), run.start() + length
                if start in edges and end in edges and tight[start:end] in self._exact:
                    yield Hit(kept[start], kept[end - 1] + 1, self._exact[tight[start:end]], "whole word")

    def _partial_hits(self, text: str) -> Iterator[Hit]:
        """The original's similarity threshold can pass only an entry, or an entry plus one character."""
        words = list(re.finditer(r"\S+", text))
        texts = [word[0] for word in words]
        for count in self._word_counts:
            for index in range(len(words) - count + 1):
                window = " ".join(texts[index : index + count])
                size, near = len(window), [window]
                if (window[:2], size) in self._starts or (window[-2:], size) in self._ends:
                    near += (window[:cut] + window[cut + 1 :] for cut in range(size))
                for entry in near:
                    if entry in self._exact and len(entry) >= PARTIAL_FROM and is_similar(window, entry, count):
                        rule = "whole word" if entry == window else "one extra character"
                        yield Hit(words[index].start(), words[index + count - 1].end(), self._exact[entry], rule)
                        break


def is_similar(window: str, entry: str, word_count: int) -> bool:
    """difflib has the last word, as it misses some insertions among repeated letters."""
    return entry.count(" ") + 1 == word_count and SequenceMatcher(None, window, entry).ratio() >= (
        len(entry) - 0.5
    ) / len(entry)


def locate(field: Field, hit: Hit) -> Hit:
    """Move a hit in the raw text to its place in the field where it starts."""
    start, end = (min(bisect.bisect_left(field.places, place), len(field.text)) for place in hit[:2])
    return hit._replace(start=start, end=end)
