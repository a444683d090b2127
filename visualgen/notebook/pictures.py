"""Clips as Pillow images, which Jupyter shows by itself, and as GIF files."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from visualgen.files import PathLike, write_atomically
from visualgen.media.compare import sheet


def filmstrip(clips: Mapping[str, Any], count: int = 5) -> Image.Image:
    """Evenly spaced frames of uint8 (T, H, W, 3) clips of one length."""
    if not clips:
        raise ValueError("there are no clips to show: is one of your lists empty?")
    chosen = np.linspace(0, len(next(iter(clips.values()))) - 1, count).round().astype(int)
    return sheet({label: [clip[n] for n in chosen] for label, clip in clips.items()}, [f"frame {n}" for n in chosen])


def save_gif(clips: Mapping[str, Any], path: PathLike, frame_rate: float = 12) -> Path:
    """Clips side by side, for pages that cannot play MP4."""
    first, *rest = (sheet({"": frames}, list(clips)) for frames in zip(*clips.values(), strict=True))
    gif = BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / frame_rate, loop=0)
    return write_atomically(path, gif.getvalue())
