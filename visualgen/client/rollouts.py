"""Runs the action modes: whole on our server, and a chunk at a time on trtllm-serve, which would cut them short."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from visualgen.client.bodies import Body, as_reference, image_bytes, with_extras
from visualgen.client.chunks import ChunkLoop, ChunkRequest
from visualgen.client.jobs import Waiting, make_clip, start_job
from visualgen.client.receipts import Notes
from visualgen.client.results import Clip, LongRollout
from visualgen.client.spool import Spool
from visualgen.client.transport import Transport
from visualgen.client.uploads import LOSSY
from visualgen.errors import GenerationError, RequestError
from visualgen.media.clips import InputClip, iter_frames
from visualgen.request.modes import Chunks
from visualgen.request.setups.common import rates_differ
from visualgen.request.units import ActionSpace

MP4 = "video/mp4"
FRAMES_AS_MP4 = (
    "the frames are too many for a tensor file, so they came as an MP4, which does not hold the actions: "
    "those are exact, and need saving apart"
)


@dataclass(frozen=True)
class ActionCall:
    """A request whose mode, domain and units are settled."""

    transport: Transport
    body: Body
    space: ActionSpace
    chunk_size: int
    frame_rate: float

    def adding(self, **extras: Any) -> "ActionCall":
        return replace(self, body=with_extras(self.body, **extras))

    def notes(self, source: InputClip | None = None) -> Notes:
        """Gather what the receipt must say besides the server's own words."""
        notes = Notes(source, self.space.warnings, self.space.record())
        if "view_point" in self.body["extra_params"] and not self.transport.facts.is_ours:
            return notes.warning("trtllm-serve ignores view_point: put the view into a JSON prompt")
        return notes

    def run_in_chunks(self, num_frames: int, notes: Notes, next_request: Callable[[int, Spool], ChunkRequest]) -> Clip:
        chunks = Chunks.covering(num_frames, self.chunk_size + 1, overlap=1)
        loop = ChunkLoop(self.transport, self.body, num_frames, self.frame_rate, chunks, next_request)
        return loop.run("safetensors", notes)

    def chunk_body(self, **extras: Any) -> Body:
        """Return the body for a chunk. It states the chunk's size and rate, so that no default can differ from ours."""
        body = {name: value for name, value in self.body.items() if name != "frame_rate"}
        all_extras = body["extra_params"] | {"action_chunk_size": self.chunk_size} | extras
        return body | {"fps": self.frame_rate, "extra_params": all_extras}


def run_whole(call: ActionCall, notes: Notes, **fields: Any) -> Clip:
    """Have our server make every chunk. If the frames are too many for tensors, take an MP4 and a job's actions."""
    body = call.adding(chunked=True).body | fields
    try:
        return make_clip(call.transport, body, notes)
    except RequestError as error:
        if f"Accept: {MP4}" not in str(error):  # only the server knows the frames' size, and it refuses before any work
            raise
    del body["format"]
    job = start_job(call.transport, body, notes.warning(FRAMES_AS_MP4), accept=MP4)
    clip = Waiting(wait=True, on_progress=None).finish(job)
    assert isinstance(clip, Clip)
    if job._action is None:
        raise GenerationError(f"the server's job {job.id} has no actions")
    return LongRollout(clip.data, clip.format, clip.receipt, np.array(job._action["data"], np.float32))


def going_on(body: Body, spool: Spool) -> Body:
    """Start a chunk from the last frame so far, if there is one."""
    return body | {"image_reference": as_reference(image_bytes(spool.frames[-1]))} if len(spool) else body


def play_in_chunks(call: ActionCall, rows: np.ndarray, notes: Notes) -> Clip:
    """Run forward dynamics. The last chunk is filled by repeating the last row, whose frames are then left out."""
    size = call.chunk_size
    repeats = -len(rows) % size
    filled = np.pad(rows, ((0, repeats), (0, 0)), "edge")
    if repeats:
        notes = notes.warning(
            f"{len(rows)} actions do not fill chunks of {size}, so the last was repeated {repeats} times. "
            "The frames of those repeats are left out"
        )

    def next_request(index: int, spool: Spool) -> ChunkRequest:
        start = index * size
        return ChunkRequest(going_on(call.chunk_body(action=filled[start : start + size].tolist()), spool), start)

    return call.run_in_chunks(len(rows) + 1, notes, next_request)


def roll_out(call: ActionCall, num_frames: int, notes: Notes) -> Clip:
    """Run a policy again and again on the last frame that it has predicted."""

    def next_request(index: int, spool: Spool) -> ChunkRequest:
        return ChunkRequest(going_on(call.chunk_body(), spool), index * call.chunk_size)

    return call.run_in_chunks(num_frames, notes, next_request)


def infer_in_chunks(call: ActionCall, source: InputClip, stride: int, notes: Notes) -> Clip:
    """Run inverse dynamics on every `stride`-th frame. The last chunk reaches back, so that it ends with the clip."""
    from visualgen.media.video import encode_for_upload  # PyAV is slow to import

    size = call.chunk_size
    steps = (source.num_frames - 1) // stride
    if source.frame_rate and rates_differ(source.frame_rate / stride, call.frame_rate):
        notes = notes.warning(
            f"the video has {source.frame_rate:.4g} frames a second, so each action spans "
            f"{stride / source.frame_rate:.3g} s, where the model expects {1 / call.frame_rate:.3g}"
        )

    def next_request(index: int, spool: Spool) -> ChunkRequest:
        start = min(index * size, steps - size)
        frames = islice(iter_frames(source, start * stride, (start + size) * stride + 1), 0, None, stride)
        video = encode_for_upload(frames, source.size, call.frame_rate, lossless=False)
        return ChunkRequest(call.chunk_body() | {"video_reference": video}, start)

    return call.run_in_chunks(steps + 1, replace(notes, conversions=(LOSSY,)), next_request)
