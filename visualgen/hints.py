"""Pieces of error messages."""

import difflib
import reprlib
from collections.abc import Iterable

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def quote(value: object) -> str:
    """A user's value for a message: escaped, and cut short if it is long."""
    return _SHORT.repr(value)


def suggest(wrong: object, options: Iterable[str]) -> str:
    """`; did you mean 'x'?` for the option that is nearest to `wrong`, or nothing if none is near."""
    by_spelling = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(str(wrong)[:80].lower(), by_spelling, n=1)
    return f"; did you mean {by_spelling[nearest[0]]!r}?" if nearest else ""


def printable(text: str) -> str:
    """Control characters as escapes, so that a user's text cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
