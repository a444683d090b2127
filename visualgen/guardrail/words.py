"""Sees through disguised words: styled, accented, look-alike and invisible characters, and stand-ins as in "g0re"."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

# Letters that pass for Latin ones, by script and by their names in Unicode.
LOOK_ALIKE_NAMES = {
    "CYRILLIC": {
        "A": "a",
        "VE": "b",
        "IE": "e",
        "KA": "k",
        "EM": "m",
        "EN": "h",
        "O": "o",
        "ER": "p",
        "ES": "c",
        "TE": "t",
        "U": "y",
        "HA": "x",
        "DZE": "s",
        "JE": "j",
        "BYELORUSSIAN-UKRAINIAN I": "i",
    },
    "GREEK": {
        "ALPHA": "a",
        "BETA": "b",
        "EPSILON": "e",
        "IOTA": "i",
        "KAPPA": "k",
        "NU": "v",
        "OMICRON": "o",
        "RHO": "p",
        "TAU": "t",
        "UPSILON": "u",
        "CHI": "x",
    },
    "LATIN": {"DOTLESS I": "i"},
}
LOOK_ALIKES = {
    unicodedata.lookup(f"{script} SMALL LETTER {name}"): latin
    for script, letters in LOOK_ALIKE_NAMES.items()
    for name, latin in letters.items()
}
# Latin accents and variation selectors. Other marks, such as voicing marks and Indic vowel signs, change the word.
DECORATION = re.compile("[\u0300-\u036f\ufe00-\ufe0f\U000e0100-\U000e01ef]")
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: each character counts as a word
LETTER = rf"[^\W_{UNSPACED}]"
# @, $ and * may stand in for letters. Around a word, * is emphasis.
WORD = re.compile(rf"[{UNSPACED}]|(?:{LETTER}|[@$])++(?:\*++(?:{LETTER}|[@$])++)*+")
BLANKS = "\u115f\u1160\u3164\uffa0"  # Hangul fillers: they count as letters, and draw nothing
PAUSE = re.compile(r"[.,;:!?]\s")


class FoldedWord(NamedTuple):
    """A word in plain lower case, and where it stands in the original text."""

    text: str
    start: int
    end: int
    after_pause: bool  # a phrase cannot reach back over a comma or a full stop


def is_invisible(character: str) -> bool:
    return character in BLANKS or (unicodedata.category(character) in ("Cf", "Cc") and not character.isspace())


@lru_cache(maxsize=4096)
def fold(character: str) -> str:
    """Turn a character into lower case, without accents, width or styling. It may come out empty or longer."""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    if not character.isalpha() and (len(parts) > 1 or unicodedata.category(character) == "No"):
        return " "  # a trade mark or a footnote is no part of the word before it
    return "".join(LOOK_ALIKES.get(part, part) for part in parts if not DECORATION.match(part))


def split_words(text: str, *, invisible: str = "") -> list[FoldedWord]:
    """Fold the text and split it into words. `invisible` replaces each character that takes no room."""
    origins: Sequence[int]  # for each folded character, its index in `text`
    if text.isascii() and text.isprintable():
        folded = text.lower()
        origins = range(len(text))
    else:
        pieces = [invisible if is_invisible(character) else fold(character) for character in text]
        folded = "".join(pieces)
        origins = [index for index, piece in enumerate(pieces) for _ in piece]

    words = []
    previous_end = 0
    for found in WORD.finditer(folded):
        start, end = found.span()
        after_pause = bool(PAUSE.search(folded, previous_end, start))
        words.append(FoldedWord(found[0], origins[start], origins[end - 1] + 1, after_pause))
        previous_end = end
    return words


def readings(text: str) -> list[list[FoldedWord]]:
    """Split the text into words, twice if it has an invisible character: that can split a word or glue two."""
    if any(map(is_invisible, set(text))):
        return [split_words(text, invisible=""), split_words(text, invisible=" ")]
    return [split_words(text)]


def spell(entry: str) -> str:
    """Fold an entry into words with single spaces. It is empty if the entry's symbols matter, as in "18+"."""
    words = split_words(entry)
    if not words:
        return ""
    starts_with_symbol = words[0].start > 0
    ends_with_symbol = words[-1].end < len(entry) and entry[-1].isascii()  # otherwise it may be an accent
    if starts_with_symbol or ends_with_symbol:
        return ""
    return " ".join(word.text for word in words)


def plural(spelling: str) -> str:
    if re.search("[^aeiou]y$", spelling):
        return f"{spelling[:-1]}ies"
    if spelling.endswith(("s", "x", "z", "ch", "sh")):
        return f"{spelling}es"
    return f"{spelling}s"


def allowed_spellings(entries: Iterable[str]) -> set[str]:
    """Spell the whitelist's entries, and the plurals of those that are phrases."""
    entries = list(entries)
    plurals = [plural(entry) for entry in entries if " " in entry]
    return set(map(spell, entries + plurals)) - {""}


# Collapses the letters that any stand-in could confuse, so "gore" and "g0re" both have the skeleton "g*r*".
SKELETON = str.maketrans(dict.fromkeys("aeiouvl@4310", "*") | {"$": "s", "5": "s", "7": "t"})


class SpeltEntry(NamedTuple):
    entry: str
    with_stand_ins: bool


class Spellings:
    """Finds the entry that a text spells, stand-ins included, at a cost that does not grow with the list.

    `entries` maps each spelling to the entry to report. `stand_ins` gives what may replace each letter.
    """

    def __init__(self, entries: Mapping[str, str], stand_ins: Mapping[str, str]) -> None:
        self._entries = entries
        self._stand_ins = stand_ins
        self._by_skeleton = defaultdict(list)
        for spelling in entries:
            self._by_skeleton[spelling.translate(SKELETON)].append(spelling)

    def find(self, text: str) -> SpeltEntry | None:
        if text in self._entries:
            return SpeltEntry(self._entries[text], with_stand_ins=False)
        for spelling in self._by_skeleton.get(text.translate(SKELETON), ()):
            pairs = zip(spelling, text, strict=True)
            if all(written == letter or written in self._stand_ins.get(letter, "") for letter, written in pairs):
                return SpeltEntry(self._entries[spelling], with_stand_ins=True)
        return None
