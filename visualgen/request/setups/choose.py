"""Tells which mode a request asks for, and refuses inputs and keys that belong to another, or that the model lacks."""

from collections.abc import Iterator

from visualgen.request.mode_keys import (
    ACTION_KEYS,
    CHUNK_KEYS,
    CONTINUATION_KEYS,
    MOST_FRAMES,
    TRANSFER_KEYS,
    asks_for_nothing,
)
from visualgen.request.modes import HINT_KINDS
from visualgen.request.params import as_list
from visualgen.request.setups.actions import action_mode, action_problems, set_up_actions
from visualgen.request.setups.clip import set_up_continuation, set_up_plain
from visualgen.request.setups.common import Setup, StatedRequest
from visualgen.request.setups.transfer import set_up_transfer, transfer_problems

PLAIN_TASKS = ("text-to-image", "text-to-video", "image-to-video")
ON_BY_DEFAULT = ("share_vision_temporal_positions", "emphasize_control_in_prompt")


def find_task(request: StatedRequest) -> str:
    mode = action_mode(request)
    if mode:
        return mode.replace("_", "-")
    if request.keys.hints:
        return "transfer"
    if request.params.video_reference:
        return "continuation"
    if request.params.image_reference:
        return "image-to-video"
    return f"text-to-{request.extras.output_type}"


def set_up(request: StatedRequest) -> Setup:
    """Read any clips, and fill in the mode's defaults. The request must have no `mode_problems`."""
    task = find_task(request)
    if task in PLAIN_TASKS:
        return set_up_plain(request)
    if task == "continuation":
        return set_up_continuation(request)
    if task == "transfer":
        return set_up_transfer(request)
    return set_up_actions(request)


def mode_problems(request: StatedRequest) -> list[str]:
    """List all that is wrong with the request's mode and that shows before any file is read."""
    task = find_task(request)
    lacking = list(model_problems(request, task))
    if lacking and request.checkpoint.policy:  # the rest would be about keys that were never sent
        return lacking
    problems = [*lacking, *input_problems(request, task), *stray_key_problems(request, task)]
    if task == "transfer":
        problems += transfer_problems(request)
    if action_mode(request) and not lacking:
        problems += action_problems(request)
    return problems


def model_problems(request: StatedRequest, task: str) -> Iterator[str]:
    """Name each task, input or output that the model does not have."""
    checkpoint = request.checkpoint
    name = checkpoint.name
    if checkpoint.policy and task != "policy":
        yield f"this is {task}, and {name} is a robot policy, with actions of its own kind: it does only policy"
    elif checkpoint.policy and asks_for_plain_clip(request):
        yield (
            f"{name} is a robot policy, and does only policy: it needs an image, and the robot's state as "
            "extra_params.action. For other tasks, serve another checkpoint"
        )
    elif action_mode(request) and task not in checkpoint.modes:
        yield f"extra_params.action_mode: {name} has no head for actions: its transformer does not enable action_gen"
    elif task not in (*checkpoint.tasks, *checkpoint.modes):
        field = "video_reference: " if task == "continuation" else ""
        yield f"{field}this is {task}, and {name} does only {' and '.join(checkpoint.tasks)}"
    if request.params.audio_reference:
        yield f"audio_reference: {checkpoint.family.name} takes no sound as input"
    if wants_sound(request) and "sound" not in checkpoint.modes:
        if checkpoint.files.transformer.get("sound_gen") and not checkpoint.policy:
            reason = "its folder lacks a readable sound_tokenizer/config.json"
        else:
            reason = "it was not trained to make sound"
        yield f"extra_params.enable_audio: {name} has no audio tower: {reason}"


def asks_for_plain_clip(request: StatedRequest) -> bool:
    """Say whether a request knows nothing of actions, though a policy's checkpoint takes it for one that does."""
    keys = request.keys
    return keys.action_mode is None and all(getattr(keys, key) is None for key in ACTION_KEYS)


def wants_sound(request: StatedRequest) -> bool:
    return request.extras.enable_audio and request.extras.output_type == "video"


def input_problems(request: StatedRequest, task: str) -> Iterator[str]:
    """Name the inputs and outputs that cannot go together."""
    params = request.params
    keys = request.keys
    videos = as_list(params.video_reference)
    if len(videos) > 1:
        yield f"video_reference: one video is taken (got {len(videos)})"
    if any(video.role == "last_frame" for video in videos):
        yield "video_reference: the clip starts from the video, so its role cannot be last_frame"
    if videos and params.image_reference:
        yield "image_reference and video_reference cannot be sent together"
    elif keys.hints and params.image_reference and task == "transfer":
        yield "transfer cannot be combined with image_reference: its hints give the first frame too"
    if keys.hints and task != "transfer":
        yield f"transfer ({', '.join(keys.hints)}) cannot be combined with action_mode"
    if wants_sound(request) and task not in (*PLAIN_TASKS, "continuation"):
        feature = "transfer" if task == "transfer" else "action_mode"
        yield f"extra_params.enable_audio cannot be combined with {feature}"
    if request.extras.output_type == "image" and (task not in PLAIN_TASKS or keys.chunked):
        yield f"{'chunked' if task in PLAIN_TASKS else task} makes a clip, so output_type cannot be image"
    if keys.chunked and (params.num_frames or 0) > MOST_FRAMES:
        yield f"num_frames can be {MOST_FRAMES:,} at most (got {params.num_frames:,})"


def stray_key_problems(request: StatedRequest, task: str) -> Iterator[str]:
    """Name each key that asks for something of another mode than the request's."""
    keys = request.keys
    has_actions = action_mode(request) is not None
    needs: dict[str, str] = {}  # for each key that is out of place, where it belongs
    if task != "continuation":
        needs |= dict.fromkeys(CONTINUATION_KEYS, "a continuation: a video_reference, without hints or action_mode")
    if task != "transfer":
        needs |= dict.fromkeys(TRANSFER_KEYS, f"a transfer, which needs a hint: {', '.join(HINT_KINDS)}")
    if has_actions:
        needs |= dict.fromkeys(CHUNK_KEYS, "clips: with actions, set action_chunk_size")
    elif task != "transfer" and not keys.chunked:
        needs |= dict.fromkeys(CHUNK_KEYS, "a transfer, which needs a hint, or a clip with chunked set")
    if not has_actions:
        needs |= dict.fromkeys(ACTION_KEYS, "actions, which need action_mode")
    if task in PLAIN_TASKS:
        needs["resolution"] = "a request with a video: set the size"
    stray = [key for key in needs if not asks_for_nothing(key, getattr(keys, key))]
    if task not in PLAIN_TASKS:  # false is not these keys' default, but release 1 took it in a plain request
        stray += [key for key in ON_BY_DEFAULT if key in needs and getattr(keys, key) is False]
    for key in stray:
        yield f"extra_params.{key} is only for {needs[key]}"

    if task not in PLAIN_TASKS or stray:  # release 1 took false in a plain request
        for kind in HINT_KINDS:
            if (request.params.extra_params or {}).get(kind) is False:
                yield f"extra_params.{kind} cannot be false: leave out a hint that is not wanted"
