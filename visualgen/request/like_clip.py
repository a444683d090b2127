"""The commands' defaults for a clip that is made from another. Like the client's, they follow that clip."""

from typing import Any

from visualgen.checkpoint.reader import Checkpoint
from visualgen.media.clips import InputClip
from visualgen.request.mode_keys import MOST_FRAMES

MOST_PIXELS = 1280 * 720  # in the largest frames that Cosmos3 was trained on


def like_clip(fields: dict[str, Any], clip: InputClip, checkpoint: Checkpoint) -> dict[str, Any]:
    """Add to a request's fields the clip's frame rate, and its size if the model can make that. Given fields win."""
    if clip.frame_rate:
        fields = {"frame_rate": clip.frame_rate} | fields
    width, height = clip.size
    is_named = fields.keys() & {"width", "height"} or "resolution" in fields.get("extra_params", {})
    is_possible = width % checkpoint.size_step == 0 and height % checkpoint.size_step == 0
    if is_named or not is_possible or width * height > MOST_PIXELS or checkpoint.profile.trained_shapes:
        return fields
    return fields | {"width": width, "height": height}


def whole_transfer(fields: dict[str, Any]) -> dict[str, Any]:
    """Let a transfer run to its video's end, where a bare request stops at the model's default length."""
    return fields | {"extra_params": {"chunked": True, "max_frames": MOST_FRAMES} | fields["extra_params"]}
