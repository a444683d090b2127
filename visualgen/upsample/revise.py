"""Writes a variant of a prompt: its structure and numbers stay, and the model rewrites each piece of prose."""

import logging
import re
from typing import Any

from visualgen.upsample.layout import CAPTION_KEYS
from visualgen.upsample.leaves import Leaf, LeafWriter, map_values, split_words

log = logging.getLogger(__name__)

NOT_PROSE = {"time", "time_range", "duration", "aspect_ratio", "resolution", "fps"}
MAX_GROWTH = 16  # tokens that a leaf may gain
# The "the same, but" or "same scene:" with which a change may start.
THE_SAME = re.compile(r"(?i)^(the )?same( scene)?(,? but\b|[,:]| (?=(at|in|on|with|by|under) ))\s*(?=\w)")
INSTEAD = re.compile(r"(?is)(?P<new>.*?\w),? instead of (?P<old>\w.*?)\.?")

WHICH = "Scene: {}\nChange: {}\nWhich words does the change replace?"
BARN = "A nurse feeds a brown goat in a barn at noon."
WHICH_EXAMPLES = (
    (WHICH.format(BARN, "at dawn"), "at noon"),
    (WHICH.format(BARN, "the goat is black"), "brown goat"),
    (WHICH.format(BARN, "in the rain"), "nothing"),
    (WHICH.format("A tram crosses a bridge in summer.", "it stops"), "crosses"),
)

SWAP = 'Change "{}" to "{}".\nText: '
ADD = 'Add "{}".\nText: '
DAWN = SWAP.format("at noon", "at dawn")
BLACK = SWAP.format("brown goat", "the goat is black")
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
    """Make a pattern that matches any of the phrases, in any case, but not inside a longer word."""
    alternatives = "|".join(re.escape(phrase) for phrase in phrases)
    return re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)", re.IGNORECASE)


def mentions(text: str, words: str) -> bool:
    return bool(words and whole_words(words).search(text))


def is_prose(value: Any, keys: tuple[str, ...]) -> bool:
    return isinstance(value, str) and bool(value.strip()) and NOT_PROSE.isdisjoint(keys)


def ask_what_is_replaced(writer: LeafWriter, change: str, caption: str) -> str:
    """Ask the model which words of the caption a change replaces. Return "" if it names none that are there.

    Told only "at night", a small model sees nothing wrong with a sunset. So it first names what must go.
    """
    if not caption:
        return ""
    leaf = Leaf(WHICH.format(caption, change), max_tokens=12, sentences=None, examples=WHICH_EXAMPLES)
    old = writer.fill({"old": leaf})["old"]
    if mentions(caption, old) and not mentions(change, old):
        return old
    return ""


def read_change(text: str) -> tuple[str, str]:
    """Split the user's text into what is new and, if it says "instead of", what that replaces.

    Cosmos3 never sees the source, so only the new words may go into the prompt.
    """
    change = THE_SAME.sub("", text)
    found = INSTEAD.fullmatch(change)
    if found:
        return found["new"], found["old"]
    return change, ""


def replace_in_prose(document: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """Copy a document, with `new` in place of `old` in all of its prose."""
    # The longer goes first, so that with "dark red" for "red", a "dark red" that already stands is left alone.
    old_or_new = whole_words(*sorted([old, new], key=len, reverse=True))

    def replace_match(found: re.Match[str]) -> str:
        if found.group().lower() == new.lower():
            return found.group()
        return new

    def replace_in_value(value: Any, keys: tuple[str, ...]) -> Any:
        if not is_prose(value, keys):
            return value
        return old_or_new.sub(replace_match, value)

    return map_values(document, replace_in_value)


def find_caption_key(prompt: dict[str, Any]) -> str:
    """Find the key of a prompt's caption. A prompt without one gets the user's words under "revision"."""
    for key in CAPTION_KEYS.values():
        if isinstance(prompt.get(key), str):
            return key
    return "revision"


def ask_for_edits(source: dict[str, Any], change: str, old: str) -> dict[str, Any]:
    """Copy a prompt, with a Leaf in place of each piece of prose that asks for its revision."""
    instruction = SWAP.format(old, change) if old else ADD.format(change)

    def ask(value: Any, keys: tuple[str, ...]) -> Any:
        if not is_prose(value, keys):
            return value
        return Leaf(
            instruction + " ".join(value.split()),
            MAX_GROWTH,
            sentences=None,
            examples=EDIT_EXAMPLES,
            original=value,
            expected_words=frozenset(split_words(value)) - frozenset(split_words(old)),
        )

    return map_values(source, ask)


def revise(writer: LeafWriter, text: str, source: dict[str, Any]) -> dict[str, Any]:
    """Change a prompt as `text` says. If the model leaves the change out of the caption, add it as a note."""
    change, named_by_user = read_change(text)
    caption_key = find_caption_key(source)
    if named_by_user:
        revised = writer.fill(ask_for_edits(source, change, named_by_user))
        revised = replace_in_prose(revised, named_by_user, change)  # wherever the model missed it
    else:
        named_by_model = ask_what_is_replaced(writer, change, str(source.get(caption_key, "")))
        revised = writer.fill(ask_for_edits(source, change, named_by_model))

    caption = str(revised.get(caption_key, ""))
    if not mentions(caption, change):
        if revised == source or caption == source.get(caption_key):
            log.warning(
                "the model did not revise the caption, so your words were added to it and may contradict it: "
                'name what they replace ("night instead of sunset"), or use a larger model'
            )
        revised[caption_key] = f"{caption} Note: {change}".strip()
    return revised
