"""`Client.extend`: one job on our server, and a loop of continuations on trtllm-serve."""

from collections.abc import Iterator

from visualgen.checkpoint.profile import Shape
from visualgen.client.bodies import (
    Body,
    check_count,
    extras_of,
    refuse_fields,
    take_frame_rate,
    take_length,
    with_extras,
)
from visualgen.client.chunks import ChunkLoop, ChunkRequest
from visualgen.client.jobs import Job, Waiting, start_job
from visualgen.client.receipts import Notes
from visualgen.client.results import Clip
from visualgen.client.sources import ASSUMED_RATE, ClipLike, open_ending, own_frame_rate, with_own_size
from visualgen.client.spool import Spool
from visualgen.client.transport import Transport
from visualgen.client.uploads import pack
from visualgen.errors import RequestError, quote
from visualgen.media.clips import FALLBACK_RATE, MAX_CLIP_FRAMES, InputClip
from visualgen.request.mode_keys import OLDER_NAMES
from visualgen.request.modes import FRAMES_PER_LATENT, Chunks
from visualgen.request.setups.common import clip_warnings, even_chunk_length, round_up_frames

OPENING_FRAMES = 5  # two latent frames: one alone carries no motion
LONGEST_CHUNK = 121  # Edge's default length, and the shortest of any published checkpoint
INDEXES = "condition_video_latent_indexes"


def extend_clip(transport: Transport, clip: ClipLike, body: Body, waiting: Waiting) -> Clip | Job:
    """Upload the clip's last frames, and have the rest made in chunks."""
    refuse_fields(body, "extend", "image", "image_reference", "video_reference", "input_reference")
    body = body | {"extra_params": {OLDER_NAMES.get(key, key): value for key, value in extras_of(body).items()}}
    body = with_extras(body, condition_video_keep="last")
    opening = count_opening_frames(body)
    source = open_ending(clip, opening)
    known_rate = take_frame_rate(body) or own_frame_rate(source) or transport.facts.frame_rate
    frame_rate = known_rate or FALLBACK_RATE
    num_frames = take_length(body, frame_rate, opening)
    if num_frames is None:
        raise RequestError("extend needs to know for how long to go on: set seconds")
    if num_frames > MAX_CLIP_FRAMES:
        raise RequestError(f"that is {num_frames:,} frames, and the limit is {MAX_CLIP_FRAMES:,}")

    uploads = pack(transport, {"video": source}, frame_rate, start=-opening)
    notes = Notes(source, () if known_rate else (ASSUMED_RATE,)).sending(uploads)
    body = with_own_size(transport, body, source) | {"video_reference": uploads.files["video"], "fps": frame_rate}
    if transport.facts.is_ours:
        body = with_extras(body, chunked=True) | {"num_frames": num_frames}
        return waiting.finish(start_job(transport, body, notes))

    if not waiting.wait:
        raise RequestError("wait=False needs a visualgen server: on this one, the client makes the chunks itself")
    result = plan_loop(transport, body, num_frames, opening).run(final_format(body), notes, waiting.on_progress)
    result.receipt["warnings"] += source_warnings(source, opening, result.receipt["request"])
    return result


def count_opening_frames(body: Body) -> int:
    """Count the frames of the source that the output opens with."""
    indexes = extras_of(body).get(INDEXES)
    if indexes is None:
        return OPENING_FRAMES
    if not hasattr(indexes, "__len__") or len(indexes) == 0:
        raise RequestError(f"extra_params.{INDEXES} must be a list such as [0, 1] (got {quote(indexes)})")
    return FRAMES_PER_LATENT * max(check_count(f"each of {INDEXES}", index, least=0) for index in indexes) + 1


def final_format(body: Body) -> str:
    format = body.get("format", "auto")
    if format not in ("auto", "mp4", "avi", "safetensors"):
        raise RequestError(
            f"the client joins the chunks, so format must be mp4, avi or safetensors (got {quote(format)})"
        )
    return "mp4" if format == "auto" else format


def source_warnings(source: InputClip, opening: int, request: Body) -> Iterator[str]:
    """Give the warnings about a source that our server would, and trtllm-serve does not."""
    if source.num_frames < opening:
        yield f"the clip has {source.num_frames} of the {opening} opening frames, so its last is repeated"
    shape = Shape(width=request["width"], height=request["height"], num_frames=request["num_frames"])
    yield from clip_warnings("clip", source, shape, request["fps"])


def choose_chunks(num_frames: int, length: int | None, overlap: int, opening: int) -> Chunks:
    """Cut a clip into chunks. By default they are as few as can be, and of about one length."""
    if overlap != round_up_frames(overlap, FRAMES_PER_LATENT):
        raise RequestError(f"extra_params.num_conditional_frames must be 4k+1, such as 1 or 5 (got {overlap})")
    if max(overlap, opening) >= round_up_frames(length or LONGEST_CHUNK, FRAMES_PER_LATENT):
        raise RequestError(
            f"num_video_frames_per_chunk must be above the {max(overlap, opening)} frames that are given"
        )
    if length is None:
        length = max(even_chunk_length(num_frames, LONGEST_CHUNK, overlap), opening + 1, overlap + 1)
    return Chunks.covering(num_frames, round_up_frames(length, FRAMES_PER_LATENT), overlap)


def plan_loop(transport: Transport, body: Body, num_frames: int, opening: int) -> ChunkLoop:
    """Plan a continuation for each chunk, which goes on from the last frames of the one before."""
    extras = extras_of(body)
    extras.pop("chunked", None)  # trtllm-serve takes the next two only for a transfer, and this one not at all
    length = extras.pop("num_video_frames_per_chunk", None)
    if length is not None:
        length = check_count("extra_params.num_video_frames_per_chunk", length)
    overlap = check_count("extra_params.num_conditional_frames", extras.pop("num_conditional_frames", OPENING_FRAMES))
    chunks = choose_chunks(num_frames, length, overlap, opening)

    def next_request(index: int, spool: Spool) -> ChunkRequest:
        from visualgen.media.video import encode_for_upload  # PyAV is slow to import

        start = chunks.start(index)
        remaining = round_up_frames(num_frames - start, FRAMES_PER_LATENT)
        request = body | {"extra_params": extras, "num_frames": min(chunks.frames, remaining)}
        if index:
            _, height, width, _ = spool.shape
            request["video_reference"] = encode_for_upload(
                spool.frames.last(overlap), (width, height), body["fps"], lossless=False
            )
            request["extra_params"] = extras | {INDEXES: list(range(overlap // FRAMES_PER_LATENT + 1))}
        return ChunkRequest(request, start)

    return ChunkLoop(transport, body, num_frames, body["fps"], chunks, next_request)
