"""Makes a long clip on a server that makes only one chunk for each request, as trtllm-serve does.

Each chunk comes back as tensors, without loss, and goes to a temporary file. So memory holds one chunk at a time.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from visualgen.client.bodies import Body
from visualgen.client.jobs import MAX_OUTAGE_SECONDS, MAX_POLL_SECONDS, OnProgress, make_clip
from visualgen.client.receipts import Notes, own_receipt
from visualgen.client.results import Clip
from visualgen.client.transport import Transport
from visualgen.errors import GenerationError, ServerError
from visualgen.media.formats import encode
from visualgen.request.modes import Chunks
from visualgen.request.receipt import SeamRecord
from visualgen.request.seams import NEIGHBOURS, crossfade, measure_seam, seam_warnings

SEEDS = 1 << 63


class Spool:
    """The frames and the sound of a clip, in files to which each chunk is added. It is read as `Frames` are."""

    def __init__(self, folder: Path) -> None:
        self._frames_path = folder / "frames"
        self._sound_path = folder / "sound"
        self._last_sound: np.ndarray | None = None  # the next chunk still has to fade in over its end
        self._samples = 0  # that are in the file
        self.shape: tuple[int, ...] = (0, 0, 0, 3)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        size = int(np.prod(self.shape[1:]))
        offset = range(len(self))[index] * size
        return np.fromfile(self._frames_path, np.uint8, size, offset=offset).reshape(self.shape[1:])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def last(self, count: int) -> np.ndarray:
        return np.stack([self[index] for index in range(len(self))[-count:]])

    def add_frames(self, frames: np.ndarray) -> None:
        if len(self) and frames.shape[1:] != self.shape[1:]:
            raise GenerationError(f"the server made a chunk of the shape {frames.shape[1:]} after {self.shape[1:]}")
        with self._frames_path.open("ab") as file:
            frames.tofile(file)
        self.shape = (len(self) + len(frames), *frames.shape[1:])

    def add_sound(self, audio: np.ndarray, start: int) -> None:
        """Add a chunk's sound, which begins at the sample `start` of the whole clip."""
        if self._last_sound is not None:
            audio = crossfade(self._write_sound(self._last_sound, start), audio)
        self._last_sound = audio

    def finish_sound(self, samples: int) -> np.ndarray | None:
        """Return the whole sound, which stays on disk, or None if there is none."""
        if self._last_sound is None:
            return None
        self._write_sound(self._last_sound, samples)
        return np.memmap(self._sound_path, np.float32, "r", shape=(samples, len(self._last_sound))).T

    def _write_sound(self, audio: np.ndarray, until: int) -> np.ndarray:
        """Write the sound up to the sample `until` of the whole clip, and return what is left of it."""
        count = until - self._samples
        missing = max(count - audio.shape[1], 0)  # a chunk's sound may be a sample short of its frames
        with self._sound_path.open("ab") as file:
            np.pad(audio[:, :count], ((0, 0), (0, missing))).astype(np.float32).T.tofile(file)
        self._samples = until
        return audio[:, count:]


@dataclass(frozen=True)
class LoopProgress:
    """What `on_progress` gets in place of a job. There is none to refresh or cancel: interrupt the call instead."""

    status: str
    progress: int
    chunks: dict[str, int]
    id: None = None
    error: None = None


@dataclass(frozen=True)
class ChunkRequest:
    """What one chunk asks of the server, and which of its frames are wanted."""

    body: Body
    start: int  # the frame of the whole clip that is the chunk's first


@dataclass(frozen=True)
class ChunkLoop:
    """A clip of `num_frames`, made in several requests that `next_request` builds from the frames so far."""

    transport: Transport
    body: Body  # the whole request, as the receipt shows it
    num_frames: int
    frame_rate: float
    chunks: Chunks
    next_request: Callable[[int, Spool], ChunkRequest]  # is also given the chunk's index

    def run(self, format: str, notes: Notes, on_progress: OnProgress | None = None) -> Clip:
        """Make the chunks in turn, and join them in one file."""
        started = time.monotonic()
        seams: list[SeamRecord] = []
        actions = []
        warnings = []
        sample_rate = 0
        with tempfile.TemporaryDirectory(prefix="visualgen-") as folder:
            spool = Spool(Path(folder))
            for index in range(self.chunks.count):
                self._report(on_progress, index)
                request = self.next_request(index, spool)
                chunk = self._make_chunk(request.body, index)
                known = len(spool) - request.start  # the frames that it shares with earlier chunks
                wanted = min(self.chunks.frames, self.num_frames - request.start)
                check_chunk(chunk, wanted, request.body)
                new_frames = chunk.frames[known:wanted]
                if index:
                    seams.append(measure_seam(spool.last(NEIGHBOURS), new_frames, len(spool)))
                spool.add_frames(new_frames)
                if chunk.actions is not None:
                    actions.append(chunk.actions[max(known - 1, 0) : wanted - 1])
                if chunk.audio is not None and chunk.sample_rate:
                    sample_rate = chunk.sample_rate
                    spool.add_sound(chunk.audio, self._sample_at(request.start, sample_rate))
                warnings += chunk.receipt["warnings"]
                del chunk, new_frames  # before the next one arrives
            audio = spool.finish_sound(self._sample_at(self.num_frames, sample_rate))
            action = np.concatenate(actions) if actions else None
            data = encode(spool, format, self.frame_rate, audio=audio, sample_rate=sample_rate, action=action)
        self._report(on_progress, self.chunks.count)
        receipt = self._receipt(seams, warnings, time.monotonic() - started)
        return Clip(data, format, notes.added_to(receipt))

    def _make_chunk(self, body: Body, index: int) -> Clip:
        """Ask for a chunk, with its own seed. Once there is work to lose, wait for a server that has gone."""
        seed = (self.body["seed"] + index) % SEEDS if index else self.body["seed"]
        body = body | {"seed": seed, "format": "safetensors"}
        deadline = None
        while True:
            try:
                return make_clip(self.transport, body)
            except ServerError:
                deadline = deadline or time.monotonic() + MAX_OUTAGE_SECONDS
                if index == 0 or time.monotonic() > deadline:
                    raise
                time.sleep(MAX_POLL_SECONDS)

    def _sample_at(self, frame: int, sample_rate: int) -> int:
        return round(frame / self.frame_rate * sample_rate)

    def _report(self, on_progress: OnProgress | None, done: int) -> None:
        if on_progress:
            total = self.chunks.count
            status = "completed" if done == total else "in_progress"
            on_progress(LoopProgress(status, 100 * done // total, {"done": done, "total": total}))

    def _receipt(self, seams: list[SeamRecord], warnings: list[str], seconds: float) -> dict[str, Any]:
        receipt = own_receipt(self.body, seconds)
        receipt["request"] |= {"num_frames": self.num_frames, "fps": self.frame_rate, "chunks": vars(self.chunks)}
        receipt["seams"] = [seam.model_dump() for seam in seams] or None
        receipt["warnings"] = [*warnings, *seam_warnings(seams)]
        return receipt


def check_chunk(chunk: Clip, frames: int, body: Body) -> None:
    """Refuse a reply that lacks some of what was asked for, since joining it would shift all that follows."""
    extras = body["extra_params"]
    if len(chunk.frames) < frames:
        raise GenerationError(f"the server made {len(chunk.frames)} frames of a chunk of {frames}")
    if extras.get("action_mode") and (chunk.actions is None or len(chunk.actions) < frames - 1):
        raise GenerationError(f"the server did not send the {frames - 1} actions of a chunk")
    if extras.get("enable_audio") and chunk.audio is None:
        raise GenerationError("the server sent a chunk without its sound")
