"""What all modes share: the request as it was stated, the set-up that each makes of it, and sizes and lengths."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from visualgen.checkpoint.profile import Defaults, Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import RequestError
from visualgen.media.clips import InputClip, open_clip
from visualgen.media.images import InputImage, cover_crop
from visualgen.request.extras import Extras
from visualgen.request.mode_keys import ModeKeys
from visualgen.request.modes import Actions, Chunks, Continuation, Transfer
from visualgen.request.params import MediaRef, VisualGenParams, as_list, read_clip_reference

MIN_FRAME_RATE = 0.1
MAX_FRAME_RATE = 120
NOTABLE_CROP = 0.05  # losing more than this share of an input gets a warning
NOTABLE_RATE_CHANGE = 0.02  # so 29.97 frames a second may pass for 30
VIDEO_FLOW_SHIFT = 10.0  # trtllm-serve's, for continuation and transfer
# The sizes that Cosmos3 was trained on, by tier: square, 4:3 and 16:9. Each also stands upright.
BUCKETS = {
    256: ((256, 256), (320, 256), (320, 192)),
    480: ((640, 640), (736, 544), (832, 480)),
    704: ((960, 960), (1088, 832), (1280, 704)),
    720: ((960, 960), (1104, 832), (1280, 720)),
}

Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class StatedRequest:
    """A request whose `extra_params` have been read, with the model that it is for."""

    params: VisualGenParams
    extras: Extras
    keys: ModeKeys
    checkpoint: Checkpoint
    defaults: Defaults  # the checkpoint's, for this type of output

    @property
    def is_for_small_model(self) -> bool:
        """A model that lists the shapes that it knows keeps its own defaults in every mode."""
        return bool(self.checkpoint.profile.trained_shapes)


@dataclass(frozen=True)
class Setup:
    """What a mode decides of a request. The fields that `Plan` has too mean the same there."""

    shape: Shape
    requested_frames: int
    frame_rate: float
    defaults: Defaults  # for the steps, the guidance and the schedule
    image: InputImage | None = None  # only actions read it here: other modes do once the shape has been accepted
    video: InputClip | None = None
    continuation: Continuation | None = None
    transfer: Transfer | None = None
    actions: Actions | None = None
    chunks: Chunks | None = None
    karras_off: bool = False
    system_prompt: bool | None = None  # unless the request says; None leaves it to the checkpoint
    warnings: tuple[str, ...] = ()

    @property
    def chunk_shape(self) -> Shape:
        return self.shape.model_copy(update={"num_frames": self.chunks.frames}) if self.chunks else self.shape


def refuse(problems: list[str]) -> None:
    """Raise RequestError with a line for each problem, if there are any."""
    if problems:
        raise RequestError("Parameter validation failed:" + "".join(f"\n  - {problem}" for problem in problems))


def read_clip(reference: MediaRef, name: str) -> InputClip:
    return open_clip(read_clip_reference(reference, name), name)


def read_video(params: VisualGenParams) -> InputClip | None:
    references = as_list(params.video_reference)
    return read_clip(references[0], "video_reference") if references else None


def nearest_bucket(tier: int, size: Size) -> Size:
    """Pick the tier's size whose ratio of height to width is nearest to that of `size`."""
    width, height = size
    upright = [(short, long) for long, short in BUCKETS[tier]]
    return min([*BUCKETS[tier], *upright], key=lambda bucket: abs(bucket[1] / bucket[0] - height / width))


def size_for_clip(request: StatedRequest, clip: InputClip) -> Size:
    """Choose the output's size: as asked, or else of the clip's shape, in the tier of the model's default size."""
    usual = (request.defaults.shape.width, request.defaults.shape.height)
    usual_tier = next((tier for tier, sizes in BUCKETS.items() if usual in sizes), None)
    tier = request.keys.resolution or usual_tier
    width, height = nearest_bucket(tier, clip.size) if tier else usual
    return request.params.width or width, request.params.height or height


def rate_for_clip(request: StatedRequest, clip: InputClip, usual: float) -> float:
    """Choose the output's frame rate. Like trtllm-serve, take the clip's only if the request names no length either."""
    params = request.params
    if params.frame_rate:
        return params.frame_rate
    follows_clip = params.num_frames is None or request.keys.chunked
    if follows_clip and clip.frame_rate and MIN_FRAME_RATE <= clip.frame_rate <= MAX_FRAME_RATE:
        return clip.frame_rate
    return usual


def defaults_for_clip(request: StatedRequest) -> Defaults:
    """Return the sampling defaults for a clip that is made from another."""
    if request.is_for_small_model:
        return request.defaults
    return request.defaults.model_copy(update={"flow_shift": VIDEO_FLOW_SHIFT})


def round_down_frames(frames: int, checkpoint: Checkpoint) -> int:
    """Shorten a clip to what the VAE can make: one frame, and then whole latents."""
    return frames - (frames - 1) % checkpoint.frames_per_latent


def round_up_frames(frames: int, frames_per_latent: int) -> int:
    """Lengthen a clip to what the VAE can make."""
    return frames + (1 - frames) % frames_per_latent


def plan_chunks(request: StatedRequest, num_frames: int, frames: int, overlap: int) -> Chunks:
    """Cut a clip into chunks of `frames`, which are rounded up, and refuse an overlap that cannot work."""
    step = request.checkpoint.frames_per_latent
    frames = round_up_frames(frames, step)
    if overlap and overlap != round_down_frames(overlap, request.checkpoint):
        refuse(
            [
                f"extra_params.num_conditional_frames must be 0 or {step}k+1, such as 1 or {step + 1} (got {overlap}): "
                "any other count drops frames that the next chunk was not given"
            ]
        )
    is_stated = request.keys.num_conditional_frames is not None and request.keys.num_video_frames_per_chunk is not None
    if overlap >= frames and (num_frames > frames or is_stated):
        refuse([f"num_conditional_frames must be smaller than num_video_frames_per_chunk (got {overlap} and {frames})"])
    return Chunks.covering(num_frames, frames, overlap if overlap < frames else 0)


def even_chunk_length(num_frames: int, longest: int, overlap: int) -> int:
    """Find the shortest chunks that cover a clip in as few as `longest` would, so that little of the last is wasted."""
    if num_frames <= longest or overlap >= longest:
        return min(num_frames, longest)
    count = Chunks.covering(num_frames, longest, overlap).count
    return overlap + math.ceil((num_frames - overlap) / count)


def crop_warnings(name: str, size: Size, crop: tuple[int, ...], shape: Shape) -> Iterator[str]:
    width, height = size
    left, top, right, bottom = crop
    lost = 1 - (right - left) * (bottom - top) / (width * height)
    if lost > NOTABLE_CROP:
        yield f"{lost:.0%} of the {width}x{height} {name} was cropped away to fill {shape.width}x{shape.height}"


def rates_differ(first: float, second: float) -> bool:
    return abs(first / second - 1) > NOTABLE_RATE_CHANGE


def clip_warnings(name: str, clip: InputClip, shape: Shape, frame_rate: float) -> Iterator[str]:
    """Warn of an input clip that loses much to cropping, or that the output plays at another speed."""
    yield from crop_warnings(name, clip.size, cover_crop(clip.size, shape.width, shape.height), shape)
    if clip.frame_rate and rates_differ(frame_rate, clip.frame_rate):
        yield (
            f"the {name} has {clip.frame_rate:.4g} frames a second and the output {frame_rate:.4g}. Frames are not "
            f"resampled, so its motion runs at {frame_rate / clip.frame_rate:.2g} times the speed: set the frame rate"
        )
