"""Clips and pictures laid out side by side: as Pillow images, which Jupyter shows by itself, or as a GIF file."""

import math
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from visualgen.files import PathLike, write_atomically
from visualgen.media.clips import iter_frames, open_clip, read_clip_file
from visualgen.media.compare import psnr, sheet
from visualgen.media.images import cover

DIFFERENCE_COLUMNS = 3  # more would be too small on a phone
DIFFERENCE_GAIN = 8
OUTLINE_WIDTH = 288  # pixels. A smaller picture is enlarged, so that the lines stay thin
OUTLINE_COLOUR = (255, 255, 255)
CLASS_GAP = 48  # levels between two classes' colours. Compression moves a colour by less


def read_frames(path: PathLike) -> np.ndarray:
    """Read a clip's file or folder as the client does, into uint8 (T, H, W, 3)."""
    return np.stack(list(iter_frames(open_clip(read_clip_file(path), str(path)))))


def outline(frames: Any, segmentation: Any) -> np.ndarray:
    """Draw the borders between a segmentation's classes over a clip, for as many frames as both have."""
    _, height, width, _ = np.shape(frames)
    scale = math.ceil(OUTLINE_WIDTH / width)
    size = (scale * width, scale * height)
    outlined = []
    for frame, classes in zip(frames, segmentation, strict=False):
        picture = np.array(Image.fromarray(np.asarray(frame)).resize(size, Image.Resampling.BICUBIC))
        fitted = Image.fromarray(cover(np.asarray(classes), width, height))  # cropped as a hint is
        colours = np.asarray(fitted.resize(size, Image.Resampling.NEAREST), np.int16)
        for axis in (0, 1):
            steps = np.diff(colours, axis=axis, prepend=colours.take([0], axis))
            picture[np.abs(steps).max(axis=2) > CLASS_GAP] = OUTLINE_COLOUR
        outlined.append(picture)
    return np.stack(outlined)


def filmstrip(clips: Mapping[str, Any], count: int = 5) -> Image.Image:
    """Lay out evenly spaced frames of uint8 (T, H, W, 3) clips, a row for each, as far as the shortest goes."""
    if not clips:
        raise ValueError("there are no clips to show: is one of your lists empty?")
    shortest = min(len(clip) for clip in clips.values())
    chosen = np.linspace(0, shortest - 1, count).round().astype(int)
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
