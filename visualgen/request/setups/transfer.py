"""Sets up a transfer: a new clip that follows control videos, or *hints*, such as the edges of another."""

from collections.abc import Iterator
from typing import NamedTuple

from visualgen.checkpoint.profile import Shape
from visualgen.media.clips import InputClip
from visualgen.media.hints import require_opencv
from visualgen.request.mode_keys import HintKeys
from visualgen.request.modes import COMPUTED_HINTS, Chunks, Hint, Transfer
from visualgen.request.setups.common import (
    Setup,
    StatedRequest,
    clip_warnings,
    defaults_for_clip,
    plan_chunks,
    rate_for_clip,
    read_clip,
    read_video,
    refuse,
    round_down_frames,
    size_for_clip,
)

USUAL_CHUNK_FRAMES = 93
USUAL_MAX_FRAMES = 5000


class HintDefaults(NamedTuple):
    guidance_scale: float | None = None  # None takes the model's own
    control_guidance: float = 1.0
    num_frames: int | None = None  # of the whole clip, and of a chunk
    frame_rate: float | None = None


# trtllm-serve's defaults for a hint that is the only one. Several together have none.
ALONE = {
    "edge": HintDefaults(3.0, 1.5),
    "blur": HintDefaults(3.0, 1.5),
    "depth": HintDefaults(3.0, 1.5),
    "seg": HintDefaults(3.0, 2.0),
    "wsm": HintDefaults(1.0, 3.0, num_frames=101, frame_rate=10.0),
}


def transfer_problems(request: StatedRequest) -> Iterator[str]:
    """Yield the conflicts that show before any clip is read."""
    keys = request.keys
    if not request.params.video_reference:
        for kind, hint in keys.hints.items():
            if hint.control is None:
                yield f"extra_params.{kind} is computed from the source: send video_reference, or a clip as its control"
        for key in ("num_first_chunk_conditional_frames", "show_input"):
            if getattr(keys, key):
                yield f"extra_params.{key} needs the source: send video_reference"
    weights = {1.0 if hint.control_weight is None else hint.control_weight for hint in keys.hints.values()}
    if len(weights) > 1 or 0 in weights:
        yield "control_weight: all hints share one attention, which has no weights, so they must be equal and above 0"
    if keys.chunked is False:
        yield "extra_params.chunked cannot be false in a transfer: raise num_video_frames_per_chunk to make one chunk"


def read_hint(kind: str, hint: HintKeys) -> Hint:
    if hint.control:
        return Hint(kind, read_clip(hint.control, f"extra_params.{kind}"), preset=None)
    require_opencv(kind)
    return Hint(kind, clip=None, preset=getattr(hint, COMPUTED_HINTS[kind]) or "medium")


def choose_chunks(request: StatedRequest, num_frames: int, preset: HintDefaults) -> Chunks:
    """Cut a transfer into chunks. Unlike in trtllm-serve, a short clip is not padded to the default chunk's length."""
    keys = request.keys
    if num_frames == 1:
        return Chunks(frames=1, overlap=0, count=1)
    if request.is_for_small_model:
        usual = request.defaults.shape.num_frames
    else:
        usual = min(preset.num_frames or USUAL_CHUNK_FRAMES, num_frames)
    overlap = 1 if keys.num_conditional_frames is None else keys.num_conditional_frames
    return plan_chunks(request, num_frames, keys.num_video_frames_per_chunk or usual, overlap)


def count_first_frames(request: StatedRequest, video: InputClip | None, chunks: Chunks) -> int:
    """Count the source's frames that the output opens with: those asked for, in whole latents."""
    asked = request.keys.num_first_chunk_conditional_frames
    if not asked or video is None:
        return 0
    most = min(video.num_frames, chunks.frames - 1)
    if asked > most:
        refuse(
            [
                f"extra_params.num_first_chunk_conditional_frames can be {most} at most (got {asked}), as the video "
                f"has {video.num_frames} frames and a chunk {chunks.frames}"
            ]
        )
    return round_down_frames(asked, request.checkpoint)


def set_up_transfer(request: StatedRequest) -> Setup:
    """Read the source and the supplied hints, and fill in the hints' defaults."""
    keys = request.keys
    video = read_video(request.params)
    hints = tuple(read_hint(kind, hint) for kind, hint in keys.hints.items())
    clips = [clip for hint in hints if (clip := hint.clip or video)]  # that each hint comes from
    preset = ALONE[hints[0].kind] if len(hints) == 1 else HintDefaults()

    longest = max(clip.num_frames for clip in clips)
    cap = request.params.num_frames or (longest if keys.chunked else preset.num_frames)
    frames = min(longest, cap or request.defaults.shape.num_frames, keys.max_frames or USUAL_MAX_FRAMES)
    chunks = choose_chunks(request, frames, preset)
    leading = video or clips[0]
    width, height = size_for_clip(request, leading)
    shape = Shape(width=width, height=height, num_frames=frames)
    timed = next((clip for clip in (leading, *clips) if clip.frame_rate), leading)  # an array has no rate
    if preset.frame_rate and not (keys.chunked and timed.frame_rate):
        frame_rate = request.params.frame_rate or preset.frame_rate
    else:
        frame_rate = rate_for_clip(request, timed, request.defaults.frame_rate)

    defaults = defaults_for_clip(request)
    if preset.guidance_scale and not (request.checkpoint.distilled or request.is_for_small_model):
        defaults = defaults.model_copy(update={"guidance_scale": preset.guidance_scale})
    transfer = Transfer(
        hints=hints,
        control_guidance=preset.control_guidance if keys.control_guidance is None else keys.control_guidance,
        control_guidance_interval=keys.control_guidance_interval or (0.0, 1000.0),
        first_frames=count_first_frames(request, video, chunks),
        show_hints=bool(keys.show_control_condition),
        show_input=bool(keys.show_input),
        share_positions=keys.share_vision_temporal_positions is not False,
        emphasize=keys.emphasize_control_in_prompt is not False,
    )
    warnings = list(input_warnings(transfer, video, shape, frame_rate))
    warnings += length_warnings(request, frames, longest)
    if keys.num_video_frames_per_chunk and chunks.frames > 2 * frames:
        warnings.append(f"the {frames} frames were padded to a chunk of {chunks.frames}, and cost as much as those")
    warnings += key_warnings(request, transfer)
    return Setup(
        shape=shape,
        requested_frames=frames,
        frame_rate=frame_rate,
        defaults=defaults,
        video=video,
        transfer=transfer,
        chunks=chunks,
        karras_off=True,
        system_prompt=False,
        warnings=tuple(warnings),
    )


def input_warnings(transfer: Transfer, video: InputClip | None, shape: Shape, frame_rate: float) -> Iterator[str]:
    """Warn of each clip that is cropped, played at another speed, or too short."""
    clips = {f"{hint.kind} hint": hint.clip for hint in transfer.hints if hint.clip}
    is_followed = len(clips) < len(transfer.hints)
    if video and (is_followed or transfer.show_input):
        clips["video"] = video
    elif video and transfer.first_frames:
        yield from clip_warnings("video", video, shape, frame_rate)
    if video and "video" not in clips and video.num_frames > shape.num_frames:
        yield f"the output has {shape.num_frames} of the video's {video.num_frames} frames, as only hints are followed"
    for name, clip in clips.items():
        yield from clip_warnings(name, clip, shape, frame_rate)
        if clip.num_frames < shape.num_frames:
            yield f"the {name} has {clip.num_frames} of {shape.num_frames} frames, so it plays backwards from there"


def length_warnings(request: StatedRequest, frames: int, longest: int) -> Iterator[str]:
    asked = request.params.num_frames
    if frames < longest and frames not in (asked, request.keys.max_frames):
        key = "max_frames" if frames == USUAL_MAX_FRAMES else "num_frames"
        yield f"only the first {frames} of {longest} frames were transferred: raise {key} for more"
    elif asked and frames < asked:
        reason = "the longest hint has no more" if frames == longest else "max_frames allows no more"
        yield f"num_frames was lowered from {asked} to {frames}, as {reason}"


def key_warnings(request: StatedRequest, transfer: Transfer) -> Iterator[str]:
    """Warn of each key that was changed or has no effect."""
    keys = request.keys
    for kind, hint in keys.hints.items():
        if hint.control and (hint.preset_edge_threshold or hint.preset_blur_strength):
            yield f"{COMPUTED_HINTS[kind]} has no effect, as the {kind} hint was supplied"
    if len(keys.hints) > 1 and any(hint.control_weight for hint in keys.hints.values()):
        yield "control_weight has no effect, as all hints share one attention"
    if keys.control_guidance_interval and transfer.control_guidance == 1:
        yield "control_guidance_interval has no effect, as control_guidance is 1.0"
    asked = keys.num_first_chunk_conditional_frames
    if asked and asked != transfer.first_frames:
        yield f"num_first_chunk_conditional_frames was lowered from {asked} to {transfer.first_frames}, whole latents"
