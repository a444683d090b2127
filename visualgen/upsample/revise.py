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


def mentions(text: str, words: str) -> bool:
    return bool(words and re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text))


def find_replaced(writer: Writer, change: str, caption: str) -> str:
    """Told only "at night", a small model sees nothing wrong with a sunset. So it first names what must go."""
    question = Leaf(WHICH.format(caption, change), 12, sentences=None, examples=WHICH_EXAMPLES)
    old = writer.fill({"old": question})["old"] if caption else ""
    return old if mentions(caption, old) and not mentions(change, old) else ""


def revise(writer: Writer, change: str, source: dict[str, Any]) -> dict[str, Any]:
    change = THE_SAME.sub("", change)  # Cosmos3 never sees the source, so "the same" would mean nothing to it
    key = next((key for key in CAPTIONS.values() if isinstance(source.get(key), str)), "revision")
    old = find_replaced(writer, change, str(source.get(key, "")))
    edit = SWAP.format(old, change) if old else ADD.format(change)

    def ask(value: Any, keys: tuple[str, ...]) -> Any:
        if not isinstance(value, str) or not value.strip() or NOT_PROSE.intersection(keys):
            return value
        question, keep = edit + " ".join(value.split()), words_in(value) - words_in(old)
        return Leaf(question, GROWTH, sentences=None, examples=EDIT_EXAMPLES, original=value, keep=keep)

    revised = writer.fill(map_values(source, ask))
    if revised == source:
        log.warning("the model changed no leaf, so only your own words were added: try a larger model")
    if not mentions(caption := str(revised.get(key, "")), change):
        revised[key] = f"{caption} Note: {change}".strip()
    return revised
