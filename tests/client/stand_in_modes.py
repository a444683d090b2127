"""trtllm-serve's rules for continuation, transfer, actions and sound: its refusals, and what it does in silence.

The model is a toy whose results can be read exactly. A frame shows a bar, which a continuation moves on at the speed
that it had, and which an action moves by its first value.
"""

import base64
import io
import math

import av
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from PIL import Image

from visualgen.media.formats import encode

HINTS = {"edge": "preset_edge_threshold", "blur": "preset_blur_strength", "depth": None, "seg": None, "wsm": None}
PRESETS = {"none", "very_low", "low", "medium", "high", "very_high"}
TRANSFER = {"control_guidance", "control_guidance_interval", "num_video_frames_per_chunk", "num_conditional_frames"}
TRANSFER |= {"num_first_chunk_conditional_frames", "max_frames", "show_control_condition", "show_input"}
TRANSFER |= {"share_vision_temporal_positions", "emphasize_control_in_prompt"}
ACTIONS = {"action_mode", "domain_name", "domain_id", "raw_action_dim", "action_chunk_size", "action", "use_state"}
ACTIONS |= {"action_resolution", "action_fps", "view_point"}
KEYS = {"condition_video_latent_indexes", "condition_video_keep", *HINTS, *TRANSFER, *ACTIONS}
DOMAINS = {  # the id, width, chunk and rate of some
    "av": (1, 9, 60, 10),
    "camera_pose": (2, 9, 60, 30),
    "pusht": (4, 2, 16, 10),
    "libero": (5, None, 16, 10),
    "umi": (6, 10, 16, 10),
    "droid_lerobot": (8, 10, 16, 15),
}
DEFAULT_SIZE = (128, 80)  # in place of 1280x720
SAMPLE_RATE = 48_000


class Refusal(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refusal(400, f"Parameter validation failed: {message}")


def bars(positions, size=(96, 64)):
    width, height = size
    frames = np.full((len(positions), height, width, 3), 30, np.uint8)
    for frame, position in zip(frames, positions, strict=True):
        frame[:, round(position) % width] = 220
    return frames


def positions_of(frames):
    return np.asarray(frames).mean(axis=(1, 3)).argmax(axis=1).tolist()


def read_video(reference):
    """Decode as a GPU does, which reads H.264 only as yuv420p, and knows nothing of rotation."""
    if isinstance(reference, dict):
        require(reference.get("format") == "base64", "a reference needs its format")
        reference = base64.b64decode(reference["content"], validate=True)
    require(reference[4:8] == b"ftyp" or reference[8:12] == b"AVI ", "not a recognized media container")
    with av.open(io.BytesIO(reference)) as file:
        stream = file.streams.video[0]
        require(stream.codec_context.name == "h264" and stream.pix_fmt == "yuv420p", "could not be decoded")
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(stream)]), float(stream.guessed_rate)


def asks_for_a_mode(fields):
    extras = fields.get("extra_params", {})
    return "video_reference" in fields or extras.get("enable_audio") or extras.keys() & KEYS


def make(fields, image, server):
    extras = {key: value for key, value in fields.get("extra_params", {}).items() if value is not None}
    video, rate = read_video(fields["video_reference"]) if "video_reference" in fields else (None, None)
    hints = {kind: extras[kind] for kind in HINTS if kind in extras}
    sound = extras.get("enable_audio", False)
    fps = fields.get("fps") or fields.get("frame_rate")
    require(type(sound) is bool, "enable_audio: expected type bool")
    require(image is None or video is None, "an image and a video cannot be sent together")
    require(hints or not extras.keys() & TRANSFER, "transfer options need a hint")
    require(not hints or not (image or sound or "action_mode" in extras), "transfer takes no image, sound or actions")
    require(not sound or "sound" in server.heads, "the checkpoint has no audio tower")
    if "action_mode" in extras:
        require(not sound, "actions cannot go with sound")
        require(fields.get("format", "auto") in ("auto", "safetensors", "pt"), "action_mode needs safetensors")
        require("action" in server.heads, "the checkpoint does not enable action_gen")
        return safetensors.numpy.save(*make_actions(extras, image, video, rate, fps, server.is_policy_droid))

    size = tuple(map(int, fields["size"].split("x"))) if "size" in fields else DEFAULT_SIZE
    count = fields.get("num_frames", 189)
    if hints:
        frames, rate = make_transfer(hints, video, rate, min(count, extras.get("max_frames", 5000)), size)
    else:
        frames = make_continuation(extras, video, count - (count - 1) % 4, size)
    fps = fps or (rate if rate and "num_frames" not in fields else 24.0)
    tensors = {"video": frames, "frame_rate": np.array(fps, np.float32)}
    if sound:  # a tone, which outlasts the picture by up to one token
        samples = math.ceil(int(len(frames) / fps * SAMPLE_RATE) / 1920) * 1920
        tone = 0.3 * np.sin(np.arange(samples) * (0.05 + fields["seed"] % 7 / 100), dtype=np.float32)
        tensors |= {"audio": np.stack([tone, tone / 2]), "audio_sample_rate": np.array(SAMPLE_RATE)}
    if fields.get("format") == "safetensors":
        tensors = {name: torch.from_numpy(array) for name, array in tensors.items()}
        if sound:
            tensors["audio"] = tensors["audio"].bfloat16()  # the model's dtype
        return safetensors.torch.save(tensors, {"frame_rate": str(fps)})
    if not server.has_ffmpeg:
        return encode(frames, "avi", fps)
    return encode(frames, "mp4", fps, audio=tensors.get("audio"), sample_rate=SAMPLE_RATE)


def make_continuation(extras, video, count, size):
    if video is None:
        return bars(range(count), size)
    indexes = extras.get("condition_video_latent_indexes", [0, 1])
    require(indexes and all(type(index) is int and 0 <= index <= count // 4 for index in indexes), "out of range")
    given = max(indexes) * 4 + 1
    known = positions_of(video[-given:] if extras.get("condition_video_keep") == "last" else video[:given])
    known += known[-1:] * (given - len(known))
    speed = known[-1] - known[-2] if given > 1 else 0
    return bars(known + [known[-1] + speed * step for step in range(1, count - given + 1)], size)


def make_transfer(hints, video, rate, most, size):
    clips = []
    for kind, hint in hints.items():
        require(hint is True or isinstance(hint, dict), f"{kind} must be true or an object")
        hint = {} if hint is True else hint
        require(hint.keys() <= {"control", HINTS[kind]}, f"{kind} takes no control_path, nor another hint's preset")
        require(hint.get(HINTS[kind], "medium") in PRESETS, "unknown preset")
        if "control" in hint:
            frames, hint_rate = read_video({"content": hint["control"], "format": "base64"})
            rate = rate or hint_rate
        else:
            require(HINTS[kind] and video is not None, f"{kind} must be supplied")
            frames = video
        clips.append(frames)
    return bars(positions_of(max(clips, key=len))[:most], size), rate


def find_domain(extras):
    name = extras.get("domain_name")
    require(name in DOMAINS or (name is None and "domain_id" in extras), "a known domain is needed")
    number, width, chunk, fps = DOMAINS.get(name, (extras.get("domain_id"), None, 16, 24))
    require(extras.get("domain_id", number) == number, "domain_name and domain_id disagree")
    return width, chunk, fps


def make_actions(extras, image, video, rate, fps, is_policy_droid):
    mode = extras["action_mode"]
    width, chunk, usual_fps = find_domain(extras)
    if is_policy_droid:
        width, chunk = 8, 32
    width = width or extras.get("raw_action_dim")
    chunk = extras.get("action_chunk_size", chunk)
    fps = fps or usual_fps
    rows = extras.get("action", [])
    require(width and extras.get("raw_action_dim", width) == width, "wrong action width")
    require(all(len(row) == width for row in rows), "wrong action width")
    require(video is not None or (image and mode != "inverse_dynamics"), f"{mode} needs a reference")
    require(len(rows) == 1 or not extras.get("use_state", is_policy_droid), "use_state needs the state")
    frames = video if image is None else np.array(Image.open(io.BytesIO(image)).convert("RGB"))[None]
    start = positions_of(frames)[0]

    actions = np.zeros((chunk, width), np.float32)
    actions[:, 3::4] = 0.9  # near to a rotation's ones, as a model's are
    if mode == "forward_dynamics":
        require(rows, "forward_dynamics needs action")
        actions = np.array((rows + rows[-1:] * chunk)[:chunk], np.float32)  # repeated or cut, without a word
    elif mode == "inverse_dynamics":
        seen = positions_of(frames[:: max(round(rate / fps), 1)])[: chunk + 1]
        require(len(seen) == chunk + 1, "the video is too short")
        actions[:, 0] = np.diff(seen)
    else:
        require(mode == "policy", "unknown action_mode")
        actions[:, 0] = 1
    video = bars(start + np.cumsum([0, *actions[: chunk - chunk % 4, 0]]), frames.shape[2:0:-1])
    return {"video": video, "action": actions, "frame_rate": np.array(fps, np.float32)}, {"frame_rate": str(fps)}
