"""A request with every default filled in and every conflict refused."""

from dataclasses import dataclass
from typing import Any

from visualgen.checkpoint.profile import Shape
from visualgen.media.images import InputImage


@dataclass(frozen=True)
class Plan:
    """All that the model needs to know of one request. Only `resolve` makes one from a user's input."""

    output_type: str
    prompt: str
    negative_prompt: str
    width: int
    height: int
    num_frames: int
    requested_frames: int  # before rounding down to what the VAE can make
    frame_rate: float
    num_inference_steps: int
    guidance_scale: float
    guidance_interval: tuple[float, float]  # the timesteps, from 0 to 1000, at which guidance applies
    flow_shift: float
    seed: int
    max_sequence_length: int
    use_duration_template: bool
    use_resolution_template: bool
    use_system_prompt: bool
    use_guardrails: bool
    prompt_text: str  # the prompts as the model reads them, with the templates applied
    negative_text: str
    image: InputImage | None  # the first frame
    warnings: tuple[str, ...]
    guardrail: tuple[dict[str, Any], ...] = ()  # the stages that it has passed
    guidance_scale_2: float | None = None  # of a second, low-noise transformer; None for a model with one
    text_rule: int = 1  # the version of the rule that made the two texts; a job that release 1 stored names none

    @property
    def shape(self) -> Shape:
        return Shape(width=self.width, height=self.height, num_frames=self.num_frames)

    @property
    def task(self) -> str:
        if self.image:
            return "image-to-video"
        return "text-to-video" if self.num_frames > 1 else "text-to-image"
