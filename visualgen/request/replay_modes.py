"""Turns what a receipt records of a mode back into the `extra_params` that ask for it, but for the input files."""

from typing import Any

from visualgen.request.modes import COMPUTED_HINTS
from visualgen.request.receipt import ActionsRecord, RequestRecord, TransferRecord
from visualgen.request.setups.common import BUCKETS, Size, nearest_bucket


def mode_keys(request: RequestRecord) -> dict[str, Any]:
    """Collect the keys of the request's mode. A plain still or clip has none."""
    if request.actions:
        return action_keys(request.actions, request.num_frames)
    keys: dict[str, Any] = {}
    if request.sound:
        keys["enable_audio"] = True
    if request.continuation:
        keys["condition_video_latent_indexes"] = request.continuation.latent_indexes
        keys["condition_video_keep"] = request.continuation.keep
    if request.chunks:
        keys["num_video_frames_per_chunk"] = request.chunks.frames
        keys["num_conditional_frames"] = request.chunks.overlap
    if request.transfer:
        keys |= transfer_keys(request.transfer)
        keys["max_frames"] = request.num_frames
    elif request.chunks:
        keys["chunked"] = True
    return keys


def transfer_keys(transfer: TransferRecord) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "control_guidance": transfer.control_guidance,
        "num_first_chunk_conditional_frames": transfer.first_frames,
        "show_control_condition": transfer.show_hints,
        "show_input": transfer.show_input,
        "share_vision_temporal_positions": transfer.share_positions,
        "emphasize_control_in_prompt": transfer.emphasize,
    }
    if transfer.control_guidance != 1:
        keys["control_guidance_interval"] = list(transfer.control_guidance_interval)
    for hint in transfer.hints:
        is_computed = hint.clip is None and hint.kind in COMPUTED_HINTS
        keys[hint.kind] = {COMPUTED_HINTS[hint.kind]: hint.preset} if is_computed else {}
    return keys


def find_tier(canvas: Size, source: Size) -> int | None:
    """Find the resolution tier that gives a source of that size this canvas. None means that it was named as a size."""
    return next((tier for tier in BUCKETS if nearest_bucket(tier, source) == canvas), None)


def action_keys(actions: ActionsRecord, num_frames: int) -> dict[str, Any]:
    """Ask for the same actions again. Those that were given stand in the receipt, in the model's units."""
    keys: dict[str, Any] = {
        "action_mode": actions.mode,
        "domain_name": actions.domain_name,
        "domain_id": actions.domain_id,
        "raw_action_dim": actions.width,
        "action_chunk_size": actions.chunk_size,
        "action_fps": actions.fps,
        "view_point": actions.view_point,
    }
    if actions.mode == "policy":
        keys["use_state"] = actions.state is not None
    if actions.state:
        keys["action"] = [actions.state]
    if actions.given:
        keys["action"] = actions.given
    elif num_frames != actions.chunk_size + 1:
        keys["chunked"] = True
    return {key: value for key, value in keys.items() if value is not None}
