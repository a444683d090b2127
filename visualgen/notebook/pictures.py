"""Clips and pictures laid out side by side: as Pillow images, which Jupyter shows by itself, or as a GIF file."""

import math
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from visualgen.files import PathLike, write_atomically
from visualgen.media.compare import psnr, sheet

DIFFERENCE_COLUMNS = 3  # more would be too small on a phone
DIFFERENCE_GAIN = 8


def filmstrip(clips: Mapping[str, Any], count: int = 5) -> Image.Image:
    """Lay out evenly spaced frames of uint8 (T, H, W, 3) clips of one length, a row for each clip."""
    if not clips:
        raise ValueError("there are no clips to show: is one of your lists empty?")
    first_clip = next(iter(clips.values()))
    chosen = np.linspace(0, len(first_clip) - 1, count).round().astype(int)
    rows = {label: [clip[frame] for frame in chosen] for label, clip in clips.items()}
    return sheet(rows, [f"frame {frame}" for frame in chosen])


def save_gif(clips: Mapping[str, Any], path: PathLike, frame_rate: float = 12) -> Path:
    """Write clips side by side as one GIF, for pages that cannot play MP4."""
    first, *rest = (sheet({"": frames}, list(clips)) for frames in zip(*clips.values(), strict=True))
    gif = BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / frame_rate, loop=0)
    return write_atomically(path, gif.getvalue())


def difference(picture: Any, reference: Any) -> np.ndarray:
    """Measure how far apart two uint8 pictures are in each pixel, and brighten that so that it shows."""
    gap = np.abs(np.subtract(np.asarray(picture), np.asarray(reference), dtype=np.int16))
    return np.minimum(DIFFERENCE_GAIN * gap, 255).astype(np.uint8)


def show_differences(pictures: Mapping[str, Any], reference: Any) -> Image.Image:
    """Lay out each uint8 (H, W, 3) picture above its difference from `reference`, titled with its name and PSNR."""
    if not pictures:
        raise ValueError("there are no pictures to compare")
    names = list(pictures)
    sheets = []
    for start in range(0, len(names), DIFFERENCE_COLUMNS):
        group = {name: pictures[name] for name in names[start : start + DIFFERENCE_COLUMNS]}
        titles = []
        for name, picture in group.items():
            level = psnr(picture, reference)
            titles.append(name if math.isinf(level) else f"{name}: {level:.1f} dB")
        differences = [difference(picture, reference) for picture in group.values()]
        rows = {"picture": list(group.values()), f"difference\nx {DIFFERENCE_GAIN}": differences}
        sheets.append(sheet(rows, titles))

    width, height = sheets[0].size
    page = Image.new("RGB", (width, height * len(sheets)), "white")
    for row, group_sheet in enumerate(sheets):
        page.paste(group_sheet, (0, row * group_sheet.height))
    return page
