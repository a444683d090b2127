"""A clip of several chunks, gathered on disk: memory does not follow its length, and a run can be taken up again.

    frames.bin            uint8 (T, H, W, 3), raw
    sound.bin             float32 (samples, channels), raw
    actions.bin           float32 (steps, width), raw
    progress.safetensors  what the next chunk starts from; its metadata is a `Progress`

A chunk counts once the progress names it. Whatever a crash has left beyond that in the other files is cut off.
"""

import errno
import hashlib
import logging
import math
import os
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from visualgen.checkpoint.reader import Checkpoint
from visualgen.engine.chunks import add_receipt
from visualgen.errors import DiskError
from visualgen.files import write_atomically
from visualgen.media.on_disk import FramesOnDisk, SoundOnDisk
from visualgen.models.outputs import Outputs
from visualgen.request.chunk import Carry, Chunk
from visualgen.request.plan import Plan
from visualgen.request.progress import PROGRESS_FILE, Progress
from visualgen.request.receipt import Receipt, embedded_form, start_receipt
from visualgen.request.seams import NEIGHBOURS, crossfade, measure_seam

log = logging.getLogger(__name__)

DTYPES = {"frames": torch.uint8, "sound": torch.float32, "actions": torch.float32}  # by the name of the file


def identify(plan: Plan, checkpoint: Checkpoint, fingerprint: str) -> str:
    receipt = start_receipt(plan, checkpoint, fingerprint)
    receipt.warnings = []  # a restarted server may add one
    return hashlib.sha256(embedded_form(receipt.to_json()).encode()).hexdigest()


class LongClip:
    def __init__(self, folder: Path, plan: Plan, checkpoint: Checkpoint, fingerprint: str) -> None:
        self.folder = folder
        self.plan = plan
        self.progress = Progress(request=identify(plan, checkpoint, fingerprint))
        self.arrays: dict[str, np.ndarray] = {}  # the carry, and the sound that waits to be faded out
        folder.mkdir(parents=True, exist_ok=True)
        self.take_up()
        self.check_disk()

    @property
    def chunks_done(self) -> int:
        return self.progress.chunks_done

    @property
    def carry(self) -> Carry | None:
        if not self.chunks_done:
            return None
        return Carry(self.arrays["frames"], self.arrays["noise_state"])

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.bin"

    def recorded_bytes(self, progress: Progress, name: str) -> int:
        return math.prod(progress.shapes.get(name, (0,))) * DTYPES[name].itemsize

    def take_up(self) -> None:
        """Go on from an earlier run's chunks, if they are whole and are this request's."""
        try:
            with safe_open(self.folder / PROGRESS_FILE, "np") as file:
                found = Progress.model_validate_json(file.metadata()["progress"])
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            is_whole = all(self.path(name).stat().st_size >= self.recorded_bytes(found, name) for name in found.shapes)
        except (OSError, SafetensorError, ValueError):
            is_whole = False
        if is_whole and found.request == self.progress.request:
            log.info("Going on after chunk %d of %d", found.chunks_done, self.plan.chunk_count)
            self.progress = found
            self.arrays = arrays
        else:
            (self.folder / PROGRESS_FILE).unlink(missing_ok=True)
        for name in DTYPES:
            if name in self.progress.shapes:
                os.truncate(self.path(name), self.recorded_bytes(self.progress, name))
            else:  # not truncated, as an earlier result may still map it
                self.path(name).unlink(missing_ok=True)

    def check_disk(self) -> None:
        plan = self.plan
        needed = plan.raw_bytes - sum(self.recorded_bytes(self.progress, name) for name in DTYPES)
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise DiskError(
                f"the frames of {plan.shape} need {needed / 1e9:.1f} GB of disk until they are encoded, and "
                f"{self.folder.parent} has {free / 1e9:.1f} GB free: ask for less, or free some space"
            )

    def check_whole(self) -> None:
        """Raise if a file has lost earlier chunks. Mapping it would fill in their place with zeros."""
        for name in self.progress.shapes:
            path = self.path(name)
            if not path.exists() or path.stat().st_size != self.recorded_bytes(self.progress, name):
                raise DiskError(f"the clip's finished chunks were removed or changed ({path.name}): ask for it again")

    def add(self, chunk: Chunk, outputs: Outputs, receipt: Receipt) -> None:
        """Keep a finished chunk. Once this returns, it survives a crash."""
        self.check_whole()
        progress = self.progress
        frames = outputs.video.numpy()
        if progress.receipt is None:
            progress.receipt = receipt
        else:
            add_receipt(progress.receipt, receipt)
            self.note_seam(progress.receipt, frames)
        if outputs.carry:
            self.arrays |= {name: tensor.numpy() for name, tensor in outputs.carry._asdict().items()}
        try:
            self.append("frames", frames)
            if outputs.action is not None:
                self.append("actions", outputs.action.numpy())
            if outputs.audio is not None and outputs.sample_rate:
                progress.sample_rate = outputs.sample_rate
                self.append("sound", self.join_sound(chunk, outputs.audio.numpy(), outputs.sample_rate).T)
            progress.chunks_done += 1
            saved = safetensors.numpy.save(self.arrays, {"progress": progress.model_dump_json()})
            write_atomically(self.folder / PROGRESS_FILE, saved)
        except OSError as error:
            advice = ": free some space" if error.errno == errno.ENOSPC else ""
            raise DiskError(f"chunk {chunk.index + 1} could not be kept ({error.strerror}){advice}") from None

    def append(self, name: str, array: np.ndarray) -> None:
        with self.path(name).open("ab") as file:
            file.write(np.ascontiguousarray(array).data)
            file.flush()
            os.fsync(file.fileno())
        held, *_ = self.progress.shapes.get(name, (0,))
        self.progress.shapes[name] = (held + len(array), *array.shape[1:])

    def note_seam(self, receipt: Receipt, frames: np.ndarray) -> None:
        """Measure the seam before these frames, in the result alone if hints stand beside it."""
        earlier = FramesOnDisk(self.path("frames"), self.progress.shapes["frames"])
        before = earlier.last(NEIGHBOURS)
        result = slice(-self.plan.width, None)
        seam = measure_seam(before[:, :, result], frames[:, :, result], frame=len(earlier))
        receipt.seams = [*(receipt.seams or []), seam]

    def join_sound(self, chunk: Chunk, audio: np.ndarray, sample_rate: int) -> np.ndarray:
        """Fade a chunk's sound in, and return it up to the start of the next chunk. The rest waits for that one."""
        if chunk.index > 0:
            audio = crossfade(self.arrays["sound"], audio)
        if chunk.carried is None:
            return audio
        assert self.plan.chunks
        held, *_ = self.progress.shapes.get("sound", (0,))
        length = round(self.plan.chunks.start(chunk.index + 1) / self.plan.frame_rate * sample_rate) - held
        audio = np.pad(audio, ((0, 0), (0, max(length - audio.shape[1], 0))))  # rounding can leave it a sample short
        self.arrays["sound"] = np.ascontiguousarray(audio[:, length:])
        return audio[:, :length]

    def mapped(self, name: str) -> Tensor | None:
        """Map a raw file as a tensor, whose pages are read only when they are used."""
        shape = self.progress.shapes.get(name)
        if shape is None:
            return None
        return torch.from_file(str(self.path(name)), shared=True, size=math.prod(shape), dtype=DTYPES[name]).view(shape)

    def outputs(self) -> Outputs:
        self.check_whole()
        video = self.mapped("frames")
        sound = self.mapped("sound")
        assert video is not None
        return Outputs(
            video,
            audio=None if sound is None else sound.T,
            action=self.mapped("actions"),
            sample_rate=self.progress.sample_rate,
            frames_on_disk=FramesOnDisk(self.path("frames"), tuple(video.shape)),
            sound_on_disk=None if sound is None else SoundOnDisk(self.path("sound"), tuple(sound.T.shape)),
        )

    def receipt(self) -> Receipt:
        assert self.progress.receipt
        return self.progress.receipt
