"""The commands' defaults for a clip that is made from another. Like the client's, they follow that clip."""

from collections.abc import Callable
from typing import Any

from visualgen.checkpoint.reader import Checkpoint
from visualgen.media.clips import InputClip
from visualgen.request.domains import DOMAINS, name_of
from visualgen.request.mode_keys import MOST_FRAMES
from visualgen.request.plan import Plan

MOST_PIXELS = 1280 * 720  # in the largest frames that Cosmos3 was trained on


def like_clip(fields: dict[str, Any], clip: InputClip, checkpoint: Checkpoint) -> dict[str, Any]:
    """Add to a request's fields the clip's frame rate, and its size if the model can make that. Given fields win."""
    frame_rate = clip.frame_rate or checkpoint.profile.trained_frame_rate
    if frame_rate:
        fields = {"frame_rate": frame_rate} | fields
    width, height = clip.size
    is_named = fields.keys() & {"width", "height"} or "resolution" in fields.get("extra_params", {})
    is_possible = width % checkpoint.size_step == 0 and height % checkpoint.size_step == 0
    if is_named or not is_possible or width * height > MOST_PIXELS or checkpoint.profile.trained_shapes:
        return fields
    return fields | {"width": width, "height": height}


def whole_inverse_dynamics(
    extras: dict[str, Any], checkpoint: Checkpoint, plan_with: Callable[[dict[str, Any]], Plan]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the `extra_params` that read a whole video, and any warning. A short video gets shorter chunks.

    `plan_with` resolves the request with other `extra_params`.
    """
    extras = {"chunked": True} | extras
    name = extras.get("domain_name") or name_of(extras.get("domain_id", -1))
    if not isinstance(name, str) or name not in DOMAINS or "action_chunk_size" in extras:
        return extras, ()
    step = checkpoint.frames_per_latent
    steps = plan_with(extras | {"action_chunk_size": step}).num_frames - 1
    usual = DOMAINS[name].chunk_size
    if steps >= usual:
        return extras, ()
    shorter, warning = shorten_chunks(steps, usual, step)
    return extras | {"action_chunk_size": shorter}, (warning,)


def shorten_chunks(steps: int, usual: int, frames_per_latent: int) -> tuple[int, str]:
    """Return the longest chunk that a clip of fewer than the `usual` steps fills, and a warning that says so."""
    shorter = steps - steps % frames_per_latent
    return shorter, f"the clip is too short for chunks of {usual} actions, so they had {shorter}"


def whole_transfer(fields: dict[str, Any]) -> dict[str, Any]:
    """Let a transfer run to its video's end, where a bare request stops at the model's default length."""
    return fields | {"extra_params": {"chunked": True, "max_frames": MOST_FRAMES} | fields["extra_params"]}
