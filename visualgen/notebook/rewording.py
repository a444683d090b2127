"""A picture of what `visualgen check --fix` changed, above the image that the new words gave."""

import difflib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont, ImageOps

from visualgen.files import read_text
from visualgen.guardrail.findings import KEY, split_fields

WIDTH = 720
MARGIN = 16
LINE_HEIGHT = 38
PICTURE_SIZE = (WIDTH - 2 * MARGIN, 300)
MOST_LINES = 12
COLOURS = {"label": "#666666", "kept": "black", "removed": "#b00020", "added": "#006b2d"}
BACKGROUNDS = {"removed": "#ffe0e0", "added": "#d5f5dd"}


class MarkedWord(NamedTuple):
    text: str
    kind: str  # a key of COLOURS


def compare_words(old: str, new: str) -> list[MarkedWord]:
    """Merge two texts into one, in which each word is marked as kept, removed or added."""
    old_words = old.split()
    new_words = new.split()
    changes = difflib.SequenceMatcher(None, old_words, new_words).get_opcodes()
    marked = []
    for change, old_start, old_end, new_start, new_end in changes:
        if change == "equal":
            marked += [MarkedWord(word, "kept") for word in new_words[new_start:new_end]]
        else:
            marked += [MarkedWord(word, "removed") for word in old_words[old_start:old_end]]
            marked += [MarkedWord(word, "added") for word in new_words[new_start:new_end]]
    return marked


def read_values(path: Path) -> list[str]:
    """Read a plain prompt whole, or each string value of a JSON one."""
    return [field.text for field in split_fields(read_text(path), "prompt") if not field.name.endswith(KEY)]


def paragraphs(before: Path, after: Path) -> Iterator[list[MarkedWord]]:
    """Yield each file's name, and then each of its texts with the changes marked. The prompt's file comes first."""
    visible_files = before.glob("[!.]*.*")
    for path in sorted(visible_files, key=lambda path: path.stem != "prompt"):
        yield [MarkedWord(f"{path.name}:", "label")]
        for old, new in zip_longest(read_values(path), read_values(after / path.name), fillvalue=""):
            yield compare_words(old, new)


def wrap(words: list[MarkedWord], font: Any) -> Iterator[list[MarkedWord]]:
    """Break a paragraph into lines that fit the page."""
    line: list[MarkedWord] = []
    for word in words:
        width_with_word = font.getlength(" ".join(each.text for each in [*line, word]))
        if line and width_with_word > WIDTH - 2 * MARGIN:
            yield line
            line = []
        line.append(word)
    yield line


def draw_line(pen: ImageDraw.ImageDraw, line: list[MarkedWord], top: int, font: Any) -> None:
    left = MARGIN
    middle = top + LINE_HEIGHT / 2
    for word in line:
        right = left + font.getlength(word.text)
        if word.kind in BACKGROUNDS:
            pen.rectangle((left - 2, top + 2, right + 2, top + LINE_HEIGHT - 2), BACKGROUNDS[word.kind])
        pen.text((left, middle), word.text, COLOURS[word.kind], font, anchor="lm")
        if word.kind == "removed":
            pen.line((left, middle + 2, right, middle + 2), COLOURS[word.kind], 2)
        left = right + font.getlength(" ")


def draw_rewording(before: Path, after: Path, pixels: Any) -> Image.Image:
    """Draw the prompt files of two folders with old words struck out and new ones in green, and `pixels` below."""
    font = ImageFont.truetype(findfont("DejaVu Sans"), 23)  # Pillow's own has no accents
    lines: list[list[MarkedWord]] = []
    for words in paragraphs(before, after):
        lines += wrap(words, font)
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [[MarkedWord(f"({len(lines) - MOST_LINES} more lines)", "label")]]
    picture = ImageOps.contain(Image.fromarray(np.asarray(pixels)), PICTURE_SIZE, Image.Resampling.LANCZOS)
    picture_top = 2 * MARGIN + LINE_HEIGHT * len(lines)
    page = Image.new("RGB", (WIDTH, picture_top + picture.height + MARGIN), "white")
    pen = ImageDraw.Draw(page)
    for number, line in enumerate(lines):
        draw_line(pen, line, MARGIN + LINE_HEIGHT * number, font)
    page.paste(picture, ((WIDTH - picture.width) // 2, picture_top))
    return page
