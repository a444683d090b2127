"""Where drafts come from: the interface, and a drafter that looks up n-grams and needs no training."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from visualgen.upsample.batch import DecodeRequest, Draft, DraftPath

Ngram = tuple[int, ...]

CONTEXT_LENGTH = 5  # the most tokens that a look-up matches
START: Ngram = (-1,) * CONTEXT_LENGTH  # stands before each text, so that beginnings match beginnings
PRIOR_WEIGHT = 4  # the first guess at an acceptance rate counts as this many observations


class Drafter(Protocol):
    def propose(
        self, request: DecodeRequest, output: Sequence[int], max_paths: int, max_depth: int, min_probability: float
    ) -> list[DraftPath]:
        """Guess how `output` goes on. A draft that is less likely than `min_probability` would not repay its cost."""


def advance(context: Ngram, token: int) -> Ngram:
    return (*context[1:], token)


class NgramTable:
    """Counts which tokens have followed each run of up to CONTEXT_LENGTH tokens."""

    def __init__(self, texts: Iterable[Sequence[int]] = ()) -> None:
        self._followers: defaultdict[Ngram, dict[int, int]] = defaultdict(dict)
        for text in texts:
            context = START
            for token in text:
                self.add(context, token)
                context = advance(context, token)

    def add(self, context: Ngram, token: int) -> None:
        for start in range(CONTEXT_LENGTH):
            counts = self._followers[context[start:]]
            counts[token] = counts.get(token, 0) + 1

    def look_up(self, context: Ngram) -> tuple[int, dict[int, int]]:
        """Find the longest known ending of `context`. Return its length, and how often each token followed it."""
        for start in range(CONTEXT_LENGTH):
            counts = self._followers.get(context[start:])
            if counts:
                return CONTEXT_LENGTH - start, counts
        return 0, {}


class MatchKind(NamedTuple):
    """Where a context was found, and how much of it. Each kind has an acceptance rate of its own."""

    table: str
    length: int


class DraftCandidate(NamedTuple):
    """A path that may join the tree."""

    priority: float  # minus the probability of the whole path, since heapq pops the smallest
    path: tuple[Draft, ...]
    context: Ngram  # at its end


@dataclass
class DraftState:
    """What the drafter knows of one request."""

    source: NgramTable  # the text under revision
    own: NgramTable  # the prompt, and the output so far
    context: Ngram = START
    tokens_seen: int = 0  # of the output


class NgramDrafter:
    """Looks in the text under revision, in the prompt and its output, and in the examples and all other outputs.

    It counts how often each kind of match came true, drafted or not. So its probabilities suit the model, the task and
    the temperature at hand, and on text that it cannot foresee it soon stops drafting.
    """

    def __init__(self, examples: Iterable[Sequence[int]] = ()) -> None:
        self._shared = NgramTable(examples)
        self._states: WeakKeyDictionary[DecodeRequest, DraftState] = WeakKeyDictionary()
        self._tries: Counter[MatchKind] = Counter()
        self._hits: Counter[MatchKind] = Counter()

    def propose(
        self, request: DecodeRequest, output: Sequence[int], max_paths: int, max_depth: int, min_probability: float
    ) -> list[DraftPath]:
        """Grow a tree of drafts, always by its likeliest node, until no node is likely enough."""
        state = self._catch_up(request, output)
        paths: list[DraftPath] = []
        candidates = [DraftCandidate(-1.0, (), state.context)]
        while candidates:
            priority, path, context = heapq.heappop(candidates)
            parent = path[:-1]
            if parent in paths:  # it makes a path longer
                paths[paths.index(parent)] = path
            elif len(paths) < max_paths:  # it starts a branch
                paths.append(path)
            else:
                continue
            if len(path) >= max_depth:
                continue
            for token, probability in self._predict(state, context).items():
                path_probability = -priority * probability
                if path_probability >= min_probability:
                    longer_path = (*path, Draft(token, probability))
                    heapq.heappush(candidates, DraftCandidate(-path_probability, longer_path, advance(context, token)))
        return [path for path in paths if path]

    def _find_matches(self, state: DraftState, context: Ngram) -> Iterator[tuple[MatchKind, dict[int, int]]]:
        """Yield each table's match if it is longer than those before it. Shorter ones add little but wrong guesses."""
        tables = {"source": state.source, "own": state.own, "shared": self._shared}
        longest = 0
        for name, table in tables.items():
            length, counts = table.look_up(context)
            if length > longest:
                longest = length
                yield MatchKind(name, length), counts

    def _predict(self, state: DraftState, context: Ngram) -> dict[int, float]:
        """Estimate the probability of each token that has followed this context."""
        probabilities: dict[int, float] = {}
        for kind, counts in self._find_matches(state, context):
            rate = self._acceptance_rate(kind)
            total = sum(counts.values())
            for token, count in counts.items():
                probabilities[token] = max(probabilities.get(token, 0), rate * count / total)
        return probabilities

    def _acceptance_rate(self, kind: MatchKind) -> float:
        """Estimate how often a kind of match comes true. At first, long matches and the source are trusted most."""
        prior = kind.length / (CONTEXT_LENGTH + 1)
        if kind.table != "source":
            prior /= 2
        return (self._hits[kind] + PRIOR_WEIGHT * prior) / (self._tries[kind] + PRIOR_WEIGHT)

    def _catch_up(self, request: DecodeRequest, output: Sequence[int]) -> DraftState:
        """Learn from the tokens that a request has gained since the last call."""
        if request not in self._states:
            self._states[request] = DraftState(NgramTable([request.source]), NgramTable([request.prompt]))
        state = self._states[request]
        for token in output[state.tokens_seen :]:
            for kind, counts in self._find_matches(state, state.context):
                self._tries[kind] += 1
                if token in counts:
                    self._hits[kind] += 1
            state.own.add(state.context, token)
            self._shared.add(state.context, token)
            state.context = advance(state.context, token)
        state.tokens_seen = len(output)
        return state
