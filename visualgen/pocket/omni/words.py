"""pocket-omni's language. It is the teacher's, with a flag in place of the rock."""

from typing import Any

from visualgen.pocket import words as teacher
from visualgen.pocket.world import COLOURS, SUBJECTS, TIMES

DIRECTIONS = ("right", "left", "still")
VOCABULARY = {
    "subject": SUBJECTS,
    "colour": COLOURS,
    "time": TIMES,
    "direction": DIRECTIONS,
    "jump": ("jump",),
    "goal": ("flag",),
}
IDS = {("flag" if token == "rock" else token): index for token, index in teacher.IDS.items()}
SYNONYMS = {word: others for word, others in teacher.SYNONYMS.items() if word in IDS} | {
    "flag": "flags|flagpole|pennant|banner",
    "still": teacher.SYNONYMS["still"] + "|stops?|stopping|halts?",
}
ASIDES = (*teacher.ASIDES, rf"(?:{'|'.join(COLOURS)})(?= (?:flag|pennant|banner))")


def build_tokenizer() -> Any:
    return teacher.build_tokenizer(IDS, SYNONYMS, ASIDES)


def token_ids(words: list[str], *, system: bool) -> list[int]:
    return teacher.token_ids(words, system=system, ids=IDS)
