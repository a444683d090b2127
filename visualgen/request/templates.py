"""States a request's length and size in its prompts, by trtllm-serve's rule.

The sentences are Cosmos3's training data, so every letter counts. docs/reference/models.md gives the rule.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from visualgen.hints import quote
from visualgen.request.prompts import as_object

TEXT_RULE = 2  # plans and receipts record it; `replay.py` keeps rule 1 for those of release 1
ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


def object_or_none(prompt: str) -> dict[str, Any] | None:
    """The object in a JSON prompt. Broken JSON counts as plain text."""
    try:
        return as_object(prompt)
    except ValueError:
        return None


def read_seconds(duration: Any) -> float | None:
    """The length in a JSON prompt's `duration`, which NVIDIA's samples write as "7s" or as "0:08"."""
    found = re.fullmatch(r"(?:([0-9]{1,3}):)?([0-9.]*[0-9]) ?(?:s|seconds?)?", str(duration))
    if not found or found[2].count(".") > 1:
        return None
    return 60 * int(found[1] or 0) + float(found[2])


@dataclass(frozen=True)
class Templates:
    output_type: str
    width: int
    height: int
    num_frames: int  # as requested, before rounding
    frame_rate: float
    duration: bool
    resolution: bool

    @property
    def seconds(self) -> float:
        return self.num_frames / self.frame_rate

    def duration_keys(self) -> dict[str, Any]:
        if self.num_frames == 1:
            return {}
        return {"duration": f"{int(self.seconds)}s", "fps": float(self.frame_rate)}

    def resolution_keys(self) -> dict[str, Any]:
        def distance(ratio: tuple[int, int]) -> float:
            return abs(math.log(ratio[0] * self.height / (ratio[1] * self.width)))

        wide, high = min(ASPECT_RATIOS, key=distance)
        return {"resolution": {"H": self.height, "W": self.width}, "aspect_ratio": f"{wide},{high}"}

    def json_keys(self) -> dict[str, Any]:
        """What the templates that are on offer to a JSON prompt."""
        keys: dict[str, Any] = {}
        if self.duration:
            keys |= self.duration_keys()
        if self.resolution:
            keys |= self.resolution_keys()
        return keys

    def with_sentences(self, text: str) -> str:
        """The text, then a sentence for each template that is on, each with a full stop."""
        sentences = [text]
        if self.duration and self.num_frames > 1:
            sentences.append(f"The video is {self.seconds:.1f} seconds long and is of {self.frame_rate:.0f} FPS")
        if self.resolution:
            sentences.append(f"This {self.output_type} is of {self.height}x{self.width} resolution")
        return " ".join(f"{sentence}." for sentence in sentences if sentence)

    def plain(self, text: str) -> str:
        """What the model reads of a plain prompt, and of any negative one."""
        if not (self.duration or self.resolution):
            return text
        return self.with_sentences(text.rstrip(".").strip())  # in upstream's order: "car.\n" keeps its stop

    def prompt(self, text: str) -> str:
        """What the model reads of a prompt. A JSON one gains only the keys that it lacks."""
        document = object_or_none(text)
        if document is None:
            return self.plain(text)
        absent = {key: value for key, value in self.json_keys().items() if key not in document}
        return json.dumps(document | absent) if absent else text

    def disagreements(self, document: dict[str, Any]) -> Iterator[str]:
        """Each thing that a JSON prompt says about its length or size and the request contradicts."""
        requested = self.duration_keys() | self.resolution_keys()
        for key in ("duration", "fps", "resolution", "aspect_ratio"):
            if key not in document or (key in requested and document[key] == requested[key]):
                continue
            if key not in requested:
                yield f"{key} {quote(document[key])} for one frame"
                continue
            stated = read_seconds(document[key]) if key == "duration" else None
            if stated is None or abs(stated - self.seconds) >= 1:  # whole seconds are rounded either way
                yield f"{key} {quote(document[key])} where the request has {quote(requested[key])}"
