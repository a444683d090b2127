"""Measures how much an upsampled prompt repeats itself, without the check on repetition and with it.

python -m benchmarks.repetition [--model M] [--sentences N] [--print]
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tests.upsample.plain import SMALL_MODEL
from visualgen.upsample.batch import DecodeRequest
from visualgen.upsample.decoder import DecodeStep, SpeculativeDecoder
from visualgen.upsample.layout import expand
from visualgen.upsample.leaves import LeafWriter, RepetitionChecker, map_values
from visualgen.upsample.model import LanguageModel

# The check's rules were chosen on other sentences, and the upsampler's own examples are unlike these.
SENTENCES = [
    ("a welder repairs a steel beam in a shipyard", "video"),
    ("a bowl of ramen on a wooden table", "image"),
    ("a drone lands on a rooftop in heavy rain", "video"),
    ("three camels rest beside a dune at dawn", "image"),
    ("a toddler stacks wooden blocks on a rug", "video"),
    ("a lighthouse on a cliff during a storm", "image"),
]


class UncheckedWriter(LeafWriter):
    """Keeps each leaf's first answer, whatever it repeats."""

    def fill(self, document: dict[str, Any], checker: RepetitionChecker | None = None) -> dict[str, Any]:
        return super().fill(document)


class CachingDecoder:
    """Decodes each round once, as both runs start with the same ones, and counts the tokens that the model reads."""

    def __init__(self, model: LanguageModel) -> None:
        self.decoder = SpeculativeDecoder(model.network, model.make_drafter(), on_step=self.count)
        self.rounds: dict[str, list[list[int]]] = {}
        self.tokens_read = 0

    def count(self, step: DecodeStep) -> None:
        self.tokens_read += len(step.batch.tokens)

    def __call__(self, requests: Sequence[DecodeRequest]) -> list[list[int]]:
        key = repr([(request.prompt, request.banned) for request in requests])
        if key not in self.rounds:
            self.rounds[key] = self.decoder(requests)
        return self.rounds[key]


def measure(prompt: dict[str, Any]) -> Counter[str]:
    """Count runs of five words with none of the check's exceptions, so the user's words and our openings count too."""
    texts: list[Any] = []
    map_values(prompt, lambda value, keys: texts.append(value))
    leaves = [re.findall(r"\w+", text.lower()) for text in texts if isinstance(text, str)]
    runs: Counter[tuple[str, ...]] = Counter()
    for words in leaves:
        runs.update(tuple(words[start : start + 5]) for start in range(len(words) - 4))
    return Counter(
        runs=runs.total(),
        repeated=runs.total() - len(runs),
        words=sum(map(len, leaves)),
        empty=texts.count(""),
        commonest=max(runs.values()),
    )


def describe(counts: Counter[str]) -> str:
    share = counts["repeated"] / counts["runs"]
    return f"{share:5.1%} repeated, {counts['words']} words, {counts['empty']} empty, {counts['read']} tokens read"


def main() -> None:
    """Expand each sentence with both writers, and print the counts of each prompt and of all together."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--sentences", type=int, default=len(SENTENCES), help="take only the first few")
    parser.add_argument("--print", action="store_true", help="print each prompt too")
    options = parser.parse_args()
    model = LanguageModel(options.model, "cpu")
    writers = {"unchecked": UncheckedWriter, "checked": LeafWriter}
    totals = {name: Counter[str]() for name in writers}
    for sentence, layout in SENTENCES[: options.sentences]:
        print(sentence)
        decoder = CachingDecoder(model)
        for name, writer in writers.items():
            prompt = expand(writer(model, decoder), sentence, layout)
            counts = measure(prompt) + Counter(read=decoder.tokens_read)
            totals[name] += counts
            print(f"  {name:9} {describe(counts)}; the commonest run stands {counts['commonest']} times", flush=True)
            if options.print:
                print(json.dumps(prompt))
    for name, counts in totals.items():
        print(f"All, {name}: {describe(counts)}")


if __name__ == "__main__":
    main()
