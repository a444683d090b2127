"""The request bodies of trtllm-serve, other servers' spellings of them, and their translation into VisualGenParams."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt, ValidationError, model_validator
from pydantic_core import ErrorDetails

from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import RequestError, quote, suggest
from visualgen.files import parse_json
from visualgen.request.extras import SPECS
from visualgen.request.params import MediaRef, Positive, Seed, Strict, VisualGenParams

JSON = "application/json"
MULTIPART = "multipart/form-data"

MAX_FRAMES = 7200
MAX_SECONDS = 72_000  # that many frames at the lowest rate, so that any job's length can be asked for again
MAX_REPORTED_PROBLEMS = 10

# How OpenAI, vLLM-Omni and SGLang spell what trtllm-serve has under another name.
FIELD_ALIASES = {"output_format": "format", "extra_args": "extra_params"}
EXTRA_PARAM_ALIASES = {"guardrails": "use_guardrails"}
TOP_LEVEL_EXTRA_PARAMS = {"flow_shift": "flow_shift", "generate_sound": "enable_audio"}
# OpenAI's options, at the values that ask for nothing. At any other they stay unknown fields.
IGNORED_VALUES = {
    "stream": (None, False),
    "background": (None, "auto", "opaque"),
    "moderation": (None, "auto"),
    "partial_images": (None, 0),
}


def seconds_to_frames(seconds: float, frame_rate: float) -> int:
    """Count the frames in a length as trtllm-serve does, by truncating."""
    return int(seconds * frame_rate)


def frames_to_seconds(num_frames: int, frame_rate: float) -> str:
    """Write a clip's length so that `seconds_to_frames` gives its frames back.

    17 frames at 24 a second last 0.708333... s. Truncating makes 16 frames of "0.7083", so they are "0.708334".
    """
    exact = num_frames / frame_rate
    short = f"{exact:.4g}"
    if seconds_to_frames(float(short), frame_rate) == num_frames:
        return short
    return f"{exact + 1e-6:.6f}"


def as_reference_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(
            'send an upload, or an object such as {"content": "...", "format": "base64"}, not a bare string'
        )
    if isinstance(value, list):
        return value
    return [value]


ReferenceList = Annotated[list[MediaRef], BeforeValidator(as_reference_list)]
FrameRate = Annotated[Positive, Field(le=120)]


class RequestBody(Strict):
    """The fields that stills and clips share."""

    CONTENT_TYPES: ClassVar[tuple[str, ...]] = (JSON,)

    prompt: str
    negative_prompt: str | None = None
    size: Annotated[str, Field(pattern=r"^(auto|[1-9][0-9]{0,8}x[1-9][0-9]{0,8})$")] = "auto"
    width: PositiveInt | None = None
    height: PositiveInt | None = None
    seed: Seed | None = None
    num_inference_steps: PositiveInt | None = None
    max_sequence_length: PositiveInt | None = None
    guidance_scale: Positive | None = None
    extra_params: dict[str, Any] = {}
    model: Annotated[str, Field(max_length=4096)] | None = None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if (self.width is None) != (self.height is None):
            raise ValueError("width and height must be sent together")
        return self

    def _shared_params(self, output_type: str, other_route: str) -> dict[str, Any]:
        """Return the arguments of VisualGenParams that stills and clips share."""
        asked_type = self.extra_params.get("output_type")
        if asked_type not in (None, output_type):
            raise RequestError(
                f"extra_params.output_type must be {output_type!r} here (got {quote(asked_type)}); see {other_route}"
            )
        width = self.width
        height = self.height
        if width is None and self.size != "auto":
            width, height = map(int, self.size.split("x"))
        return {
            "negative_prompt": self.negative_prompt,
            "width": width,
            "height": height,
            "seed": self.seed,
            "num_inference_steps": self.num_inference_steps,
            "max_sequence_length": self.max_sequence_length,
            "guidance_scale": self.guidance_scale,
            "extra_params": self.extra_params | {"output_type": output_type},
        }

    def warnings(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield a warning for each field that was sent but has no effect."""
        if self.model not in (None, checkpoint.name):
            yield f"model {quote(self.model)} was asked for, but this server runs {checkpoint.name}"
        if self.width and self.size not in ("auto", f"{self.width}x{self.height}"):
            yield "size has no effect beside width and height"


class ImageBody(RequestBody):
    n: Annotated[int, Field(ge=1, le=10)] = 1
    response_format: Literal["url", "b64_json", "path"] = "url"
    format: Literal["png", "webp", "jpeg", "safetensors", "pt"] = "png"
    quality: Literal["standard", "hd", "auto", "low", "medium", "high"] | None = None
    style: Literal["vivid", "natural"] | None = None
    user: str | None = None

    def params(self, checkpoint: Checkpoint) -> VisualGenParams:
        return VisualGenParams(**self._shared_params("image", other_route="/v1/videos/sync"))

    def warnings(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().warnings(checkpoint)
        if self.quality:
            yield f"quality has no effect on {checkpoint.family.name}"
        if self.style:
            yield f"style has no effect on {checkpoint.family.name}"


class VideoBody(RequestBody):
    CONTENT_TYPES: ClassVar[tuple[str, ...]] = (JSON, MULTIPART)

    response_format: Literal["file", "path"] = "file"
    format: Literal["auto", "mp4", "avi", "safetensors", "pt"] = "auto"
    num_frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)] | None = None
    seconds: Annotated[Positive, Field(le=MAX_SECONDS)] | None = None
    fps: FrameRate | None = None
    frame_rate: FrameRate | None = None
    image_reference: ReferenceList = []
    video_reference: ReferenceList = []
    audio_reference: ReferenceList = []
    input_reference: str | MediaRef | None = None
    sound_duration: Positive | None = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.fps and self.frame_rate and self.fps != self.frame_rate:
            raise ValueError(f"fps and frame_rate are one field, but they differ ({self.fps} and {self.frame_rate})")
        return self

    def params(self, checkpoint: Checkpoint) -> VisualGenParams:
        num_frames = self.num_frames
        if num_frames is None and self.seconds:
            num_frames = seconds_to_frames(self.seconds, self._effective_rate(checkpoint))
            if num_frames < 1:
                raise RequestError(f"Derived frame count is 0: {self.seconds} seconds is less than one frame")
            if num_frames > MAX_FRAMES:
                raise RequestError(f"Derived frame count is {num_frames}, and the limit is {MAX_FRAMES}")
        return VisualGenParams(
            **self._shared_params("video", other_route="/v1/images/generations"),
            num_frames=num_frames,
            frame_rate=self.fps or self.frame_rate,
            image_reference=self._images(),
            video_reference=self.video_reference,
            audio_reference=self.audio_reference,
        )

    def warnings(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().warnings(checkpoint)
        if self.sound_duration:
            yield "sound_duration has no effect, as no sound is made"
        if self.input_reference and self.image_reference:
            yield "input_reference has no effect beside image_reference"
        # NVIDIA's notebook asks for a still as one frame of one second, which is no mistake.
        if self.seconds and self.num_frames and self.num_frames > 1:
            frames_apart = abs(self.seconds * self._effective_rate(checkpoint) - self.num_frames)
            if frames_apart >= 1:
                yield "seconds has no effect beside num_frames"

    def _effective_rate(self, checkpoint: Checkpoint) -> float:
        return self.fps or self.frame_rate or checkpoint.profile.video.frame_rate

    def _images(self) -> list[MediaRef]:
        """Return `image_reference`, or else `input_reference`, which is its older name."""
        if self.image_reference or not self.input_reference:
            return self.image_reference
        if isinstance(self.input_reference, str):
            return [MediaRef(self.input_reference, "base64")]
        return [self.input_reference]


BodyT = TypeVar("BodyT", bound=RequestBody)


def validate(kind: type[BodyT], sent: dict[str, Any]) -> BodyT:
    """Build a body from the fields that were sent, or raise a 422 that lists their problems."""
    fields = translate_spellings(sent)
    if kind is ImageBody and "extra_args" in sent:  # scripts for vLLM-Omni read b64_json without asking for it
        fields.setdefault("response_format", "b64_json")
    # Null means absent, but an unknown field is unknown even then.
    given = {name: value for name, value in fields.items() if value is not None or name not in kind.model_fields}
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = error.errors()[:MAX_REPORTED_PROBLEMS]
        message = "; ".join(describe_problem(problem, kind) for problem in problems)
        raise RequestError(message, status=422) from None


def describe_problem(problem: ErrorDetails, kind: type[RequestBody]) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        hint = "; it belongs in extra_params" if name in SPECS else suggest(name, kind.model_fields)
        return f"Unknown request field {quote(name)}{hint} (model-specific settings go in extra_params)"
    text = problem["msg"].removeprefix("Value error, ")
    return f"{name}: {text}" if name else text


def translate_spellings(sent: dict[str, Any]) -> dict[str, Any]:
    """Put the spellings of OpenAI, vLLM-Omni and SGLang into trtllm-serve's."""
    fields: dict[str, Any] = {}
    extra_params: dict[str, Any] = {}
    for name, value in sent.items():
        if name in IGNORED_VALUES and value in IGNORED_VALUES[name]:
            continue
        field, key = split_form_name(name)
        is_extra_params = field in ("extra_params", "extra_args")
        if is_extra_params and key:
            set_extra_param(extra_params, key, parse_form_value(value))
        elif is_extra_params and isinstance(value, dict):
            for extra_name, extra_value in value.items():
                set_extra_param(extra_params, extra_name, extra_value)
        elif name in TOP_LEVEL_EXTRA_PARAMS:
            set_once(extra_params, TOP_LEVEL_EXTRA_PARAMS[name], parse_form_value(value))
        elif field in ("image_reference", "input_reference"):
            reference = {key: value} if key else value
            set_once(fields, field, translate_image_url(reference))
        else:
            set_once(fields, FIELD_ALIASES.get(name, name), value)
    if extra_params:
        set_once(fields, "extra_params", extra_params)
    return fields


def split_form_name(name: str) -> tuple[str, str]:
    """Split `field[key]`, which is how the openai SDK puts an object in a form. A plain name's key is ""."""
    match = re.fullmatch(r"(?P<field>\w+)\[(?P<key>\w+)\]", name)
    if match:
        return match["field"], match["key"]
    return name, ""


def set_once(fields: dict[str, Any], name: str, value: Any) -> None:
    """Set a field, and refuse it if another spelling has already given it another value."""
    if fields.get(name) is None:
        fields[name] = value
    elif value is not None and value != fields[name]:
        both = f"{quote(fields[name])} and {quote(value)}"
        raise RequestError(f"{quote(name)} is given under two spellings, as {both}", status=422)


def set_extra_param(extra_params: dict[str, Any], name: str, value: Any) -> None:
    """Set a key of `extra_params` under the name that trtllm-serve has for it."""
    set_once(extra_params, EXTRA_PARAM_ALIASES.get(name, name), value)


def parse_form_value(value: Any) -> Any:
    """Read text such as "True" or "3.0" as what it spells: a form has only text, but extra_params have types."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value.lower())
    except ValueError:
        return value


def translate_image_url(reference: Any) -> Any:
    """Turn `{"image_url": ...}` into a reference of trtllm-serve's, and leave anything else as it is."""
    if not isinstance(reference, dict) or len(reference) != 1:
        return reference
    url = reference.get("image_url")
    if not isinstance(url, str):
        return reference
    return {"content": url, "format": "base64" if url.startswith("data:") else "url"}
