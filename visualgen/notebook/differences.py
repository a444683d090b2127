"""Pictures that are nearly the same, with what differs made visible."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from visualgen.media.compare import psnr, sheet

COLUMNS = 3  # more would be too small on a phone
GAIN = 8


def difference(picture: Any, reference: Any) -> np.ndarray:
    """How far apart two uint8 pictures are in each pixel, GAIN times as bright."""
    gap = np.abs(np.subtract(np.asarray(picture), np.asarray(reference), dtype=np.int16))
    return np.minimum(GAIN * gap, 255).astype(np.uint8)


def show_differences(pictures: Mapping[str, Any], reference: Any) -> Image.Image:
    """Each uint8 (H, W, 3) picture above its difference from `reference`, titled with its name and PSNR."""
    if not pictures:
        raise ValueError("there are no pictures to compare")
    names = list(pictures)
    sheets = []
    for start in range(0, len(names), COLUMNS):
        group = {name: pictures[name] for name in names[start : start + COLUMNS]}
        titles = []
        for name, picture in group.items():
            level = psnr(picture, reference)
            titles.append(name if math.isinf(level) else f"{name}: {level:.1f} dB")
        differences = [difference(picture, reference) for picture in group.values()]
        sheets.append(sheet({"picture": list(group.values()), f"difference\nx {GAIN}": differences}, titles))

    page = Image.new("RGB", (sheets[0].width, sheets[0].height * len(sheets)), "white")
    for row, each in enumerate(sheets):
        page.paste(each, (0, row * each.height))
    return page
