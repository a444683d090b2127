"""Scores a pocket model's result with the pocket judge: does it show what its row says?

The judge and the tokenizer load torch and transformers, so each is imported where it is needed.
"""

from functools import cache
from typing import Any

import numpy as np

from visualgen.files import compact
from visualgen.request.modes import HINT_KINDS
from visualgen.scorers.inputs import Media, Row, Scores, open_footage, request_of

NOT_LABELS = (
    "id",
    "prompt",
    "negative_prompt",
    "seed",
    "mode",
    "expect_still",
    "image",
    "video",
    "actions",
    *HINT_KINDS,
)
MOST_FRAMES = 65


def judge(clip: Media, row: Row | None = None) -> Scores:
    """Check a 96x64 result against its row's labels and prompt. A result of another size gets no score.

    `match` is 1 if there is one subject and all that the row names is as named, and else 0. `match_subject`,
    `match_colour`, `match_time` and `match_motion` say the same of each thing that the row names.
    """
    from visualgen.pocket import world

    footage = open_footage(clip)
    if footage.size != (world.WIDTH, world.HEIGHT):
        return {}
    from visualgen.pocket.judge import judge as look_at

    row = row or {}
    wanted = wanted_by(row, row.get("prompt") or request_of(clip).get("prompt") or "")
    if len(footage) < world.FRAMES:  # a jump has not landed by then, and a slow drive still looks parked
        wanted.pop("motion", None)
    seen = look_at(np.stack(footage.sample(MOST_FRAMES)))
    parts = {f"match_{attribute}": float(getattr(seen, attribute) in words) for attribute, words in wanted.items()}
    return {"match": float(seen.count == 1 and all(parts.values()))} | parts


def wanted_by(row: Row, prompt: str | dict[str, Any]) -> dict[str, set[str]]:
    """Return the words that a row has for each attribute that it names: its labels' words, or else its prompt's."""
    from visualgen.pocket.words import VOCABULARY

    labelled: set[str] = set()
    for name, value in row.items():
        if name not in NOT_LABELS and isinstance(value, str):
            labelled |= known_words(value)
    prompted = known_words(compact(prompt))

    wanted = {}
    for attribute, options in VOCABULARY.items():
        by_labels = labelled.intersection(options)
        by_prompt = prompted.intersection(options)
        # Of labels that disagree, such as colour=red and sky=blue, the prompt tells which is the subject's.
        words = (by_labels & by_prompt) or by_labels or by_prompt
        if len(words) > 1:
            words.discard("still")  # "a rock falls beside the parked car" asks for the rock
        if words:
            wanted[attribute] = words
    if row.get("expect_still"):
        wanted["motion"] = {"still"}
    return wanted


def known_words(text: str) -> set[str]:
    """Return the pocket world's words that the model's tokenizer finds in a text."""
    return set(pocket_tokenizer().tokenize(text))


@cache
def pocket_tokenizer() -> Any:
    from visualgen.pocket.words import build_tokenizer

    return build_tokenizer()
