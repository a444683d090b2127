"""The prose in a prompt: each leaf is one question to the language model, and all that are open decode together."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from visualgen.errors import RequestError
from visualgen.guardrail import Guardrail
from visualgen.hints import quote
from visualgen.upsample.request import Request

if TYPE_CHECKING:
    from visualgen.upsample.model import LanguageModel

log = logging.getLogger(__name__)

RETRIES, RETRY_TEMPERATURE = 2, 0.7  # for a leaf in which the model wrote a listed word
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
    ends = ends or [found.start() for found in re.finditer(r"[,;]\s", text) if found.start() > len(text) / 3]
    ends = ends or [found.start() for found in re.finditer(r"(?<=\S)\s", text)]
    return text[: max(ends, default=len(text))]


def map_values(value: Any, change: Callable[[Any, tuple[str, ...]], Any], keys: tuple[str, ...] = ()) -> Any:
    """A copy of a JSON document, in which `change` replaces each value, given the keys that lead to it."""
    if isinstance(value, dict):
        return {key: map_values(item, change, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_values(item, change, keys) for item in value]
    return change(value, keys)


@dataclass(frozen=True)
class Writer:
    model: "LanguageModel"
    decode: Callable[[Sequence[Request]], list[list[int]]]
    guardrail: Guardrail | None = None
    temperature: float = 0.0
    seed: int = 0

    def fill(self, document: dict[str, Any]) -> dict[str, Any]:
        """A copy with text in place of each Leaf. Equal leaves are written once."""
        values: list[Any] = []
        map_values(document, lambda value, keys: values.append(value))
        texts = dict(self._write([*dict.fromkeys(value for value in values if isinstance(value, Leaf))]))
        return map_values(document, lambda value, keys: texts[value] if isinstance(value, Leaf) else value)

    def _write(self, leaves: list[Leaf]) -> Iterator[tuple[Leaf, str]]:
        for attempt in range(1 + RETRIES):
            temperature = max(self.temperature, RETRY_TEMPERATURE) if attempt else self.temperature
            requests = [self._request(leaf, temperature, (self.seed, attempt, n)) for n, leaf in enumerate(leaves)]
            blocked = []
            for leaf, request, written in zip(leaves, requests, self.decode(requests), strict=True):
                text = leaf.tidy(self.model.read_on(request.prompt, written), stopped=written[-1] in self.model.ends)
                if self.guardrail and not self.guardrail.check(text):
                    blocked.append(leaf)
                else:
                    yield leaf, text
            if not (leaves := blocked):
                return
        log.warning(
            "leaves left empty or unrevised, as the guardrail refused all that the model wrote: %d", len(leaves)
        )
        yield from ((leaf, leaf.original) for leaf in leaves)

    def _request(self, leaf: Leaf, temperature: float, seed: Sequence[int]) -> Request:
        model = self.model
        prompt, source = (
            model.chat(leaf.examples, leaf.question, leaf.lead),
            model.encode(" ".join(leaf.original.split())),
        )
        cap = leaf.cap + len(source)
        if len(prompt) + cap > model.context:
            raise RequestError(
                f"{quote(leaf.original or leaf.question)} takes {len(prompt) + cap:,} tokens with its answer, "
                f"and the language model reads only {model.context:,}"
            )

        def finished(written: list[int]) -> bool:
            return written[-1] in model.ends or leaf.end(model.read_on(prompt, written)) is not None

        return Request(prompt, cap, finished, temperature, seed, source)
