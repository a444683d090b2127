"""A variant of a prompt: its structure and numbers stay, and the model rewrites each piece of prose."""

import logging
import re
from typing import Any

from visualgen.upsample.layout import CAPTIONS
from visualgen.upsample.leaves import Leaf, Writer, map_values

log = logging.getLogger(__name__)

NOT_PROSE = ("time", "time_range", "duration", "aspect_ratio", "resolution", "fps")
GROWTH = 16  # tokens that a leaf may gain
THE_SAME = re.compile(
    r"^(the )?same( scene| again)?(,? but|[,:]| (?=(at|in|on|with|by|under) ))\s*(?=\w)", re.IGNORECASE
)
QUESTION = "Change: {}\nText: {}"
TASK = "Edit each text so that it agrees with the change. If it already does, repeat it.\n\n"
EXAMPLES = (
    (TASK + QUESTION.format("in winter", "A tram on a hot summer day"), "A tram on a cold winter day"),
    (QUESTION.format("in winter", "Close up, from above"), "Close up, from above"),
    (QUESTION.format("in winter", "The meadow is in bloom"), "The meadow is under snow"),
    (QUESTION.format("the goat is black", "A brown goat. It chews hay."), "A black goat. It chews hay."),
    (QUESTION.format("the goat is black", "A wooden barn"), "A wooden barn"),
    (QUESTION.format("at dawn", "Harsh midday sun"), "Soft dawn light"),
)


def revise(writer: Writer, change: str, source: dict[str, Any]) -> dict[str, Any]:
    change = THE_SAME.sub("", change)  # Cosmos3 never sees the source, so "the same" would mean nothing to it

    def ask(value: Any, keys: tuple[str, ...]) -> Any:
        if not isinstance(value, str) or not value.strip() or set(keys) & set(NOT_PROSE):
            return value
        question = QUESTION.format(change, " ".join(value.split()))
        return Leaf(question, GROWTH, sentences=None, examples=EXAMPLES, original=value)

    revised = writer.fill(map_values(source, ask))
    if revised == source:
        log.warning("the model changed no leaf, so only your own words were added: try a larger model")
    key = next((key for key in CAPTIONS.values() if isinstance(revised.get(key), str)), "revision")
    caption = str(revised.get(key, ""))
    if not re.search(rf"(?<!\w){re.escape(change)}(?!\w)", caption):
        revised[key] = f"{caption} Note: {change}".strip()
    return revised
