"""The prose in a prompt: each leaf is one question to the language model, and all that are open decode together."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from visualgen.errors import RequestError, quote
from visualgen.guardrail import Guardrail
from visualgen.upsample.repeats import Repeats
from visualgen.upsample.request import Request

if TYPE_CHECKING:
    from visualgen.upsample.model import LanguageModel

log = logging.getLogger(__name__)

RETRIES = 4  # for a leaf that has a listed word, or repeats others
RETRY_TEMPERATURE = 0.7  # after a listed word
BLOCKED = "the guardrail refused what the model wrote"
REPEATED = "the model kept repeating itself"
REMINDER = " Remember that it shows {}."
# A comma at which a sentence could have ended: not the one in "a long, gleaming car" or in "red, green, and blue".
CLAUSE_END = re.compile(
    r";\s|,\s(?=(?:with|which|where|while|as|but|like|its|their|(?:and|\w+ing) (?:an?|the|its?|their|them))\b)"
)
SENTENCE_END = re.compile(r"(?<![\d.])(?<!\bMr)(?<!\bMrs)(?<!\b[DS][rt])(?<!\.\w)[.!?][\"\u201d]?(?=\s|$)")

Examples = tuple[tuple[str, str], ...]  # questions and answers that the model reads first


@dataclass(frozen=True)
class Leaf:
    question: str
    cap: int  # tokens, beyond those of the original
    lead: str = ""  # the answer's first words, which keep a small model on the subject
    sentences: int | None = 1  # None: to the end of the line
    examples: Examples = ()
    original: str = ""  # what it revises. That stays if no whole answer comes
    keep: frozenset[str] = frozenset()  # an answer without at least half of these words has strayed

    def end(self, text: str) -> int | None:
        """Where the answer is complete, if it is."""
        ends = [line.end() - 1] if (line := re.search(r"\S[^\n]*\n", text)) else []
        if self.sentences:
            ends += [found.end() for found in SENTENCE_END.finditer(text)][self.sentences - 1 :]
        return min(ends, default=None)

    def tidy(self, text: str, *, stopped: bool) -> str:
        """The leaf, from what the model wrote after the lead. `stopped`: it ended by itself."""
        end = self.end(text)
        if end is None and not stopped:
            text = "" if self.original else cut_back(text)
        text = "".join(c for c in re.sub(r"\s+", " ", text[:end]) if c.isprintable() and c not in "*\ufffd")
        words = words_in(text)
        if not words or 2 * len(self.keep & words) < len(self.keep) or text.split() == self.original.split():
            return self.original
        return (self.lead + text).strip()


def words_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.lower()))


def cut_back(text: str) -> str:
    """Text that ran into its cap, up to its last whole sentence, or else clause, or else word."""
    ends = [found.end() for found in SENTENCE_END.finditer(text)]
    ends = ends or [found.start() for found in CLAUSE_END.finditer(text) if found.start()]
    ends = ends or [found.start() for found in re.finditer(r"[,;]\s", text) if found.start() > len(text) / 3]
    ends = ends or [found.start() for found in re.finditer(r"(?<=\S)\s", text)]
    return text[: max(ends, default=len(text))]


def without_last_clauses(text: str) -> list[str]:
    """The sentence without its last clause, without its last two, and so on."""
    ends = [found.start() for found in CLAUSE_END.finditer(text)]
    return [f"{text[:end]}." for end in reversed(ends) if words_in(text[:end])]


def map_values(value: Any, change: Callable[[Any, tuple[str, ...]], Any], keys: tuple[str, ...] = ()) -> Any:
    """A copy of a JSON document, in which `change` replaces each value, given the keys that lead to it."""
    if isinstance(value, dict):
        return {key: map_values(item, change, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_values(item, change, keys) for item in value]
    return change(value, keys)


@dataclass(frozen=True)
class Attempt:
    """One try at a leaf."""

    leaf: Leaf
    temperature: float
    avoid: frozenset[str] = frozenset()  # words that it may not use, since an earlier try repeated them
    reminder: str = ""  # follows the question. Denied its first answer, a model would drift to another scene
    reason: str = ""  # why the try before it was rejected


@dataclass(frozen=True)
class Writer:
    model: "LanguageModel"
    decode: Callable[[Sequence[Request]], list[list[int]]]
    guardrail: Guardrail | None = None
    temperature: float = 0.0
    seed: int = 0

    def fill(self, document: dict[str, Any], repeats: Repeats | None = None) -> dict[str, Any]:
        """A copy with text in place of each Leaf. Equal leaves are written once. With `repeats`, none may repeat."""
        values: list[Any] = []
        map_values(document, lambda value, keys: values.append(value))
        leaves = dict.fromkeys(value for value in values if isinstance(value, Leaf))
        texts = dict(self._write(leaves, repeats))
        return map_values(document, lambda value, keys: texts[value] if isinstance(value, Leaf) else value)

    def _write(self, leaves: Iterable[Leaf], repeats: Repeats | None) -> Iterator[tuple[Leaf, str]]:
        """Write all leaves together, then those that were rejected, and so on.

        They are judged in the document's order, not as they finish, so that drafts and batching cannot change the text.
        """
        attempts = [Attempt(leaf, self.temperature) for leaf in leaves]
        for number in range(1 + RETRIES):
            requests = [self._request(attempt, (self.seed, number, n)) for n, attempt in enumerate(attempts)]
            retries = []
            for attempt, request, written in zip(attempts, requests, self.decode(requests), strict=True):
                answer = self.model.read_on(request.prompt, written)
                text = attempt.leaf.tidy(answer, stopped=written[-1] in self.model.ends)
                verdict = self._judge(attempt, text, repeats)
                if isinstance(verdict, Attempt):
                    retries.append(verdict)
                else:
                    yield attempt.leaf, verdict
            attempts = retries
            if not attempts:
                return
        for reason, count in Counter(attempt.reason for attempt in attempts).items():
            log.warning("leaves left empty or unrevised, as %s: %d", reason, count)
        yield from ((attempt.leaf, attempt.leaf.original) for attempt in attempts)

    def _judge(self, attempt: Attempt, text: str, repeats: Repeats | None) -> str | Attempt:
        """The text that stands, or else the next attempt."""
        if self.guardrail and not self.guardrail.check(text):
            return replace(attempt, temperature=max(self.temperature, RETRY_TEMPERATURE), reason=BLOCKED)
        if repeats is None or not text:
            return text
        # The lead is ours, so it is no repetition. A pet phrase is mostly tacked on to a good answer, and can be cut.
        answer = text.removeprefix(attempt.leaf.lead)
        for shorter in [answer, *without_last_clauses(answer)]:
            if not repeats.find(shorter):
                repeats.add(shorter)
                return attempt.leaf.lead + shorter
        avoid = attempt.avoid | repeats.words_to_avoid(repeats.find(answer))
        return replace(attempt, avoid=avoid, reminder=REMINDER.format(repeats.sentence.rstrip(".")), reason=REPEATED)

    def _request(self, attempt: Attempt, seed: Sequence[int]) -> Request:
        leaf = attempt.leaf
        model = self.model
        prompt = model.chat(leaf.examples, leaf.question + attempt.reminder, leaf.lead)
        source = model.encode(" ".join(leaf.original.split()))
        cap = leaf.cap + len(source)
        if len(prompt) + cap > model.context:
            raise RequestError(
                f"{quote(leaf.original or leaf.question)} takes {len(prompt) + cap:,} tokens with its answer, "
                f"and the language model reads only {model.context:,}"
            )

        def finished(written: list[int]) -> bool:
            return written[-1] in model.ends or leaf.end(model.read_on(prompt, written)) is not None

        return Request(prompt, cap, finished, attempt.temperature, seed, source, model.first_tokens(attempt.avoid))
