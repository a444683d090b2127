"""Finds repetition among the leaves of one prompt.

Leaves are written side by side and cannot see each other, so a model gives many of them the same pet phrase.
"""

import re
from collections import Counter
from collections.abc import Iterable

PHRASE_WORDS = 4  # "a sight to behold"
PHRASE_LIMIT = 2  # texts in which a phrase may stand: one fact often answers two questions
PASSAGE_WORDS = 8  # a run this long may stand in one leaf only

# Grammar, and the words in which any shot is described. They alone make no phrase.
PLAIN_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the this that these those it its s he his him she her they their them there which who "
        "is are was be being has have and or but as while of in on at to by for from with into "
        "camera frame image scene video",
    )
)

Run = tuple[str, ...]  # words that follow each other, in lower case


def split_words(text: str) -> Run:
    return tuple(re.findall(r"\w+", text.lower()))


def runs_of(words: Run, length: int) -> list[Run]:
    return [words[start : start + length] for start in range(len(words) - length + 1)]


class Repeats:
    """Remembers what the model has written for a prompt, and says what a further answer would repeat.

    A phrase needs two words of the model's own, so the user's subject and short facts, such as a colour, may recur.
    """

    def __init__(self, sentence: str, caption: str) -> None:
        """`sentence` is the user's. `caption` is what the model added to it, which one leaf may take up again."""
        self.sentence = sentence
        self._given = PLAIN_WORDS | set(split_words(sentence))
        self._phrases = Counter(set(self._phrases_in(split_words(caption))))
        self._passages: set[Run] = set()
        self._beginnings: set[Run] = set()  # which catch a copy that is shorter than a passage

    def add(self, answer: str) -> None:
        words = split_words(answer)
        self._phrases.update(self._phrases_in(words))
        self._passages.update(runs_of(words, PASSAGE_WORDS))
        self._beginnings.update(words[:length] for length in range(PASSAGE_WORDS))

    def find(self, answer: str) -> list[Run]:
        """The runs of words in `answer` that have been used enough, in other leaves or earlier in this one."""
        words = split_words(answer)
        phrases = Counter(self._phrases_in(words))
        worn = [phrase for phrase, count in phrases.items() if count > 1 or self._phrases[phrase] >= PHRASE_LIMIT]
        copied = [passage for passage in runs_of(words, PASSAGE_WORDS) if passage in self._passages]
        if phrases and words in self._beginnings:
            copied.append(words)
        return worn + copied

    def words_to_avoid(self, runs: Iterable[Run]) -> set[str]:
        """The words without which `runs` cannot be written. The user's are spared, unless a run has no others."""
        avoid: set[str] = set()
        for run in runs:
            avoid |= (set(run) - self._given) or (set(run) - PLAIN_WORDS)
        return avoid

    def _phrases_in(self, words: Run) -> list[Run]:
        return [run for run in runs_of(words, PHRASE_WORDS) if len(set(run) - self._given) >= 2]
