"""Who or what a sentence is about. The model lists them, and only those that the sentence names are kept."""

import re
from collections.abc import Iterable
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


def is_named(name: str, sentence: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}(e?s)?\b", sentence, re.IGNORECASE))


def with_adjective(name: str, sentence: str, living: set[str]) -> str:
    """Turn "car" into "red car" if the sentence has "a red car". Asked about "the car", a model may paint it silver."""
    found = re.search(rf"\b(?:an?|the) ([\w-]+) {re.escape(name)}\b", sentence, re.IGNORECASE)
    if found is None or found[1].lower() in living:  # "she gives the dog water"
        return name
    return f"{found[1]} {name}"


def is_only_an_adjective(name: str, names: Iterable[str], sentence: str) -> bool:
    """A model may list "red" beside "red car"."""
    for other in names:
        if other.startswith(f"{name} "):
            sentence = sentence.lower().replace(other, "")
    return not is_named(name, sentence)


def read_subjects(answer: str, sentence: str) -> list[Subject]:
    entries = ENTRY.findall(answer)
    living = {name.lower() for _, name, kind, _, _ in entries if kind in ("person", "animal")}
    subjects: dict[str, Subject] = {}
    for count, listed, kind, arms, legs in entries:
        if is_named(listed, sentence):
            name = with_adjective(listed, sentence, living)
            subjects.setdefault(name.lower(), Subject(name, int(count), kind == "person", int(arms), int(legs)))
    real = [subject for name, subject in subjects.items() if not is_only_an_adjective(name, subjects, sentence)]
    return real[:MOST] or [Subject()]
