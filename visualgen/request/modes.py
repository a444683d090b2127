"""The parts of a `Plan` that only some modes have. docs/guides/modes.md introduces the modes."""

import math
from dataclasses import dataclass
from typing import Literal

from visualgen.media.clips import InputClip

HINT_KINDS = ("edge", "blur", "depth", "seg", "wsm")  # in the order in which the model is given them
COMPUTED_HINTS = {"edge": "preset_edge_threshold", "blur": "preset_blur_strength"}  # with the key of each one's preset
FRAMES_PER_LATENT = 4  # in every published Cosmos3; for the client, which has no checkpoint to ask

ActionMode = Literal["policy", "forward_dynamics", "inverse_dynamics"]
Row = tuple[float, ...]


@dataclass(frozen=True)
class Chunks:
    """How a clip is made in parts. Each but the first opens with the last `overlap` frames of the one before."""

    frames: int  # in each chunk, the overlap included
    overlap: int
    count: int

    @classmethod
    def covering(cls, num_frames: int, frames: int, overlap: int) -> "Chunks":
        """Count the chunks of that length that a clip of `num_frames` needs."""
        if num_frames <= frames:
            return cls(frames, overlap, count=1)
        return cls(frames, overlap, count=1 + math.ceil((num_frames - frames) / (frames - overlap)))

    def start(self, index: int) -> int:
        """Return the frame of the whole clip at which a chunk begins."""
        return index * (self.frames - self.overlap)


@dataclass(frozen=True)
class Continuation:
    """The output opens with frames of the plan's video."""

    latent_indexes: tuple[int, ...]  # the output's latent frames that are given
    keep: Literal["first", "last"]  # the end of the video that they come from

    def source_frames(self, frames_per_latent: int) -> int:
        """Count the video's frames that are read."""
        return max(self.latent_indexes) * frames_per_latent + 1


@dataclass(frozen=True)
class Hint:
    """A control video, which the output follows."""

    kind: str
    clip: InputClip | None  # None if it is computed from the plan's video
    preset: str | None  # for one that is computed


@dataclass(frozen=True)
class Transfer:
    hints: tuple[Hint, ...]
    control_guidance: float
    control_guidance_interval: tuple[float, float]  # the timesteps at which it applies
    first_frames: int  # of the plan's video, with which the output opens
    show_hints: bool  # to the left of the result
    show_input: bool
    share_positions: bool  # the hints lie on the target; otherwise they come before it in time
    emphasize: bool  # the prompt has gained a sentence that names the hints


@dataclass(frozen=True)
class Actions:
    """Action i leads from frame i to frame i + 1. All values are in the model's own space."""

    mode: ActionMode
    domain_name: str | None  # None for an id that has no name
    domain_id: int
    width: int  # values in one action
    chunk_size: int  # actions in one chunk
    fps: float  # by which the actions are placed in time
    given: tuple[Row, ...] | None  # for forward dynamics
    state: Row | None  # for a policy that is told the robot's state
    picture: tuple[int, int]  # the width and height that the input is shrunk to
    canvas: tuple[int, int]  # and those that it is then padded to
    stride: int  # inverse dynamics reads every frame of the video whose number this divides
    view_point: str | None  # with one, a plain prompt has been wrapped in the caption of training
