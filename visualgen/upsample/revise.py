"""A variant of a prompt: its structure and numbers stay, and the model rewrites each piece of prose."""

import logging
import re
from typing import Any

from visualgen.upsample.layout import CAPTIONS
from visualgen.upsample.leaves import Leaf, Writer, map_values, words_in

log = logging.getLogger(__name__)

NOT_PROSE = {"time", "time_range", "duration", "aspect_ratio", "resolution", "fps"}
GROWTH = 16  # tokens that a leaf may gain
THE_SAME = re.compile(r"(?i)^(the )?same( scene)?(,? but\b|[,:]| (?=(at|in|on|with|by|under) ))\s*(?=\w)")
INSTEAD = re.compile(r"(?is)(.*?\w),? instead of (\w.*?)\.?")

WHICH = "Scene: {}\nChange: {}\nWhich words does the change replace?"
BARN = "A nurse feeds a brown goat in a barn at noon."
WHICH_EXAMPLES = (
    (WHICH.format(BARN, "at dawn"), "at noon"),
    (WHICH.format(BARN, "the goat is black"), "brown goat"),
    (WHICH.format(BARN, "in the rain"), "nothing"),
    (WHICH.format("A tram crosses a bridge in summer.", "it stops"), "crosses"),
)

SWAP, ADD = 'Change "{}" to "{}".\nText: ', 'Add "{}".\nText: '
DAWN, BLACK = SWAP.format("at noon", "at dawn"), SWAP.format("brown goat", "the goat is black")
RAIN = ADD.format("in the rain")
TASK = "Edit each text. If the edit is not about it, copy it.\n\n"
EDIT_EXAMPLES = (
    (TASK + DAWN + "A nurse walks home at noon. Nobody sees her.", "A nurse walks home at dawn. Nobody sees her."),
    (DAWN + "Close up, from above", "Close up, from above"),
    (DAWN + "Harsh midday sun", "Soft dawn light"),
    (BLACK + "A brown goat with curved horns", "A black goat with curved horns"),
    (BLACK + "Soft", "Soft"),
    (RAIN + "A dusty yard under a clear sky", "A muddy yard under a rainy sky"),
    (RAIN + "Fills half of the picture", "Fills half of the picture"),
)


def whole_words(*phrases: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, phrases))})(?!\w)", re.IGNORECASE)


def mentions(text: str, words: str) -> bool:
    return bool(words and whole_words(words).search(text))


def is_prose(value: Any, keys: tuple[str, ...]) -> bool:
    return isinstance(value, str) and bool(value.strip()) and NOT_PROSE.isdisjoint(keys)


def find_replaced(writer: Writer, change: str, caption: str) -> str:
    """Told only "at night", a small model sees nothing wrong with a sunset. So it first names what must go."""
    question = Leaf(WHICH.format(caption, change), 12, sentences=None, examples=WHICH_EXAMPLES)
    old = writer.fill({"old": question})["old"] if caption else ""
    return old if mentions(caption, old) and not mentions(change, old) else ""


def read_change(text: str) -> tuple[str, str]:
    """What is new, and what it replaces if the user says so. Cosmos3 never sees the source, so it gets only the new."""
    change = THE_SAME.sub("", text)
    return (named[1], named[2]) if (named := INSTEAD.fullmatch(change)) else (change, "")


def replace_in_prose(document: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    # The longer goes first, so that with "dark red" for "red", a "dark red" that already stands is left alone.
    either = whole_words(*sorted([old, new], key=len, reverse=True))

    def replace(value: Any, keys: tuple[str, ...]) -> Any:
        if not is_prose(value, keys):
            return value
        return either.sub(lambda found: found[0] if found[0].lower() == new.lower() else new, value)

    return map_values(document, replace)


def revise(writer: Writer, text: str, source: dict[str, Any]) -> dict[str, Any]:
    change, named = read_change(text)
    key = next((key for key in CAPTIONS.values() if isinstance(source.get(key), str)), "revision")
    old = named or find_replaced(writer, change, str(source.get(key, "")))
    edit = SWAP.format(old, change) if old else ADD.format(change)

    def ask(value: Any, keys: tuple[str, ...]) -> Any:
        if not is_prose(value, keys):
            return value
        question, keep = edit + " ".join(value.split()), words_in(value) - words_in(old)
        return Leaf(question, GROWTH, sentences=None, examples=EDIT_EXAMPLES, original=value, keep=keep)

    revised = writer.fill(map_values(source, ask))
    if named:
        revised = replace_in_prose(revised, named, change)  # wherever the model missed it
    if not mentions(caption := str(revised.get(key, "")), change):
        if revised == source or caption == source.get(key):
            log.warning(
                "the model did not revise the caption, so your words were added to it and may contradict it: "
                'name what they replace ("night instead of sunset"), or use a larger model'
            )
        revised[key] = f"{caption} Note: {change}".strip()
    return revised
