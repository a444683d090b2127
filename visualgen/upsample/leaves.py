"""Writes the leaves of a prompt, which are its pieces of prose.

Each leaf is one question to the language model. An answer is cut where it is complete, and is asked for again if the
guardrail blocks it or it repeats other leaves. This module deals in text: tokens are the model's business, and it
imports no torch.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from visualgen.errors import RequestError, quote
from visualgen.guardrail import Guardrail
from visualgen.upsample.batch import DecodeRequest

if TYPE_CHECKING:
    from visualgen.upsample.model import FewShot, LanguageModel

log = logging.getLogger(__name__)

RETRIES = 4  # for a leaf that the guardrail blocks, or that repeats others
RETRY_TEMPERATURE = 0.7  # after the guardrail has blocked an answer
BLOCKED = "the guardrail refused what the model wrote"
REPEATED = "the model kept repeating itself"

# A comma at which a sentence could have ended: not the one in "a long, gleaming car" or in "red, green, and blue".
CLAUSE_END = re.compile(
    r";\s|,\s(?=(?:with|which|where|while|as|but|like|its|their|(?:and|\w+ing) (?:an?|the|its?|their|them))\b)"
)
# Not the full stop in "f/2.8", "Dr. Lee", "e.g." or "...".
SENTENCE_END = re.compile(r"(?<![\d.])(?<!\bMr)(?<!\bMrs)(?<!\b[DS][rt])(?<!\.\w)[.!?][\"\u201d]?(?=\s|$)")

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

Words = tuple[str, ...]  # that follow each other, in lower case


@dataclass(frozen=True)
class Leaf:
    """The question whose answer becomes one piece of prose, and the rules for that answer."""

    question: str
    max_tokens: int  # beyond those of the original
    opening: str = ""  # the answer's first words, which keep a small model on the subject
    sentences: int | None = 1  # None: to the end of the line
    examples: "FewShot" = ()
    original: str = ""  # the text that it revises, which stays if no whole answer comes
    expected_words: frozenset[str] = frozenset()  # an answer without at least half of them has strayed

    def find_end(self, answer: str) -> int | None:
        """Find where an answer is complete: after its sentences or its first line, whichever is sooner."""
        ends = []
        first_line = re.search(r"\S[^\n]*(?=\n)", answer)
        if first_line:
            ends.append(first_line.end())
        if self.sentences:
            sentence_ends = [found.end() for found in SENTENCE_END.finditer(answer)]
            if len(sentence_ends) >= self.sentences:
                ends.append(sentence_ends[self.sentences - 1])
        return min(ends, default=None)

    def tidy(self, answer: str, *, reached_eos: bool) -> str:
        """Make the leaf's text from what the model wrote after the opening. A useless answer gives the original."""
        end = self.find_end(answer)
        if end is not None:
            answer = answer[:end]
        elif not reached_eos:  # it ran out of tokens
            if self.original:
                return self.original
            answer = cut_unfinished(answer)
        answer = re.sub(r"\s+", " ", answer)
        answer = "".join(character for character in answer if character.isprintable() and character not in "*\ufffd")

        words = set(split_words(answer))
        has_strayed = len(self.expected_words & words) < len(self.expected_words) / 2
        is_unchanged = answer.split() == self.original.split()
        if not words or has_strayed or is_unchanged:
            return self.original
        return (self.opening + answer).strip()


def split_words(text: str) -> Words:
    return tuple(re.findall(r"\w+", text.lower()))


def cut_unfinished(text: str) -> str:
    """Cut text that ran out of tokens back to its last whole sentence, or else clause, or else word."""
    sentence_ends = [found.end() for found in SENTENCE_END.finditer(text)]
    clause_ends = [found.start() for found in CLAUSE_END.finditer(text) if found.start() > 0]
    late_commas = [found.start() for found in re.finditer(r"[,;]\s", text) if found.start() > len(text) / 3]
    word_ends = [found.start() for found in re.finditer(r"(?<=\S)\s", text)]
    for ends in (sentence_ends, clause_ends, late_commas, word_ends):
        if ends:
            return text[: ends[-1]]
    return text


def without_last_clauses(text: str) -> list[str]:
    """List the sentence without its last clause, without its last two, and so on."""
    ends = [found.start() for found in CLAUSE_END.finditer(text)]
    return [f"{text[:end]}." for end in reversed(ends) if split_words(text[:end])]


def runs_of(words: Words, length: int) -> list[Words]:
    return [words[start : start + length] for start in range(len(words) - length + 1)]


class RepetitionChecker:
    """Remembers what the model has written for a prompt, and says what a further answer would repeat.

    Leaves are written side by side and cannot see each other, so a model gives many of them the same pet phrase.
    A phrase needs two words of the model's own, so the user's subject and short facts, such as a colour, may recur.
    """

    def __init__(self, sentence: str, caption: str) -> None:
        """`sentence` is the user's. `caption` is what the model added to it, which one leaf may take up again."""
        self.sentence = sentence
        self._given_words = PLAIN_WORDS | set(split_words(sentence))
        self._phrase_uses = Counter(set(self._phrases_in(split_words(caption))))
        self._passages: set[Words] = set()
        self._beginnings: set[Words] = set()  # which catch a copy that is shorter than a passage

    def add(self, answer: str) -> None:
        words = split_words(answer)
        self._phrase_uses.update(self._phrases_in(words))
        self._passages.update(runs_of(words, PASSAGE_WORDS))
        self._beginnings.update(words[:length] for length in range(PASSAGE_WORDS))

    def find_repeats(self, answer: str) -> list[Words]:
        """Find the runs of words in an answer that have been used enough, in other leaves or earlier in this one."""
        words = split_words(answer)
        phrases = Counter(self._phrases_in(words))
        repeats = [passage for passage in runs_of(words, PASSAGE_WORDS) if passage in self._passages]
        for phrase, count in phrases.items():
            if count > 1 or self._phrase_uses[phrase] >= PHRASE_LIMIT:
                repeats.append(phrase)
        if phrases and words in self._beginnings:
            repeats.append(words)
        return repeats

    def words_to_ban(self, answer: str) -> set[str]:
        """Choose words without which an answer cannot repeat as it did. Spare the user's, if a run has others."""
        banned: set[str] = set()
        for run in self.find_repeats(answer):
            own_words = set(run) - self._given_words
            if own_words:
                banned |= own_words
            else:
                banned |= set(run) - PLAIN_WORDS
        return banned

    def _phrases_in(self, words: Words) -> list[Words]:
        return [run for run in runs_of(words, PHRASE_WORDS) if len(set(run) - self._given_words) >= 2]


def map_values(value: Any, change: Callable[[Any, tuple[str, ...]], Any], keys: tuple[str, ...] = ()) -> Any:
    """Copy a JSON document, with `change(value, the keys that lead to it)` in place of each value."""
    if isinstance(value, dict):
        return {key: map_values(item, change, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_values(item, change, keys) for item in value]
    return change(value, keys)


@dataclass(frozen=True)
class LeafAttempt:
    """One try at a leaf."""

    leaf: Leaf
    temperature: float
    banned_words: frozenset[str] = frozenset()  # since an earlier try repeated them
    reminder: str = ""  # follows the question. Denied its first answer, a model would drift to another scene
    reason: str = ""  # why the try before it was rejected


@dataclass(frozen=True)
class LeafWriter:
    model: "LanguageModel"
    decoder: Callable[[Sequence[DecodeRequest]], list[list[int]]]
    guardrail: Guardrail | None = None
    temperature: float = 0.0
    seed: int = 0

    def fill(self, document: dict[str, Any], checker: RepetitionChecker | None = None) -> dict[str, Any]:
        """Copy a document, with text in place of each Leaf. Equal leaves are written once."""
        values: list[Any] = []
        map_values(document, lambda value, keys: values.append(value))
        leaves = dict.fromkeys(value for value in values if isinstance(value, Leaf))
        texts = self._write(leaves, checker)
        return map_values(document, lambda value, keys: texts[value] if isinstance(value, Leaf) else value)

    def _write(self, leaves: Iterable[Leaf], checker: RepetitionChecker | None) -> dict[Leaf, str]:
        """Write all leaves together, then those that were rejected, and so on.

        They are judged in the document's order, not as they finish, so that drafts and batching cannot change the text.
        """
        texts = {}
        attempts = [LeafAttempt(leaf, self.temperature) for leaf in leaves]
        for round_number in range(1 + RETRIES):
            retries = []
            for attempt, text in zip(attempts, self._ask(attempts, round_number), strict=True):
                outcome = self._judge(attempt, text, checker)
                if isinstance(outcome, LeafAttempt):
                    retries.append(outcome)
                else:
                    texts[attempt.leaf] = outcome
            attempts = retries
            if not attempts:
                break

        for attempt in attempts:
            texts[attempt.leaf] = attempt.leaf.original
        for reason, count in Counter(attempt.reason for attempt in attempts).items():
            log.warning("leaves left empty or unrevised, as %s: %d", reason, count)
        return texts

    def _ask(self, attempts: Sequence[LeafAttempt], round_number: int) -> list[str]:
        """Decode one round of attempts together, and return the tidied text of each."""
        requests = []
        for index, attempt in enumerate(attempts):
            requests.append(self._make_request(attempt, seed=(self.seed, round_number, index)))
        texts = []
        for attempt, request, output in zip(attempts, requests, self.decoder(requests), strict=True):
            answer = self.model.decode_output(request.prompt, output)
            texts.append(attempt.leaf.tidy(answer, reached_eos=output[-1] in self.model.eos_tokens))
        return texts

    def _make_request(self, attempt: LeafAttempt, seed: Sequence[int]) -> DecodeRequest:
        """Turn one attempt at a text into the tokens and limits that the decoder takes."""
        leaf = attempt.leaf
        model = self.model
        prompt = model.encode_chat(leaf.examples, leaf.question + attempt.reminder, leaf.opening)
        source = model.encode(" ".join(leaf.original.split()))
        max_tokens = leaf.max_tokens + len(source)
        if len(prompt) + max_tokens > model.context_length:
            raise RequestError(
                f"{quote(leaf.original or leaf.question)} takes {len(prompt) + max_tokens:,} tokens with its answer, "
                f"and the language model reads only {model.context_length:,}"
            )

        def is_finished(output: list[int]) -> bool:
            return output[-1] in model.eos_tokens or leaf.find_end(model.decode_output(prompt, output)) is not None

        banned = model.first_tokens(attempt.banned_words)
        return DecodeRequest(prompt, max_tokens, is_finished, attempt.temperature, seed, source, banned)

    def _judge(self, attempt: LeafAttempt, text: str, checker: RepetitionChecker | None) -> str | LeafAttempt:
        """Return the leaf's final text or, if this one is rejected, the next attempt."""
        if self.guardrail and not self.guardrail.check(text):
            return replace(attempt, temperature=max(self.temperature, RETRY_TEMPERATURE), reason=BLOCKED)
        if checker is None or not text:
            return text
        answer = text.removeprefix(attempt.leaf.opening)  # the opening is ours, so it is no repetition
        # A pet phrase is mostly tacked on to a good answer, and can be cut off.
        for candidate in [answer, *without_last_clauses(answer)]:
            if not checker.find_repeats(candidate):
                checker.add(candidate)
                return attempt.leaf.opening + candidate
        return replace(
            attempt,
            banned_words=attempt.banned_words | checker.words_to_ban(answer),
            reminder=f" Remember that it shows {checker.sentence.rstrip('.')}.",
            reason=REPEATED,
        )
