"""Prompts as text: plain or JSON, in a chat's turns, and what a receipt says about them."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from visualgen.errors import RequestError, quote
from visualgen.files import PathLike, compact, parse_json, read_text

MAX_PROMPT_CHARACTERS = 100_000
PROMPT_SUFFIXES = (".json", ".txt", ".md")


def system_prompt(output_type: str) -> str:
    return f"You are a helpful assistant who will generate {output_type}s from a give prompt."  # "give" as trained


@cache
def default_negative_prompt() -> str:
    return json.dumps(json.loads(Path(__file__).with_name("negative_prompt.json").read_bytes()))


def looks_like_json(prompt: str) -> bool:
    return bool(re.match(r'\s*\{\s*["}]', prompt))


def as_object(prompt: str) -> dict[str, Any] | None:
    """The object in a JSON prompt; None for a plain one. Raises ValueError if it is broken JSON."""
    return parse_json(prompt) if looks_like_json(prompt) else None


def request_body_in(text: str) -> dict[str, Any] | None:
    """The object, if the text is a whole request such as {"prompt": "a car", "seed": 1} and not a prompt."""
    try:
        document = as_object(text) or {}
    except ValueError:
        return None
    if "prompt" in document or "prompt_path" in document or document.keys() == {"negative_prompt"}:
        return document
    return None


def chat_turns(text: str, output_type: str, use_system_prompt: bool) -> list[dict[str, str]]:
    system = {"role": "system", "content": system_prompt(output_type)}
    return [system] * use_system_prompt + [{"role": "user", "content": text}]


def vocabulary_warnings(understood: list[str], vocabulary: dict[str, tuple[str, ...]]) -> Iterator[str]:
    if not understood:
        known = "; ".join(", ".join(words) for words in vocabulary.values())
        yield f"the model understood no word of the prompt. It knows: {known}"
    for attribute, words in vocabulary.items():
        # "still" can stand beside another motion: a rock falls while the car stands still.
        if len(named := [word for word in understood if word in words and word != "still"]) > 1:
            yield f"the prompt names more than one {attribute} ({', '.join(named)}), and the model can draw only one"


def cut_warning(field: str, dropped: int, limit: int) -> list[str]:
    return [f"{field} lost its last {dropped} tokens to max_sequence_length {limit}"] * (dropped > 0)


def names_a_file(argument: str) -> bool:
    """Whether or not it exists: a mistyped file name must not turn into a prompt."""
    return argument.lower().endswith(PROMPT_SUFFIXES) and "\n" not in argument


def read_prompt(path: PathLike) -> str:
    """All of a file as one string: plain text stripped, or a JSON object compact, as NVIDIA's notebooks send it.

    A user's file may be a request body, so commands read it through `prompt_files.read_prompt_file`.
    """
    try:
        text = read_text(path).strip()
        if Path(path).suffix.lower() != ".json" and not looks_like_json(text):
            return text
        document = parse_json(text)
        if not isinstance(document, dict):
            raise ValueError("a JSON prompt must be one object in {braces}")
        return compact(document)
    except ValueError as error:
        raise RequestError(f"{path}: {error}") from None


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
