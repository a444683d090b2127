"""Makes a long clip on a server that makes only one chunk for each request, as trtllm-serve does.

Each chunk comes back as tensors, so that the whole clip is compressed only once.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from visualgen.client.bodies import Body
from visualgen.client.jobs import MAX_POLL_SECONDS, OnProgress, make_clip
from visualgen.client.receipts import Notes, own_receipt
from visualgen.client.results import Clip
from visualgen.client.retries import MAX_OUTAGE_SECONDS
from visualgen.client.spool import Spool
from visualgen.client.transport import Transport
from visualgen.errors import GenerationError, ServerError, VisualGenError
from visualgen.request.modes import Chunks
from visualgen.request.receipt import ReceiptJson
from visualgen.request.seams import seam_warnings

SEEDS = 1 << 63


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
        """Make the chunks in turn, and join them in one file. If one fails, save those before it, and say where."""
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="visualgen-") as folder:
            spool = Spool(Path(folder), self.frame_rate)
            for index in range(self.chunks.count):
                self._report(on_progress, index)
                try:
                    self._add_chunk(spool, index)
                except VisualGenError as error:
                    if index:
                        error.add_note(f"Chunk {index + 1} of {self.chunks.count} failed. {rescue(spool, format)}")
                    raise
            data = spool.finish(format)
        self._report(on_progress, self.chunks.count)
        return Clip(data, format, notes.added_to(self._receipt(spool, time.monotonic() - started)))

    def _add_chunk(self, spool: Spool, index: int) -> None:
        request = self.next_request(index, spool)
        chunk = self._make_chunk(request.body, index)
        length = min(self.chunks.frames, self.num_frames - request.start)
        check_chunk(chunk, length, request.body)
        spool.add(chunk, request.start, length)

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

    def _report(self, on_progress: OnProgress | None, done: int) -> None:
        if on_progress:
            total = self.chunks.count
            status = "completed" if done == total else "in_progress"
            on_progress(LoopProgress(status, 100 * done // total, {"done": done, "total": total}))

    def _receipt(self, spool: Spool, seconds: float) -> ReceiptJson:
        _, height, width, _ = spool.shape
        receipt = own_receipt(self.body, seconds)
        receipt["request"] |= {"width": width, "height": height, "num_frames": self.num_frames, "fps": self.frame_rate}
        receipt["request"]["chunks"] = asdict(self.chunks)
        receipt["seams"] = [seam.model_dump() for seam in spool.seams] or None
        receipt["warnings"] = list(seam_warnings(spool.seams))
        return receipt


def rescue(spool: Spool, format: str) -> str:
    """Save the clip so far in a file that stays, and return a sentence that names it."""
    with tempfile.NamedTemporaryFile(prefix="visualgen-unfinished-", suffix=f".{format}", delete=False) as file:
        file.write(spool.finish(format))
    units = ", with any actions in the model's units" if format == "safetensors" else ""
    return f"The {len(spool)} frames before it are saved as {file.name}{units}"


def check_chunk(chunk: Clip, frames: int, body: Body) -> None:
    """Refuse a reply that lacks some of what was asked for, since joining it would shift all that follows."""
    extras = body["extra_params"]
    if len(chunk.frames) < frames:
        raise GenerationError(f"the server made {len(chunk.frames)} frames of a chunk of {frames}")
    if extras.get("action_mode") and (chunk.actions is None or len(chunk.actions) < frames - 1):
        raise GenerationError(f"the server did not send the {frames - 1} actions of a chunk")
    if extras.get("enable_audio") and chunk.audio is None:
        raise GenerationError("the server sent a chunk without its sound")
