"""Predicts the verdict of cosmos_guardrail's word lists, quirks included. docs/guides/guardrail.md lists the rules.

The original has two parts. Its censor replaces the entries of custom/ with asterisks, in the text and again in the
text's lemmas, and any asterisk then refuses the prompt. The entries of exact_match/ are searched for, whole and with
one extra character. Both read a JSON prompt as raw text, keys and escapes included.
"""

import bisect
import re
import string
import zipfile
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from visualgen.errors import ConfigError
from visualgen.guardrail.findings import Field, Finding, Hit, split_fields
from visualgen.guardrail.lists import WordLists
from visualgen.guardrail.rewording import ASTERISK, BLANK_LINE, EMPTY, explain
from visualgen.guardrail.words import Spellings, SpeltEntry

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
PARTIAL_FROM = 4  # an entry of this many characters also matches with one more
# WordNet's rules for regular plurals: an ending, and what replaces it.
ENDINGS = {
    "s": "",
    "ses": "s",
    "ves": "f",
    "xes": "x",
    "zes": "z",
    "ches": "ch",
    "shes": "sh",
    "men": "man",
    "ies": "y",
}


class NvidiaMatcher:
    """With no lists it knows only the public entries, so finding nothing proves nothing."""

    def __init__(self, lists: WordLists | None) -> None:
        if lists:
            self._censor = Censor(lists.custom, lists.allowed, Lemmatizer(lists.folder))
            self._exact = ExactEntries(lists.exact)
            self._categories = lists.categories
        else:
            self._censor = Censor(PUBLICLY_KNOWN, (), Lemmatizer(None))
            self._exact = ExactEntries(())
            self._categories = dict.fromkeys(PUBLICLY_KNOWN, PUBLIC_CATEGORY)
        # With nothing in custom/, NVIDIA's censor falls back on a list of its own.
        self.complete = bool(lists and lists.custom)

    def find(self, source: str, name: str) -> list[Finding]:
        """Check a prompt, exactly as it is sent. `name` is "prompt" or "negative_prompt"."""
        whole = Field(name, source, 0, source)
        if not source:
            return [explain(whole, Hit(0, 0, "", EMPTY), NO_ENTRY_CATEGORY)]
        fields = split_fields(source, name) or [whole]
        starts = [field.start for field in fields]
        findings = {}  # one for each place in a field
        for hit in self._hits(source):
            # The censor takes a quote for part of a word, so a hit can start one character before its field.
            index = bisect.bisect_right(starts, hit.start + 1) - 1
            field = fields[max(index, 0)]
            category = NO_ENTRY_CATEGORY if hit.rule == ASTERISK else self._categories[hit.entry]
            located = locate(field, hit)
            findings[field.name, located.start] = explain(field, located, category)
        return list(findings.values())

    def _hits(self, source: str) -> list[Hit]:
        """Apply every rule to the raw text, and keep one hit for each start."""
        text = re.sub(r"[^\x00-\x7f]", " ", source)
        lower = text.lower()
        hits = [
            *self._censor.find_in_lemmas(text),
            *self._censor.find(lower),
            *self._exact.find_partial(lower),
            *self._exact.find_whole(lower),
        ]
        by_start = {hit.start: hit for hit in hits}  # a later rule gives the plainer reason
        for found in re.finditer(r"\*+", text):
            by_start.setdefault(found.start(), Hit(found.start(), found.end(), "", ASTERISK))
        return sorted(by_start.values())


def locate(field: Field, hit: Hit) -> Hit:
    """Move a hit in the raw text to its place in the field where it starts."""
    start = bisect.bisect_left(field.places, hit.start)
    end = bisect.bisect_left(field.places, hit.end)
    return hit._replace(start=min(start, len(field.text)), end=min(end, len(field.text)))


class Censor:
    """The rules for custom/: whole words, stand-in letters, joined words and plurals."""

    def __init__(self, entries: Iterable[str], allowed: Iterable[str], lemmatizer: "Lemmatizer") -> None:
        self._allowed = {entry.lower() for entry in allowed}
        censored = {entry.lower(): entry for entry in entries if entry.lower() not in self._allowed}
        self._spellings = Spellings(censored, STAND_INS)
        self._longest = max(map(len, censored), default=0)
        separators = [len(WORD.sub("", entry)) for entry in censored]
        self._most_joined = max([1, *separators])  # how many of the following words a word may be joined to
        self._lemmatizer = lemmatizer

    def find(self, text: str) -> Iterator[Hit]:
        """Try each word of lower-case text alone, then joined to those that follow, with and without the gaps."""
        words = list(WORD.finditer(text))
        for index, first in enumerate(words):
            joined = self._most_joined
            if joined == 1 and index % 2:  # the original then looks ahead only from every other word
                joined = 0
            glued = ""
            for last in words[index : index + joined + 1]:
                glued += last[0]
                if len(glued) > self._longest:
                    break
                written = text[first.start() : last.end()]
                as_written = self._spellings.find(written)
                found = as_written
                if not found and glued != written:
                    found = self._spellings.find(glued)
                if found and not self._is_restored(text, first):
                    yield Hit(first.start(), last.end(), found.entry, name_rule(found, joined=not as_written))
                    break

    def _is_restored(self, text: str, word: re.Match[str]) -> bool:
        """Say whether the word is whitelisted. Such a word is put back, even where it began a longer match."""
        start, end = word.span()
        before = text[max(start - 50, 0) : start + 1]
        after = text[start + 1 : end + 50]
        between_spaces = before.split()[-1] + re.split(r"\s", after)[0]
        return between_spaces.strip(string.punctuation) in self._allowed

    def find_in_lemmas(self, text: str) -> Iterator[Hit]:
        """Censor again, on the text split into tokens with each noun in its base form."""
        tokens = list(TOKEN.finditer(text))
        lemmas = [self._lemma(text, token) for token in tokens]
        starts = []  # of each lemma, once they are joined by spaces
        place = 0
        for lemma in lemmas:
            starts.append(place)
            place += len(lemma) + 1

        for hit in self.find(" ".join(lemmas)):
            first = bisect.bisect_right(starts, hit.start) - 1
            last = bisect.bisect_right(starts, hit.end - 1) - 1
            changed = any(lemmas[index] != tokens[index].group().lower() for index in range(first, last + 1))
            start = tokens[first].start() + (hit.start - starts[first])
            end = tokens[last].end() - (starts[last] + len(lemmas[last]) - hit.end)
            yield Hit(start, end, hit.entry, "plural" if changed else hit.rule)

    def _lemma(self, text: str, token: re.Match[str]) -> str:
        """Choose the token's base form, in lower case. Among several guesses, one that is censored wins."""
        lemma, *guesses = self._lemmatizer.base_forms(token[0])
        for guess in guesses:
            if self._spellings.find(guess):
                lemma = guess
                break
        if lemma == '"':  # NLTK rewrites quotes, and only the closing kind counts as a word
            opens = token.start() == 0 or text[token.start() - 1] in " ([{<"
            return "``" if opens else "''"
        return lemma.lower()


def name_rule(found: SpeltEntry, *, joined: bool) -> str:
    if found.with_stand_ins:
        return "stand-in letters"
    return "joined words" if joined else "whole word"


class ExactEntries:
    """The rules for exact_match/. Both searches take lower-case text."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = {" ".join(entry.lower().split()): entry for entry in entries}
        self._lengths: dict[str, set[int]] = {}  # of the entries, by their first word or run of symbols
        for spelling in self._entries:
            if first_run := re.match(r"\w+|\W+", spelling):
                self._lengths.setdefault(first_run[0], set()).add(len(spelling))

        # One extra character spoils an entry's start or its end, never both.
        long_enough = [spelling for spelling in self._entries if len(spelling) >= PARTIAL_FROM]
        self._starts = {(spelling[:2], len(spelling) + 1) for spelling in long_enough}
        self._ends = {(spelling[-2:], len(spelling) + 1) for spelling in long_enough}
        self._word_counts = {spelling.count(" ") + 1 for spelling in long_enough}

    def find_whole(self, text: str) -> Iterator[Hit]:
        """Find entries between word boundaries. A run of white space counts as one space."""
        if "" in self._entries:
            word = re.search(r"\w+", text)
            if word:
                yield Hit(word.start(), word.end(), "", BLANK_LINE)
        tight = re.sub(r"\s+", " ", text).lstrip()
        origins = [found.start() for found in re.finditer(r"\S|(?<=\S)\s", text)]  # of each character of `tight`
        boundaries = {found.start() for found in re.finditer(r"\b", tight)}
        for run in re.finditer(r"\w+|\W+", tight):
            for length in self._lengths.get(run[0], ()):
                start = run.start()
                end = start + length
                if start in boundaries and end in boundaries and tight[start:end] in self._entries:
                    yield Hit(origins[start], origins[end - 1] + 1, self._entries[tight[start:end]], "whole word")

    def find_partial(self, text: str) -> Iterator[Hit]:
        """Find what passes the original's similarity threshold: an entry, or an entry plus one character."""
        words = list(re.finditer(r"\S+", text))
        texts = [word[0] for word in words]
        for count in self._word_counts:
            for index in range(len(words) - count + 1):
                window = " ".join(texts[index : index + count])
                size = len(window)
                candidates = [window]
                if (window[:2], size) in self._starts or (window[-2:], size) in self._ends:
                    candidates += [window[:cut] + window[cut + 1 :] for cut in range(size)]
                for spelling in candidates:
                    if spelling in self._entries and is_similar(window, spelling, count):
                        rule = "whole word" if spelling == window else "one extra character"
                        yield Hit(words[index].start(), words[index + count - 1].end(), self._entries[spelling], rule)
                        break


def is_similar(window: str, spelling: str, word_count: int) -> bool:
    """Apply the original's own test, since difflib misses some insertions among repeated letters."""
    if len(spelling) < PARTIAL_FROM or spelling.count(" ") + 1 != word_count:
        return False
    threshold = (len(spelling) - 0.5) / len(spelling)
    return SequenceMatcher(None, window, spelling).ratio() >= threshold


class WordNet(NamedTuple):
    nouns: set[str]
    irregular: dict[str, list[str]]  # the base forms of each irregular plural


class Lemmatizer:
    """Finds nouns' base forms in the WordNet that comes with NVIDIA's lists. Importing NLTK would take seconds."""

    def __init__(self, lists_folder: Path | None) -> None:
        self._source = None
        if lists_folder:
            places = [lists_folder / "nltk_data/corpora" / name for name in ("wordnet", "wordnet.zip")]
            self._source = next((place for place in places if place.exists()), None)

    def base_forms(self, word: str) -> list[str]:
        """Return the shortest noun that `word` is a form of. Without WordNet: the word, then a guess for each rule."""
        stems = [word.removesuffix(old) + new for old, new in ENDINGS.items() if word.endswith(old)]
        if not self._source:
            return [word, *stems] if word.islower() else [word]
        forms = [word, *self._wordnet.irregular.get(word, stems)]
        nouns = [form for form in forms if form and form in self._wordnet.nouns]
        return [min(nouns, key=len, default=word)]

    @cached_property
    def _wordnet(self) -> WordNet:
        assert self._source
        try:
            folder = self._source if self._source.is_dir() else zipfile.Path(self._source, "wordnet/")
            index = (folder / "index.noun").read_text(encoding="utf-8")
            exceptions = (folder / "noun.exc").read_text(encoding="utf-8")
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise ConfigError(f"blocklist: cannot read WordNet in {self._source}: {error}") from None
        nouns = {line.partition(" ")[0] for line in index.splitlines()}
        rows = [line.split() for line in exceptions.splitlines() if line.strip()]
        return WordNet(nouns, {plural: base_forms for plural, *base_forms in rows})
