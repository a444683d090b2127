"""A model's request defaults and limits: its family's table, or its own `visualgen.json`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Shape(Frozen):
    width: int
    height: int
    num_frames: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height} with {self.num_frames} frame{'s' * (self.num_frames != 1)}"


class Defaults(Frozen):
    shape: Shape
    num_inference_steps: int
    guidance_scale: float
    guidance_interval: tuple[float, float] = (0, 1000)  # the timesteps at which guidance applies
    flow_shift: float | None = None  # None takes the scheduler's own
    frame_rate: float = 24.0


class Profile(Frozen):
    format: Literal[1] = 1
    image: Defaults
    video: Defaults
    largest: Shape = Shape(width=4096, height=4096, num_frames=7200)
    # A small model says what it knows, so that receipts can warn beyond it. Empty means anything.
    trained_shapes: tuple[Shape, ...] = ()
    vocabulary: dict[str, tuple[str, ...]] = {}
    least_round_trip_psnr: float | None = None
    revision: str | None = None


COSMOS3 = Profile(
    image=Defaults(
        shape=Shape(width=1024, height=1024, num_frames=1),
        num_inference_steps=50,
        guidance_scale=7.0,
        guidance_interval=(400, 1000),
        flow_shift=3.0,
    ),
    video=Defaults(shape=Shape(width=1280, height=720, num_frames=189), num_inference_steps=35, guidance_scale=6.0),
)
COSMOS3_EDGE = Profile(
    image=Defaults(
        shape=Shape(width=640, height=640, num_frames=1), num_inference_steps=50, guidance_scale=4.0, flow_shift=3.0
    ),
    video=Defaults(
        shape=Shape(width=832, height=480, num_frames=121), num_inference_steps=50, guidance_scale=5.0, flow_shift=3.0
    ),
)
