"""The request bodies of trtllm-serve, and their translation into VisualGenParams."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import RequestError, quote, suggest
from visualgen.request.extras import SPECS
from visualgen.request.params import MediaRef, Positive, Seed, Strict, VisualGenParams
from visualgen.server.dialects import translate

JSON, MULTIPART = "application/json", "multipart/form-data"


def listed(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(
            'send an upload, or an object such as {"content": "...", "format": "base64"}, not a bare string'
        )
    return value if isinstance(value, list) else [value]


References = Annotated[list[MediaRef], BeforeValidator(listed)]
FrameRate = Annotated[Positive, Field(le=120)]


class Body(Strict):
    ENCODINGS: ClassVar[tuple[str, ...]] = (JSON,)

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

    def shared(self, output_type: str, other_route: str) -> dict[str, Any]:
        if self.extra_params.get("output_type") not in (None, output_type):
            got = quote(self.extra_params["output_type"])
            raise RequestError(f"extra_params.output_type must be {output_type!r} here (got {got}); see {other_route}")
        same = {
            "negative_prompt",
            "width",
            "height",
            "seed",
            "num_inference_steps",
            "max_sequence_length",
            "guidance_scale",
        }
        fields = self.model_dump(include=same) | {"extra_params": self.extra_params | {"output_type": output_type}}
        if self.width is None and self.size != "auto":
            fields["width"], fields["height"] = map(int, self.size.split("x"))
        return fields

    def warnings(self, checkpoint: Checkpoint) -> Iterator[str]:
        if self.model not in (None, checkpoint.name):
            yield f"model {quote(self.model)} was asked for, but this server runs {checkpoint.name}"
        if self.width and self.size not in ("auto", f"{self.width}x{self.height}"):
            yield "size has no effect beside width and height"


class ImageBody(Body):
    n: Annotated[int, Field(ge=1, le=10)] = 1
    response_format: Literal["url", "b64_json", "path"] = "url"
    format: Literal["png", "webp", "jpeg", "safetensors", "pt"] = "png"
    quality: Literal["standard", "hd", "auto", "low", "medium", "high"] | None = None
    style: Literal["vivid", "natural"] | None = None
    user: str | None = None

    def params(self, checkpoint: Checkpoint) -> VisualGenParams:
        return VisualGenParams(**self.shared("image", "/v1/videos/sync"))

    def warnings(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().warnings(checkpoint)
        yield from (
            f"{name} has no effect on {checkpoint.family.name}" for name in ("quality", "style") if getattr(self, name)
        )


class VideoBody(Body):
    ENCODINGS: ClassVar[tuple[str, ...]] = (JSON, MULTIPART)

    response_format: Literal["file", "path"] = "file"
    format: Literal["auto", "mp4", "avi", "safetensors", "pt"] = "auto"
    num_frames: Annotated[int, Field(ge=1, le=7200)] | None = None
    seconds: Annotated[Positive, Field(le=60)] | None = None
    fps: FrameRate | None = None
    frame_rate: FrameRate | None = None
    image_reference: References = []
    video_reference: References = []
    audio_reference: References = []
    input_reference: str | MediaRef | None = None
    sound_duration: Positive | None = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.fps and self.frame_rate and self.fps != self.frame_rate:
            raise ValueError(f"fps and frame_rate are one field, but they differ ({self.fps} and {self.frame_rate})")
        return self

    def params(self, checkpoint: Checkpoint) -> VisualGenParams:
        rate, frames, images = self.fps or self.frame_rate, self.num_frames, self.image_reference
        if frames is None and self.seconds:
            frames = int(self.seconds * (rate or checkpoint.profile.video.frame_rate))
            if frames < 1:
                raise RequestError(f"Derived frame count is 0: {self.seconds} seconds is less than one frame")
        if (untyped := self.input_reference) and not images:
            images = [MediaRef(untyped, "base64") if isinstance(untyped, str) else untyped]
        return VisualGenParams(
            **self.shared("video", "/v1/images/generations"),
            num_frames=frames,
            frame_rate=rate,
            image_reference=images,
            video_reference=self.video_reference,
            audio_reference=self.audio_reference,
        )

    def warnings(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().warnings(checkpoint)
        if self.sound_duration:
            yield "sound_duration has no effect, as no sound is made"
        if self.input_reference and self.image_reference:
            yield "input_reference has no effect beside image_reference"
        rate = self.fps or self.frame_rate or checkpoint.profile.video.frame_rate
        if self.seconds and self.num_frames and abs(self.seconds * rate - self.num_frames) >= 1 and self.num_frames > 1:
            yield "seconds has no effect beside num_frames"


B = TypeVar("B", bound=Body)


def validate(kind: type[B], sent: dict[str, Any]) -> B:
    """Null means absent, but an unknown field is unknown even then."""
    fields = translate(sent)
    if kind is ImageBody and "extra_args" in sent:  # scripts for vLLM-Omni read b64_json without asking for it
        fields.setdefault("response_format", "b64_json")
    try:
        return kind.model_validate({k: v for k, v in fields.items() if v is not None or k not in kind.model_fields})
    except ValidationError as error:
        lines = []
        for problem in error.errors()[:10]:
            name, text = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                hint = "; it belongs in extra_params" if name in SPECS else suggest(name, kind.model_fields)
                lines.append(f"Unknown request field {quote(name)}{hint} (model-specific settings go in extra_params)")
            else:
                lines.append(f"{name}: {text}" if name else text)
        raise RequestError("; ".join(lines), status=422) from None
