"""Joins a long clip's chunks in temporary files, so that memory holds only one of them at a time."""

from pathlib import Path

import numpy as np

from visualgen.client.results import Clip
from visualgen.errors import GenerationError
from visualgen.media.formats import encode
from visualgen.media.on_disk import FramesOnDisk, SoundOnDisk
from visualgen.request.receipt import SeamRecord
from visualgen.request.seams import NEIGHBOURS, crossfade, measure_seam


class Spool:
    """The clip so far."""

    def __init__(self, folder: Path, frame_rate: float) -> None:
        self.shape: tuple[int, ...] = (0, 0, 0, 3)
        self.seams: list[SeamRecord] = []
        self._frame_rate = frame_rate
        self._frames_path = folder / "frames"
        self._actions: list[np.ndarray] = []
        self._sound_path = folder / "sound"
        self._sample_rate = 0
        self._samples = 0  # that are in the file
        self._last_sound: np.ndarray | None = None  # the next chunk still has to fade in over its end

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def frames(self) -> FramesOnDisk:
        return FramesOnDisk(self._frames_path, self.shape)

    def add(self, chunk: Clip, start: int, length: int) -> None:
        """Add what is new in the first `length` frames of a chunk, which begins at the clip's frame `start`."""
        shared = len(self) - start
        self._add_frames(chunk.frames[shared:length])
        if chunk.actions is not None:
            self._actions.append(chunk.actions[max(shared - 1, 0) : length - 1])
        audio = chunk.audio
        if audio is not None and chunk.sample_rate:
            self._sample_rate = chunk.sample_rate
            if self._last_sound is not None:
                audio = crossfade(self._write_sound(self._last_sound, start), audio)
            self._last_sound = audio

    def finish(self, format: str) -> bytes:
        """Encode the clip. Nothing can be added afterwards."""
        audio = None
        if self._last_sound is not None:
            self._write_sound(self._last_sound, len(self))
            audio = SoundOnDisk(self._sound_path, (len(self._last_sound), self._samples))
        action = np.concatenate(self._actions) if self._actions else None
        return encode(self.frames, format, self._frame_rate, audio=audio, sample_rate=self._sample_rate, action=action)

    def _add_frames(self, frames: np.ndarray) -> None:
        if len(self):
            if frames.shape[1:] != self.shape[1:]:
                raise GenerationError(f"the server made frames of the shape {frames.shape[1:]} after {self.shape[1:]}")
            self.seams.append(measure_seam(self.frames.last(NEIGHBOURS), frames, len(self)))
        with self._frames_path.open("ab") as file:
            frames.tofile(file)
        self.shape = (len(self) + len(frames), *frames.shape[1:])

    def _write_sound(self, audio: np.ndarray, frame: int) -> np.ndarray:
        """Write sound until the clip's `frame` begins, and return what is left of it."""
        count = round(frame / self._frame_rate * self._sample_rate) - self._samples
        missing = max(count - audio.shape[1], 0)  # a chunk's sound may be a sample short of its frames
        with self._sound_path.open("ab") as file:
            np.pad(audio[:, :count], ((0, 0), (0, missing))).astype(np.float32).T.tofile(file)
        self._samples += count
        return audio[:, count:]
