"""The stored form of the parts of a plan that only some modes have. storage_format.py gives the rules for changes."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from visualgen.media.clips import InputClip
from visualgen.request.modes import Actions, Chunks, Continuation, Hint, Transfer

CLIP_SUFFIX = ".clip"

# A job's inputs, by name. Each is kept in a file of that name: an array as .npy, and a clip's bytes as they came.
JobMedia = dict[str, np.ndarray | bytes]
ReadMedia = Callable[[str], Any]  # gives one of them


class StoredDocument(BaseModel):
    # A field from a later release may change the clip, so it must not be dropped in silence.
    model_config = ConfigDict(extra="forbid", frozen=True)

    def to_text(self) -> str:
        """Write JSON in ASCII, so that no text of a user's can fail to encode."""
        return json.dumps(self.model_dump())


class StoredClip(StoredDocument):
    media: str  # the name of its file among the job's media
    sha256: str
    size: tuple[int, int]
    num_frames: int
    frame_rate: float | None
    conversions: tuple[str, ...]

    @classmethod
    def dump(cls, clip: InputClip, name: str, media: JobMedia) -> Self:
        """Describe a clip, and add its file to `media`."""
        media[name + CLIP_SUFFIX] = clip.data
        return cls(
            media=name + CLIP_SUFFIX,
            sha256=clip.sha256,
            size=clip.size,
            num_frames=clip.num_frames,
            frame_rate=clip.frame_rate,
            conversions=clip.conversions,
        )

    def load(self, read_media: ReadMedia) -> InputClip:
        """Read the clip back. Raises ValueError if its file has changed, as a decoder may hide that."""
        data = read_media(self.media)
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise ValueError(f"{self.media} is not the file that was sent")
        return InputClip(
            data=data,
            sha256=self.sha256,
            size=self.size,
            num_frames=self.num_frames,
            frame_rate=self.frame_rate,
            conversions=self.conversions,
        )


class StoredChunks(StoredDocument):
    frames: int
    overlap: int
    count: int

    @classmethod
    def dump(cls, chunks: Chunks) -> Self:
        return cls(frames=chunks.frames, overlap=chunks.overlap, count=chunks.count)

    def load(self) -> Chunks:
        return Chunks(frames=self.frames, overlap=self.overlap, count=self.count)


class StoredContinuation(StoredDocument):
    latent_indexes: tuple[int, ...]
    keep: Literal["first", "last"]

    @classmethod
    def dump(cls, continuation: Continuation) -> Self:
        return cls(latent_indexes=continuation.latent_indexes, keep=continuation.keep)

    def load(self) -> Continuation:
        return Continuation(latent_indexes=self.latent_indexes, keep=self.keep)


class StoredHint(StoredDocument):
    kind: str
    clip: StoredClip | None
    preset: str | None

    @classmethod
    def dump(cls, hint: Hint, media: JobMedia) -> Self:
        clip = StoredClip.dump(hint.clip, hint.kind, media) if hint.clip else None
        return cls(kind=hint.kind, clip=clip, preset=hint.preset)

    def load(self, read_media: ReadMedia) -> Hint:
        clip = self.clip.load(read_media) if self.clip else None
        return Hint(kind=self.kind, clip=clip, preset=self.preset)


class StoredTransfer(StoredDocument):
    hints: tuple[StoredHint, ...]
    control_guidance: float
    control_guidance_interval: tuple[int | float, int | float]
    first_frames: int
    show_hints: bool
    show_input: bool
    share_positions: bool
    emphasize: bool

    @classmethod
    def dump(cls, transfer: Transfer, media: JobMedia) -> Self:
        return cls(
            hints=tuple(StoredHint.dump(hint, media) for hint in transfer.hints),
            control_guidance=transfer.control_guidance,
            control_guidance_interval=transfer.control_guidance_interval,
            first_frames=transfer.first_frames,
            show_hints=transfer.show_hints,
            show_input=transfer.show_input,
            share_positions=transfer.share_positions,
            emphasize=transfer.emphasize,
        )

    def load(self, read_media: ReadMedia) -> Transfer:
        return Transfer(
            hints=tuple(hint.load(read_media) for hint in self.hints),
            control_guidance=self.control_guidance,
            control_guidance_interval=self.control_guidance_interval,
            first_frames=self.first_frames,
            show_hints=self.show_hints,
            show_input=self.show_input,
            share_positions=self.share_positions,
            emphasize=self.emphasize,
        )


class StoredActions(StoredDocument):
    mode: Literal["policy", "forward_dynamics", "inverse_dynamics"]
    domain_name: str | None
    domain_id: int
    width: int
    chunk_size: int
    fps: float
    given: str | None  # the name of the rows among the job's media: float64 (steps, width)
    state: tuple[float, ...] | None
    picture: tuple[int, int]
    canvas: tuple[int, int]
    stride: int
    view_point: str | None

    @classmethod
    def dump(cls, actions: Actions, media: JobMedia) -> Self:
        """Describe the actions, and add any given rows to `media`."""
        given = None
        if actions.given is not None:
            given = "actions"
            media[given] = np.array(actions.given, np.float64)
        return cls(
            mode=actions.mode,
            domain_name=actions.domain_name,
            domain_id=actions.domain_id,
            width=actions.width,
            chunk_size=actions.chunk_size,
            fps=actions.fps,
            given=given,
            state=actions.state,
            picture=actions.picture,
            canvas=actions.canvas,
            stride=actions.stride,
            view_point=actions.view_point,
        )

    def load(self, read_media: ReadMedia) -> Actions:
        """Put the actions together again, with their given rows."""
        given = None
        if self.given:
            given = tuple(tuple(row) for row in read_media(self.given).tolist())
        return Actions(
            mode=self.mode,
            domain_name=self.domain_name,
            domain_id=self.domain_id,
            width=self.width,
            chunk_size=self.chunk_size,
            fps=self.fps,
            given=given,
            state=self.state,
            picture=self.picture,
            canvas=self.canvas,
            stride=self.stride,
            view_point=self.view_point,
        )
