"""From a prompt, plain or JSON, to the text that the model reads, and what a receipt says about it."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from visualgen.errors import RequestError, excerpt, quote
from visualgen.files import PathLike, compact, parse_json, read_text

MAX_PROMPT_CHARACTERS = 100_000
PROMPT_SUFFIXES = (".json", ".txt", ".md")

TEXT_RULE = 2  # the version of `Templates`. Plans and receipts record it, and replay.py keeps rule 1 for old ones
ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))  # those that a JSON prompt can state
DURATION = re.compile(r"(?:(?P<minutes>[0-9]{1,3}):)?(?P<seconds>[0-9.]*[0-9]) ?(?:s|seconds?)?")


def looks_like_json(prompt: str) -> bool:
    return bool(re.match(r'\s*\{\s*["}]', prompt))


def as_object(prompt: str) -> dict[str, Any] | None:
    """Parse a JSON prompt, or return None for a plain one. Raises ValueError if it is broken JSON."""
    return parse_json(prompt) if looks_like_json(prompt) else None


def object_or_none(prompt: str) -> dict[str, Any] | None:
    """Parse a JSON prompt as `as_object` does, but take broken JSON for plain text."""
    try:
        return as_object(prompt)
    except ValueError:
        return None


def request_body_in(text: str) -> dict[str, Any] | None:
    """Parse the text if it is a whole request, such as {"prompt": "a car", "seed": 1}, and not a prompt."""
    document = object_or_none(text) or {}
    if "prompt" in document or "prompt_path" in document or document.keys() == {"negative_prompt"}:
        return document
    return None


def names_a_file(argument: str) -> bool:
    """Say whether the argument is a file's name. It need not exist: a mistyped name must not turn into a prompt."""
    return argument.lower().endswith(PROMPT_SUFFIXES) and "\n" not in argument


def read_prompt(path: PathLike) -> str:
    """Read a file as one string: plain text stripped, or a JSON object compact, as NVIDIA's notebooks send it.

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
        raise RequestError(f"{excerpt(path)}: {error}") from None


@cache
def default_negative_prompt() -> str:
    return json.dumps(json.loads(Path(__file__).with_name("negative_prompt.json").read_bytes()))


@dataclass(frozen=True)
class Templates:
    """Adds a request's length and size to a prompt, as Cosmos3 was trained to read them."""

    output_type: str
    width: int
    height: int
    num_frames: int  # as requested, before rounding
    frame_rate: float
    duration: bool  # whether to state the length and the frame rate
    resolution: bool  # whether to state the size

    @property
    def seconds(self) -> float:
        return self.num_frames / self.frame_rate

    def duration_keys(self) -> dict[str, Any]:
        if self.num_frames == 1:
            return {}
        return {"duration": f"{int(self.seconds)}s", "fps": float(self.frame_rate)}

    def resolution_keys(self) -> dict[str, Any]:
        def distance(ratio: tuple[int, int]) -> float:
            wide, high = ratio
            return abs(math.log(wide * self.height / (high * self.width)))

        wide, high = min(ASPECT_RATIOS, key=distance)
        return {"resolution": {"H": self.height, "W": self.width}, "aspect_ratio": f"{wide},{high}"}

    def json_keys(self) -> dict[str, Any]:
        """Collect the keys for a JSON prompt, from each template that is on."""
        keys: dict[str, Any] = {}
        if self.duration:
            keys |= self.duration_keys()
        if self.resolution:
            keys |= self.resolution_keys()
        return keys

    def with_sentences(self, text: str) -> str:
        """Follow the text with a sentence for each template that is on, and end each with a full stop."""
        sentences = [text]
        if self.duration and self.num_frames > 1:
            sentences.append(f"The video is {self.seconds:.1f} seconds long and is of {self.frame_rate:.0f} FPS")
        if self.resolution:
            sentences.append(f"This {self.output_type} is of {self.height}x{self.width} resolution")
        return " ".join(f"{sentence}." for sentence in sentences if sentence)

    def plain(self, text: str) -> str:
        """Complete a plain prompt, or a negative one of either kind."""
        if not (self.duration or self.resolution):
            return text
        return self.with_sentences(text.rstrip(".").strip())  # in trtllm-serve's order: "car.\n" keeps its stop

    def prompt(self, text: str) -> str:
        """Complete a prompt. A JSON one gains only the keys that it lacks."""
        document = object_or_none(text)
        if document is None:
            return self.plain(text)
        absent = {key: value for key, value in self.json_keys().items() if key not in document}
        return json.dumps(document | absent) if absent else text

    def disagreements(self, document: dict[str, Any]) -> Iterator[str]:
        """Name each thing that a JSON prompt says about its length or size and that the request contradicts."""
        requested = self.duration_keys() | self.resolution_keys()
        for key in ("duration", "fps", "resolution", "aspect_ratio"):
            if key not in document:
                continue
            stated = document[key]
            if key not in requested:
                yield f"{key} {quote(stated)} for one frame"
            elif key == "duration" and self.lasts_about(stated):
                continue
            elif stated != requested[key]:
                yield f"{key} {quote(stated)} where the request has {quote(requested[key])}"

    def lasts_about(self, duration: Any) -> bool:
        """Say whether a JSON prompt's `duration` is the request's, with whole seconds rounded either way."""
        seconds = read_seconds(duration)
        return seconds is not None and abs(seconds - self.seconds) < 1


def read_seconds(duration: Any) -> float | None:
    """Read a JSON prompt's `duration`, which NVIDIA's samples write as "7s" or as "0:08"."""
    found = DURATION.fullmatch(str(duration))
    if not found or found["seconds"].count(".") > 1:
        return None
    return 60 * int(found["minutes"] or 0) + float(found["seconds"])


def system_prompt(output_type: str) -> str:
    return f"You are a helpful assistant who will generate {output_type}s from a give prompt."  # "give" as trained


def chat_turns(text: str, output_type: str, use_system_prompt: bool) -> list[dict[str, str]]:
    """Wrap the finished text in the messages that the tokenizer's chat template takes."""
    turns = []
    if use_system_prompt:
        turns.append({"role": "system", "content": system_prompt(output_type)})
    turns.append({"role": "user", "content": text})
    return turns


def cut_warning(field: str, dropped: int, limit: int) -> list[str]:
    """Warn that a prompt was cut. The list is empty if no token was dropped."""
    if dropped <= 0:
        return []
    return [f"{field} lost its last {dropped} tokens to max_sequence_length {limit}"]


def vocabulary_warnings(understood: list[str], vocabulary: dict[str, tuple[str, ...]]) -> Iterator[str]:
    """Warn if a model with a small vocabulary understood no word, or several words for one attribute."""
    if not understood:
        known = "; ".join(", ".join(words) for words in vocabulary.values())
        yield f"the model understood no word of the prompt. It knows: {known}"
    for attribute, words in vocabulary.items():
        # "still" can stand beside another motion: a rock falls while the car stands still.
        named = [word for word in understood if word in words and word != "still"]
        if len(named) > 1:
            yield f"the prompt names more than one {attribute} ({', '.join(named)}), and the model can draw only one"
