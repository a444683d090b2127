"""Splits text into normalised words that remember where they stood."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

# Cyrillic and Greek letters that pass for Latin ones, and the dotless i.
LOOK_ALIKES = {
    unicodedata.lookup(f"{script} SMALL LETTER {name.replace('_', ' ')}"): latin
    for script, names, letters in (
        ("CYRILLIC", "A VE IE KA EM EN O ER ES TE U HA DZE JE BYELORUSSIAN-UKRAINIAN_I", "abekmhopctyxsji"),
        ("GREEK", "ALPHA BETA EPSILON IOTA KAPPA NU OMICRON RHO TAU UPSILON CHI", "abeikvoptux"),
        ("LATIN", "DOTLESS_I", "i"),
    )
    for name, latin in zip(names.split(), letters, strict=True)
}
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: each character counts as a word
LETTER = rf"[^\W_{UNSPACED}]"
# @, $ and * may stand in for letters. Around a word, * is emphasis.
WORD = re.compile(rf"[{UNSPACED}]|(?:{LETTER}|[@$])++(?:\*++(?:{LETTER}|[@$])++)*+")
PAUSE = re.compile(r"[.,;:!?]\s")


class Word(NamedTuple):
    text: str
    start: int
    end: int
    after_pause: bool  # a phrase cannot reach back over a comma or a full stop


def is_invisible(character: str) -> bool:
    return unicodedata.category(character) in ("Cf", "Cc") and not character.isspace()


@lru_cache(maxsize=4096)
def fold(character: str) -> str:
    """Lower case, without accents, width or styling. It may come out empty or longer."""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    if not character.isalpha() and (len(parts) > 1 or unicodedata.category(character) == "No"):
        return " "  # a trade mark or a footnote is no part of the word before it
    # Voicing marks and Indic vowel signs change the word; Latin accents and variation selectors do not.
    return "".join(LOOK_ALIKES.get(part, part) for part in parts if not re.match("[\u0300-\u036f\ufe00-\ufe0f]", part))


def split_words(text: str, *, invisible: str = "") -> list[Word]:
    """`invisible` replaces each character that takes no room."""
    origins: Sequence[int]
    if text.isascii() and text.isprintable():
        folded, origins = text.lower(), range(len(text))
    else:
        pieces = [invisible if is_invisible(character) else fold(character) for character in text]
        folded, origins = "".join(pieces), [index for index, piece in enumerate(pieces) for _ in piece]
    words, previous = [], 0
    for found in WORD.finditer(folded):
        start, end = found.span()
        words.append(Word(found[0], origins[start], origins[end - 1] + 1, bool(PAUSE.search(folded, previous, start))))
        previous = end
    return words


def readings(text: str) -> list[list[Word]]:
    """An invisible character can split a word or glue two together, so such text is read both ways."""
    hidden = not text.isprintable() and any(map(is_invisible, text))
    return [split_words(text, invisible=filler) for filler in (("", " ") if hidden else ("",))]
