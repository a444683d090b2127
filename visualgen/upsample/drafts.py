"""Where drafts come from: the interface, and a drafter that looks up n-grams and needs no training."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from visualgen.upsample.request import Request

Path = Sequence[tuple[int, float]]  # tokens, each with its chance of being right if those before it are

LONGEST = 5  # tokens of context in a look-up
START = (-1,) * LONGEST  # stands before each answer, so that beginnings match beginnings


class Drafter(Protocol):
    def propose(self, request: Request, written: Sequence[int], paths: int, depth: int, least: float) -> list[Path]:
        """Up to `paths` ways to go on, of up to `depth` tokens. One whose chance is below `least` would not pay."""


class Table:
    """Which tokens have followed each run of up to LONGEST tokens."""

    def __init__(self, texts: Iterable[Sequence[int]] = ()) -> None:
        self._after: defaultdict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
        for text in texts:
            context = START
            for token in text:
                self.add(context, token)
                context = (*context[1:], token)

    def add(self, context: tuple[int, ...], token: int) -> None:
        for start in range(LONGEST):
            counts = self._after[context[start:]]
            counts[token] = counts.get(token, 0) + 1

    def match(self, context: tuple[int, ...]) -> tuple[int, dict[int, int]]:
        """The length of the longest known ending of `context`, and what followed it."""
        for start in range(LONGEST):
            if counts := self._after.get(context[start:]):
                return LONGEST - start, counts
        return 0, {}


@dataclass
class Reading:
    """How far the drafter has followed one request."""

    source: Table
    own: Table  # the prompt, and the answer so far
    context: tuple[int, ...] = START
    count: int = 0


class NgramDrafter:
    """Looks in the text under revision, in the prompt and its answer, and in the examples and all other answers.

    It counts how often each kind of match came true, drafted or not. So its chances suit the model, the task and the
    temperature at hand, and on text that it cannot foresee it soon stops drafting.
    """

    def __init__(self, examples: Iterable[Sequence[int]] = ()) -> None:
        self._others = Table(examples)
        self._readings: WeakKeyDictionary[Request, Reading] = WeakKeyDictionary()
        self._tries: Counter[tuple[str, int]] = Counter()
        self._hits: Counter[tuple[str, int]] = Counter()

    def propose(self, request: Request, written: Sequence[int], paths: int, depth: int, least: float) -> list[Path]:
        reading = self._catch_up(request, written)
        tips: list[Path] = []
        # The likeliest node is added first, until none is left that pays.
        queue: list[tuple[float, tuple[tuple[int, float], ...], tuple[int, ...]]] = [(-1.0, (), reading.context)]
        while queue:
            minus_chance, path, context = heapq.heappop(queue)
            if path[:-1] in tips:
                tips[tips.index(path[:-1])] = path
            elif len(tips) < paths:
                tips.append(path)
            else:
                continue
            if len(path) < depth:
                for token, chance in self._guess(reading, context).items():
                    if -minus_chance * chance >= least:
                        heapq.heappush(queue, (minus_chance * chance, (*path, (token, chance)), (*context[1:], token)))
        return [path for path in tips if path]

    def _matches(self, reading: Reading, context: tuple[int, ...]) -> Iterator[tuple[tuple[str, int], dict[int, int]]]:
        """The longest match, and one in the source. Shorter ones add little but wrong guesses."""
        tables = {"source": reading.source, "own": reading.own, "others": self._others}
        longest = 0
        for name, table in tables.items():
            length, counts = table.match(context)
            if length > longest:
                longest = length
                yield (name, length), counts

    def _guess(self, reading: Reading, context: tuple[int, ...]) -> dict[int, float]:
        chances: dict[int, float] = {}
        for kind, counts in self._matches(reading, context):
            prior = kind[1] / (LONGEST + 1) * (1 if kind[0] == "source" else 0.5)
            trust, total = (self._hits[kind] + 4 * prior) / (self._tries[kind] + 4), sum(counts.values())
            for token, count in counts.items():
                chances[token] = max(chances.get(token, 0), trust * count / total)
        return chances

    def _catch_up(self, request: Request, written: Sequence[int]) -> Reading:
        if request not in self._readings:
            self._readings[request] = Reading(Table([request.source]), Table([request.prompt]))
        reading = self._readings[request]
        for token in written[reading.count :]:
            for kind, counts in self._matches(reading, reading.context):
                self._tries[kind] += 1
                self._hits[kind] += token in counts
            reading.own.add(reading.context, token)
            self._others.add(reading.context, token)
            reading.context = (*reading.context[1:], token)
        reading.count = len(written)
        return reading
