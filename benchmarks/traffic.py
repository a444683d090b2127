"""The requests that the load test and the soak test have in common."""

import base64
import random
from collections.abc import Mapping
from typing import Any

from tests.helpers import FIRST_FRAME

FRAME = base64.b64encode(FIRST_FRAME.read_bytes()).decode()
BAD_FIELDS = (
    {"guidance_scale": 6},
    {"size": "4096x4096"},
    {"sede": 1},
    {"input_reference": FRAME[:400]},
    {"prompt": "a decapitated man"},
    {"prompt": "a car " * 20_000},
)  # for pocket-4step


def image_request(seed: int) -> dict[str, Any]:
    return {"prompt": "a red car", "seed": seed}


def clip_request(seed: int) -> dict[str, Any]:
    return {"prompt": "the car jumps", "seed": seed, "num_frames": 5, "input_reference": FRAME}


def draw_kind(rng: random.Random, mix: Mapping[str, float]) -> str:
    """Draw one kind of request, by the mix's weights."""
    (kind,) = rng.choices(list(mix), list(mix.values()))
    return kind
