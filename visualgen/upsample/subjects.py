"""Who or what a sentence is about. The model lists them, and only those that the sentence names are kept."""

import re
from dataclasses import dataclass

from visualgen.upsample.leaves import Leaf

MOST = 3
EXAMPLES = (
    (
        "List the subjects: a nurse feeds three goats in a barn",
        "1 nurse (person, 2 arms, 2 legs), 3 goats (animal, 0 arms, 4 legs)",
    ),
    ("List the subjects: an old tram crosses a bridge at noon", "1 tram (object, 0 arms, 0 legs)"),
)
ENTRY = re.compile(r"\b([1-9]\d?) ([^(),]{1,40}) \((\w+), (\d\d?) arms?, (\d\d?) legs?\)")


@dataclass(frozen=True)
class Subject:
    name: str = "main subject"
    count: int = 1
    person: bool = False
    arms: int = 0
    legs: int = 0


def ask_for_subjects(sentence: str) -> Leaf:
    return Leaf(f"List the subjects: {sentence}", 20 * MOST, sentences=None, examples=EXAMPLES)


def read_subjects(answer: str, sentence: str) -> list[Subject]:
    subjects: dict[str, Subject] = {}
    for count, name, kind, arms, legs in ENTRY.findall(answer):
        if re.search(rf"\b{re.escape(name)}(e?s)?\b", sentence, re.IGNORECASE):
            subjects.setdefault(name.lower(), Subject(name, int(count), kind == "person", int(arms), int(legs)))
    return list(subjects.values())[:MOST] or [Subject()]
