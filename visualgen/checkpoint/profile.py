"""A model's request defaults and limits: its family's table, or its own `visualgen.json`.

`Profile` is that file's schema, in format 1. Users keep such files, so a field is never renamed or removed, and a
new one needs a default.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, SerializerFunctionWrapHandler, model_serializer

NEWER_KEYS = ("trained_frame_rate", "trained_hints", "largest_action")  # than the first release


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Shape(Frozen):
    """An output's size in pixels, and its length. A still has one frame."""

    width: int
    height: int
    num_frames: int

    def __str__(self) -> str:
        unit = "frame" if self.num_frames == 1 else "frames"
        return f"{self.width}x{self.height} with {self.num_frames} {unit}"


class Defaults(Frozen):
    """What a request gets for whatever it leaves out."""

    shape: Shape
    num_inference_steps: int
    guidance_scale: float
    guidance_interval: tuple[float, float] = (0, 1000)  # the timesteps at which guidance applies
    flow_shift: float | None = None  # None takes the scheduler's own
    frame_rate: float = 24.0


class Profile(Frozen):
    format: Literal[1] = 1
    image: Defaults
    video: Defaults  # a family that makes no clips repeats `image`
    largest: Shape = Shape(width=4096, height=4096, num_frames=7200)
    # A small model says what it knows, so that receipts can warn beyond it. Empty means anything.
    trained_shapes: tuple[Shape, ...] = ()
    trained_frame_rate: PositiveFloat | None = None
    trained_hints: tuple[str, ...] = ()  # the kinds that it follows in a transfer, one at a time
    largest_action: PositiveFloat | None = None  # in either direction, and in the model's units
    vocabulary: dict[str, tuple[str, ...]] = {}
    least_round_trip_psnr: float | None = None  # a first frame that the VAE keeps less well gets a warning
    revision: str | None = None

    @model_serializer(mode="wrap")
    def leave_out_unused_newer_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Keep a file that needs none of them readable by the first release, which refuses unknown keys."""
        return {key: value for key, value in serialize(self).items() if value or key not in NEWER_KEYS}
