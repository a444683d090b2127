"""The text that reaches the model. The sentences are Cosmos3's training data, so every letter counts."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from visualgen.errors import RequestError
from visualgen.files import PathLike, compact, parse_json, read_text

MAX_PROMPT_CHARACTERS = 100_000
PROMPT_SUFFIXES = (".json", ".txt", ".md")
ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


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
    """A prompt file: a JSON object, or plain text."""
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


@dataclass(frozen=True)
class Templates:
    """States a request's length and size in its prompts, as trtllm-serve does."""

    output_type: str
    width: int
    height: int
    num_frames: int
    frame_rate: float
    duration: bool
    resolution: bool

    def plain(self, text: str) -> str:
        sentences = [text.strip().rstrip(".")]
        if self.duration and self.num_frames > 1:
            seconds = self.num_frames / self.frame_rate
            sentences.append(f"The video is {seconds:.1f} seconds long and is of {self.frame_rate:.0f} FPS")
        if self.resolution:
            sentences.append(f"This {self.output_type} is of {self.height}x{self.width} resolution")
        return " ".join(f"{sentence}." for sentence in sentences if sentence)

    def structured(self, document: dict[str, Any]) -> str:
        if self.duration and self.num_frames > 1:
            document = document | {
                "duration": f"{int(self.num_frames / self.frame_rate)}s",
                "fps": float(self.frame_rate),
            }
        else:
            document = {key: value for key, value in document.items() if key not in ("duration", "fps")}
        if self.resolution:
            wide, high = min(
                ASPECT_RATIOS, key=lambda ratio: abs(math.log(ratio[0] * self.height / (ratio[1] * self.width)))
            )
            document |= {"resolution": {"H": self.height, "W": self.width}, "aspect_ratio": f"{wide},{high}"}
        return json.dumps(document)
