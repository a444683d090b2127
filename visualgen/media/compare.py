"""How far apart two pictures or clips are."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def psnr(a: Any, b: Any) -> float:
    """Of uint8 arrays or CPU tensors, in dB. Infinite if they are the same."""
    error = float(np.square(np.subtract(np.asarray(a), np.asarray(b), dtype=np.float32)).mean())
    return 10 * math.log10(255**2 / error) if error else math.inf


TILE_WIDTH, GAP, LINE = 192, 4, 22


def tile(pixels: Any) -> Image.Image:
    image = Image.fromarray(np.asarray(pixels))
    return image.resize((TILE_WIDTH, round(TILE_WIDTH * image.height / image.width)), Image.Resampling.LANCZOS)


def sheet(rows: Mapping[str, Sequence[Any]], columns: Sequence[str] = ()) -> Image.Image:
    """Rows of uint8 (H, W, 3) pictures, each row labelled by its key, under optional column titles."""
    if not rows or min(map(len, rows.values())) == 0:
        raise ValueError("there are no pictures to show: is one of your lists empty?")
    tiles, font = [[tile(pixels) for pixels in row] for row in rows.values()], ImageFont.load_default(14)
    left = max(round(font.getlength(line)) for label in rows for line in label.split("\n")) + 3 * GAP * any(rows)
    top, across, down = LINE * bool(columns), TILE_WIDTH + GAP, tiles[0][0].height + GAP
    page = Image.new("RGB", (left + across * max(map(len, tiles)) - GAP, top + down * len(tiles) - GAP), "white")
    pen = ImageDraw.Draw(page)
    for column, title in enumerate(columns):
        pen.text((left + column * across + TILE_WIDTH / 2, top / 2), title, "black", font, anchor="mm")
    for row, (label, pictures) in enumerate(zip(rows, tiles, strict=True)):
        pen.text((GAP, top + (row + 0.5) * down), label, "black", font, anchor="lm")
        for column, picture in enumerate(pictures):
            page.paste(picture, (left + column * across, top + row * down))
    return page
