"""Labelled grids of pictures, as Pillow images that Jupyter shows by itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

TILE_WIDTH, GAP, LINE = 192, 4, 22


def tile(pixels: Any) -> Image.Image:
    image = Image.fromarray(np.asarray(pixels))
    return image.resize((TILE_WIDTH, round(TILE_WIDTH * image.height / image.width)), Image.Resampling.LANCZOS)


def sheet(rows: Mapping[str, Sequence[Any]], columns: Sequence[str] = ()) -> Image.Image:
    """Rows of uint8 (H, W, 3) pictures, each row labelled by its key, under optional column titles."""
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


def filmstrip(clips: Mapping[str, Any], count: int = 5) -> Image.Image:
    """Evenly spaced frames of uint8 (T, H, W, 3) clips of one length."""
    chosen = np.linspace(0, len(next(iter(clips.values()))) - 1, count).round().astype(int)
    return sheet({label: [clip[n] for n in chosen] for label, clip in clips.items()}, [f"frame {n}" for n in chosen])


def save_gif(clips: Mapping[str, Any], path: Path, frame_rate: float = 12) -> Path:
    """Clips side by side, for pages that cannot play MP4."""
    first, *rest = (sheet({"": frames}, list(clips)) for frames in zip(*clips.values(), strict=True))
    first.save(path, save_all=True, append_images=rest, duration=1000 / frame_rate, loop=0)
    return path
