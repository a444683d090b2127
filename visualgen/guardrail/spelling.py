"""Finds entries that are spelt with stand-in letters, at a cost that does not grow with the list."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

# Letters that any stand-in could confuse collapse into one, so that a dict can find the few candidates.
SKELETON = str.maketrans("aeiouvl@4310" + "$5" + "7", "*" * 12 + "ss" + "t")


class Spellings:
    """`entries` pairs a spelling with the entry to report. `stand_ins` gives what may replace each letter."""

    def __init__(self, entries: Iterable[tuple[str, str]], stand_ins: Mapping[str, str]) -> None:
        self._stand_ins = stand_ins
        self._plain = dict(entries)
        self._candidates = defaultdict(list)
        for spelling in self._plain:
            self._candidates[spelling.translate(SKELETON)].append(spelling)

    def find(self, text: str) -> tuple[str, bool] | None:
        """The entry that `text` spells, and whether it takes stand-ins to do so."""
        if text in self._plain:
            return self._plain[text], False
        for spelling in self._candidates.get(text.translate(SKELETON), ()):
            if all(a == b or b in self._stand_ins.get(a, "") for a, b in zip(spelling, text, strict=True)):
                return self._plain[spelling], True
        return None
