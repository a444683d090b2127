"""What a caller gets from a pipeline: a `Step` after each denoising step, and the `Outputs` at the end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from visualgen.errors import GenerationError
from visualgen.media.frames import Frames, Waveform
from visualgen.request.chunk import Carry


class Outputs(NamedTuple):
    """The decoded results of one request, on the CPU."""

    video: Tensor  # uint8 (frames, height, width, 3); an image is one frame
    audio: Tensor | None = None  # float32 (channels, samples)
    action: Tensor | None = None  # float32 (steps, channels)
    sample_rate: int | None = None
    carry: Carry | None = None  # of a chunk that another follows
    # A long clip's `video` and `audio` are mapped from files. These read those without keeping what they have read.
    frames_on_disk: Frames | None = None
    sound_on_disk: Waveform | None = None
    action_labels: dict[str, Any] | None = None  # the units and domain of `action`, once a caller has converted it

    @property
    def frames(self) -> Frames:
        """The video, for reading one frame after another."""
        return self.video.numpy() if self.frames_on_disk is None else self.frames_on_disk

    @property
    def waveform(self) -> Waveform | None:
        """Any sound, for reading one block after another."""
        if self.audio is None:
            return None
        return self.sound_on_disk or self.audio.numpy()


@dataclass(frozen=True)
class Step:
    """What `on_step` is given after each denoising step."""

    number: int  # from 1, through all chunks
    total: int
    sigma: float  # the noise level that the step started from
    preview: Callable[[], Tensor] = field(repr=False)  # decodes the estimate so far, as uint8 (T, H, W, 3)
    chunk: int = 1  # of a long clip, from 1
    chunks: int = 1


OnStep = Callable[[Step], object]


def refuse_nan(latents: Tensor, number: int, total: int) -> None:
    if not latents.isfinite().all():
        raise GenerationError(f"NaN or infinity in the latents at step {number} of {total}")
