"""Reads a prompt file, which holds a prompt or a whole request: {"prompt": "a car", "num_frames": 57}.

NVIDIA's samples for cosmos-framework and TensorRT-LLM are such requests, and so is a saved HTTP body.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from visualgen.errors import RequestError, excerpt, quote, quote_some
from visualgen.files import PathLike, compact
from visualgen.request import extras
from visualgen.request.modes import HINT_KINDS
from visualgen.request.named_files import NamedFiles, take_files
from visualgen.request.params import VisualGenParams
from visualgen.request.prompts import read_prompt, request_body_in

# Our name for each key that NVIDIA's samples spell another way.
SPELLINGS = {
    "num_steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "shift": "flow_shift",
    "fps": "frame_rate",
    "enable_sound": "enable_audio",
    "generate_sound": "enable_audio",
    "video_path": "video",
    "video_reference": "video",
    "vision_path": "image",
    "image_path": "image",
    "image_reference": "image",
    "input_reference": "image",
}
SETTINGS = {
    "width",
    "height",
    "num_frames",
    "frame_rate",
    "seed",
    "num_inference_steps",
    "guidance_scale",
    "max_sequence_length",
}
TEXT_FILES = {"prompt": "prompt_path", "negative_prompt": "negative_prompt_file"}  # keys that name a text's file
MODES = {  # what each model_mode stands for
    "text2image": {"output_type": "image"},
    "text2video": {"output_type": "video"},
    "image2video": {"output_type": "video"},
    "video2video": {"output_type": "video"},
    "forward_dynamics": {"output_type": "video", "action_mode": "forward_dynamics"},
    "inverse_dynamics": {"output_type": "video", "action_mode": "inverse_dynamics"},
    "policy": {"output_type": "video", "action_mode": "policy"},
}
# cosmos-framework gives a size as a `resolution` tier and an `aspect_ratio`. Upright ratios swap the sides.
TIERS = {
    "256": {"1,1": (256, 256), "4,3": (320, 256), "16,9": (320, 192)},
    "480": {"1,1": (640, 640), "4,3": (736, 544), "16,9": (832, 480)},
    "720": {"1,1": (960, 960), "4,3": (1104, 832), "16,9": (1280, 720)},
    "768": {"1,1": (1024, 1024), "4,3": (1184, 880), "16,9": (1360, 768)},
}
UPRIGHT = {"3,4": "4,3", "9,16": "16,9"}


@dataclass(frozen=True)
class Text:
    """A prompt or a negative prompt, and where it is written."""

    value: str
    path: Path
    key: str | None = None  # in a request body; None if the text is the whole file


@dataclass(frozen=True)
class PromptFile:
    """All that a file asks for. A plain or JSON prompt has only `prompt`."""

    prompt: str
    settings: dict[str, Any] = field(default_factory=dict)  # fields of VisualGenParams
    files: NamedFiles = field(default_factory=NamedFiles)
    unused: tuple[str, ...] = ()  # keys that mean nothing to us

    def first_frame(self, given: Path | None) -> Path | None:
        """Choose the caller's image, or else the file's, for a command that takes no other input.

        Raises RequestError if an image is needed and neither has it, or if the file names another input.
        """
        others = [role for role in self.files.roles if role != "image"]
        if others:
            raise RequestError(
                f"the request file has a {others[0]!r} input, which only `generate`, `batch` and `check` take"
            )
        return self.files.under({"image": given} if given else {}).get("image")

    def under(self, given: dict[str, Any]) -> dict[str, Any]:
        """Merge the file's settings with the caller's, each of which wins unless it is None."""
        merged = self.settings | {name: value for name, value in given.items() if value is not None}
        extra_params = self.settings.get("extra_params", {}) | (given.get("extra_params") or {})
        if extra_params:
            merged["extra_params"] = extra_params
        return merged

    @property
    def output_type(self) -> str | None:
        return self.settings.get("extra_params", {}).get("output_type")


def unused_warning(path: PathLike, keys: Sequence[str]) -> list[str]:
    """Warn that these keys of a request file have no effect. The list is empty if there are none."""
    if not keys:
        return []
    return [f"{path} is a request, and these keys of it have no effect here: {quote_some(keys)}"]


def text_in(body: dict[str, Any], key: str, path: Path) -> Text | None:
    """Read the body's `prompt` or `negative_prompt`. A string is taken as it is, though it may hold JSON."""
    value = body.get(key)
    name = body.get(TEXT_FILES[key])
    if name is not None:
        if value:
            raise RequestError(f"{path}: it has both {key} and {TEXT_FILES[key]}: keep one")
        if not isinstance(name, str):
            raise RequestError(f"{path}: {TEXT_FILES[key]} must be a file's path (got {quote(name)})")
        return Text(read_prompt(path.parent / name), path.parent / name)
    if value is None:
        return None
    if not isinstance(value, str | dict):
        raise RequestError(f"{path}: {key} must be text or a JSON object (got {quote(value)})")
    return Text(compact(value), path, key)


def read_texts(path: PathLike, role: str = "prompt") -> dict[str, Text]:
    """Read the texts in a file, as `prompt` and `negative_prompt`. `role` is the one that the file is given as."""
    path = Path(path).expanduser()
    whole = read_prompt(path)
    body = request_body_in(whole)
    if body is None:
        return {role: Text(whole, path)}
    texts = {}
    for key in TEXT_FILES:
        text = text_in(body, key, path)
        if text:
            texts[key] = text
    if role == "negative_prompt" and texts:
        return {role: texts.get(role) or texts["prompt"]}
    if "prompt" not in texts or not texts["prompt"].value.strip():
        raise RequestError(f"{path}: it is a request, and its prompt is empty or missing")
    return texts


def read_text_only(path: PathLike, role: str = "prompt") -> tuple[str, list[str]]:
    """Read one text of a file, for a caller that takes no settings. Also returns a warning of what else it holds."""
    text = read_texts(path, role)[role]
    body = request_body_in(read_prompt(path)) or {}
    has_role = body.get(role) is not None or body.get(TEXT_FILES[role]) is not None
    taken = role if has_role else "prompt"
    others = [key for key, value in body.items() if value is not None and key not in (taken, TEXT_FILES[taken])]
    return text.value, unused_warning(path, others)


def respell(body: dict[str, Any]) -> dict[str, Any]:
    """Collect the body's settings under our names, with those of `extra_params` among them. Null means absent."""
    nested = body.get("extra_params") or {}
    if not isinstance(nested, dict):
        raise ValueError(f"extra_params must be a JSON object (got {quote(nested)})")
    keys: dict[str, Any] = {}
    for key, value in [*body.items(), *nested.items()]:
        if value is None or key in ("extra_params", *TEXT_FILES, *TEXT_FILES.values()):
            continue
        name = SPELLINGS.get(key, key)
        if name in keys and keys[name] != value:
            raise ValueError(f"it gives {excerpt(name)} twice, as {quote(keys[name])} and {quote(value)}")
        keys[name] = value
    return keys


def take_size(keys: dict[str, Any], has_video: bool) -> dict[str, Any]:
    """Take the first of width and height, `size` or a `resolution` tier out of `keys`.

    With a video and no `aspect_ratio`, the tier stays: `resolve` then takes that tier's size nearest the video's shape.
    """
    if "width" in keys or "height" in keys:
        return {side: keys.pop(side) for side in ("width", "height") if side in keys}
    size = keys.pop("size", "auto")
    if size != "auto":
        sides = re.fullmatch(r"(?P<width>[0-9]{1,9})x(?P<height>[0-9]{1,9})", str(size))
        if not sides:
            raise ValueError(f"size must be WIDTHxHEIGHT, such as 1280x720 (got {quote(size)})")
        return {"width": int(sides["width"]), "height": int(sides["height"])}
    if "resolution" not in keys:
        return {}
    if has_video and "aspect_ratio" not in keys and not isinstance(keys["resolution"], dict):
        return {}
    tier = keys.pop("resolution")
    if isinstance(tier, dict) and tier.keys() == {"W", "H"}:  # as a JSON prompt writes it
        return {"width": tier["W"], "height": tier["H"]}
    ratio = str(keys.pop("aspect_ratio", "16,9"))
    sizes = TIERS.get(str(tier), {})
    landscape = sizes.get(UPRIGHT.get(ratio, ratio))
    if landscape is None:
        raise ValueError(
            f"resolution {quote(tier)} with aspect_ratio {quote(ratio)} is no known size: "
            f"use a resolution of {', '.join(TIERS)}, or width and height"
        )
    long_side, short_side = landscape
    if ratio in UPRIGHT:
        return {"width": short_side, "height": long_side}
    return {"width": long_side, "height": short_side}


def take_settings(keys: dict[str, Any], files: NamedFiles) -> dict[str, Any]:
    """Take what VisualGenParams has a field for out of `keys`, and check its types."""
    settings = take_size(keys, has_video=any(role in ("video", *HINT_KINDS) for role in files.roles))
    extra_params = {}
    for name in list(keys):
        if name in SETTINGS:
            settings[name] = keys.pop(name)
        elif name == "resolution" and "width" in settings:  # the size has been given already
            continue
        elif name in extras.SPECS or name in extras.MODE_KEYS:
            extra_params[name] = keys.pop(name)
    supplied = {kind: extra_params[kind] | {"control": b""} for kind in HINT_KINDS if kind in files.roles}
    problems = list(extras.find_problems(extra_params | supplied))  # their files are read later
    if problems:
        raise ValueError(problems[0])
    if extra_params:
        settings["extra_params"] = extra_params
    try:
        return VisualGenParams(**settings).model_dump(exclude_unset=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]}: {first['msg']} (got {quote(first['input'])})") from None


def take_mode(keys: dict[str, Any]) -> str | None:
    """Take cosmos-framework's `model_mode` out of `keys`, and put in the keys that say the same to trtllm-serve."""
    if "model_mode" not in keys:
        return None
    mode = keys.pop("model_mode")
    if str(mode) not in MODES:
        raise ValueError(f"model_mode {quote(mode)} is not built: only {', '.join(MODES)} are")
    for key, value in MODES[mode].items():
        if keys.setdefault(key, value) != value:
            raise ValueError(f"model_mode {quote(mode)} and {key} {quote(keys[key])} conflict")
    return mode


def read_prompt_file(path: PathLike) -> PromptFile:
    """Read all that a file asks for. Raises RequestError if it cannot be read, or asks for what is not built."""
    path = Path(path).expanduser()
    texts = read_texts(path)
    try:
        keys = respell(request_body_in(read_prompt(path)) or {})
        if "audio_reference" in keys:
            raise ValueError("audio_reference: no mode takes sound as an input")
        mode = take_mode(keys)
        if "action_mode" in keys and "image_size" in keys:
            keys.setdefault("action_resolution", keys.pop("image_size"))
        files = take_files(keys, mode, path)
        settings = take_settings(keys, files)
    except ValueError as error:
        raise RequestError(f"{path}: {error}") from None
    if "negative_prompt" in texts:
        settings["negative_prompt"] = texts["negative_prompt"].value
    return PromptFile(texts["prompt"].value, settings, files, unused=tuple(keys))
