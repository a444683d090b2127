"""Compares pictures: by a number (PSNR), or side by side on a labelled sheet."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# A sheet's measures, in pixels.
TILE_WIDTH = 192
GAP = 4
TITLE_HEIGHT = 22
FONT_SIZE = 14


def psnr(a: Any, b: Any) -> float:
    """Return the peak signal-to-noise ratio of two uint8 arrays or CPU tensors in dB. It is infinite if equal."""
    difference = np.subtract(np.asarray(a), np.asarray(b), dtype=np.float32)
    mean_square = float(np.square(difference).mean())
    if mean_square == 0:
        return math.inf
    return 10 * math.log10(255**2 / mean_square)


def scale_to_tile(pixels: Any) -> Image.Image:
    image = Image.fromarray(np.asarray(pixels))
    height = round(TILE_WIDTH * image.height / image.width)
    return image.resize((TILE_WIDTH, height), Image.Resampling.LANCZOS)


def sheet(rows: Mapping[str, Sequence[Any]], columns: Sequence[str] = ()) -> Image.Image:
    """Draw rows of uint8 (H, W, 3) pictures, each row labelled by its key, under optional column titles."""
    lengths = [len(pictures) for pictures in rows.values()]
    if not rows or min(lengths) == 0:
        raise ValueError("there are no pictures to show: is one of your lists empty?")
    font = ImageFont.load_default(FONT_SIZE)
    left = 0
    if any(rows):  # some row has a label
        label_lines = "\n".join(rows).split("\n")
        left = max(round(font.getlength(line)) for line in label_lines) + 3 * GAP
    top = TITLE_HEIGHT if columns else 0
    first_row = next(iter(rows.values()))
    row_height = scale_to_tile(first_row[0]).height + GAP
    column_width = TILE_WIDTH + GAP

    width = left + column_width * max(lengths) - GAP
    height = top + row_height * len(rows) - GAP
    page = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(page)
    for column, title in enumerate(columns):
        pen.text((left + column * column_width + TILE_WIDTH / 2, top / 2), title, "black", font, anchor="mm")
    for row, (label, pictures) in enumerate(rows.items()):
        pen.text((GAP, top + (row + 0.5) * row_height), label, "black", font, anchor="lm")
        for column, pixels in enumerate(pictures):
            page.paste(scale_to_tile(pixels), (left + column * column_width, top + row * row_height))
    return page
