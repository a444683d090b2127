"""Sets up a still or a clip from text, from an image, or as the continuation of a video."""

from collections.abc import Iterator

from visualgen.checkpoint.profile import Shape
from visualgen.media.clips import InputClip
from visualgen.request.modes import Chunks, Continuation
from visualgen.request.setups.common import (
    Setup,
    StatedRequest,
    clip_warnings,
    defaults_for_clip,
    even_chunk_length,
    plan_chunks,
    rate_for_clip,
    read_video,
    refuse,
    round_down_frames,
    size_for_clip,
)


def choose_chunks(request: StatedRequest, num_frames: int) -> Chunks | None:
    """Cut a clip into chunks, if the request asks for it. They overlap by two latent frames: one has no motion."""
    keys = request.keys
    if not keys.chunked:
        return None
    overlap = keys.num_conditional_frames
    if overlap is None:
        overlap = request.checkpoint.frames_per_latent + 1
    usual = request.defaults.shape.num_frames
    if not request.is_for_small_model:
        usual = even_chunk_length(num_frames, usual, overlap)
    return plan_chunks(request, num_frames, keys.num_video_frames_per_chunk or usual, overlap)


def set_up_plain(request: StatedRequest) -> Setup:
    """Set up a request that has only text, or an image too."""
    params = request.params
    usual = request.defaults.shape
    requested = 1 if request.extras.output_type == "image" else params.num_frames or usual.num_frames
    chunks = choose_chunks(request, requested)
    frames = requested if chunks else round_down_frames(requested, request.checkpoint)
    return Setup(
        shape=Shape(width=params.width or usual.width, height=params.height or usual.height, num_frames=frames),
        requested_frames=requested,
        frame_rate=params.frame_rate or request.defaults.frame_rate,
        defaults=request.defaults,
        chunks=chunks,
    )


def set_up_continuation(request: StatedRequest) -> Setup:
    """Read the video, and take from it the size and the rate that the request leaves open."""
    video = read_video(request.params)
    assert video
    indexes = sorted(set(request.keys.condition_video_latent_indexes or (0, 1)))
    continuation = Continuation(tuple(indexes), request.keys.condition_video_keep or "first")
    width, height = size_for_clip(request, video)
    requested = request.params.num_frames or request.defaults.shape.num_frames
    chunks = choose_chunks(request, requested)
    frames = requested if chunks else round_down_frames(requested, request.checkpoint)
    refuse(list(index_problems(continuation, min(chunks.frames, frames) if chunks else frames, request)))

    shape = Shape(width=width, height=height, num_frames=frames)
    frame_rate = rate_for_clip(request, video, request.defaults.frame_rate)
    warnings = list(clip_warnings("video", video, shape, frame_rate))
    warnings += opening_warnings(continuation, video, frames, request)
    return Setup(
        shape=shape,
        requested_frames=requested,
        frame_rate=frame_rate,
        defaults=defaults_for_clip(request),
        video=video,
        continuation=continuation,
        chunks=chunks,
        karras_off=True,
        system_prompt=None if request.is_for_small_model else True,
        warnings=tuple(warnings),
    )


def index_problems(continuation: Continuation, frames: int, request: StatedRequest) -> Iterator[str]:
    """Say why the given frames do not fit into a first chunk of that length."""
    step = request.checkpoint.frames_per_latent
    given = continuation.source_frames(step)
    if frames == 1:
        yield "video_reference needs num_frames above 1, as the output opens with the video's frames"
    elif given > frames:
        yield (
            f"extra_params.condition_video_latent_indexes: {max(continuation.latent_indexes)} is out of range, as "
            f"{frames} frames have {(frames - 1) // step + 1} latent frames. It needs {given} frames or more"
        )


def opening_warnings(
    continuation: Continuation, video: InputClip, frames: int, request: StatedRequest
) -> Iterator[str]:
    given = continuation.source_frames(request.checkpoint.frames_per_latent)
    if video.num_frames < given:
        yield f"the video has {video.num_frames} of the {given} frames that open the output: its last is repeated"
    elif video.num_frames > given and request.keys.condition_video_keep is None:
        yield (
            f"the output opens with the video's first {given} frames, and does not go on from its end: "
            "for that, set condition_video_keep to last"
        )
    if given == frames and continuation.latent_indexes == tuple(range(len(continuation.latent_indexes))):
        yield f"all {frames} frames are the video's own, so nothing new was made: raise num_frames"
