"""One small request of each mode."""

import numpy as np

import visualgen as vg
from tests.helpers import file_bytes
from tests.modes.oracles import clip

PROMPT = "a red car drives right"
VIDEO = clip(21)
OTHER = clip(21, seed=1)
IMAGE = vg.MediaRef(file_bytes(VIDEO[0]), "bytes")
MOVES = np.random.default_rng(0).uniform(-1, 1, (20, 10)).astype(np.float32)
STATE = np.linspace(-1, 1, 8, dtype=np.float32)
USUAL = {"width": 96, "height": 64, "seed": 3, "num_inference_steps": 4, "negative_prompt": "blue"}
DROID = {"domain_name": "droid_lerobot", "action_chunk_size": 8}


def request(**keys):
    """Make parameters of the usual ones and these, each of which goes to `extra_params` unless it is a field."""
    fields = {name: value for name, value in keys.items() if name in vg.VisualGenParams.model_fields}
    extras = {name: value for name, value in keys.items() if name not in fields}
    return vg.VisualGenParams(**USUAL | fields, extra_params=extras)


LONG = {"chunked": True, "num_video_frames_per_chunk": 13}
# By name: the checkpoint, and the request's keys.
EACH_MODE = {
    "continuation": ("base", {"video_reference": VIDEO, "num_frames": 13}),
    "long clip": ("base", {"video_reference": VIDEO, "num_frames": 20, "enable_audio": True, **LONG}),
    "transfer": (
        "base",
        {
            "video_reference": VIDEO[:12],
            "edge": True,
            "depth": OTHER[:12],
            "control_guidance": 1.5,
            "num_video_frames_per_chunk": 9,
        },
    ),
    "forward dynamics": (
        "base",
        {"image_reference": IMAGE, "action_mode": "forward_dynamics", "action": MOVES[:16], **DROID},
    ),
    "inverse dynamics": ("base", {"video_reference": VIDEO[:9], "action_mode": "inverse_dynamics", **DROID}),
    "policy": ("base", {"image_reference": IMAGE, "action_mode": "policy", "guidance_scale": 3, **DROID}),
    "policy with a state": ("policy", {"image_reference": IMAGE, "action": STATE}),
    "sound": ("base", {"num_frames": 9, "enable_audio": True}),
}
