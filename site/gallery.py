"""Copies each notebook's result from its executed copy into assets/gallery, for pages that cannot run it.

The cell tagged `gallery` gives the picture that opens its notebook, and those tagged `animation` give the README's.
"""

import base64
from io import BytesIO
from pathlib import Path

import nbformat
from PIL import Image

ROOT = Path(__file__).parents[1]
GALLERY = ROOT / "assets/gallery"
ANIMATIONS = {"03": "clips.gif", "14": "drive.gif"}
LEAST_WIDTH = 480  # as a notebook shows the pocket model's pictures


def picture_in(cell: nbformat.NotebookNode, kind: str) -> bytes:
    (encoded,) = (output.data[kind] for output in cell.outputs if kind in output.get("data", {}))
    return base64.b64decode(encoded)


def save_picture(png: bytes, path: Path) -> None:
    picture = Image.open(BytesIO(png))
    if picture.width < LEAST_WIDTH:
        height = round(picture.height * LEAST_WIDTH / picture.width)
        picture = picture.resize((LEAST_WIDTH, height), Image.Resampling.LANCZOS)
    picture.save(path, optimize=True)


def main() -> None:
    for source in sorted((ROOT / "cookbooks").glob("*.ipynb")):
        for cell in nbformat.read(ROOT / "outputs/notebooks" / source.name, 4).cells:
            tags = cell.metadata.get("tags", [])
            if "gallery" in tags:
                save_picture(picture_in(cell, "image/png"), GALLERY / f"{source.name[:2]}.png")
            if "animation" in tags:
                (GALLERY / ANIMATIONS[source.name[:2]]).write_bytes(picture_in(cell, "image/gif"))


if __name__ == "__main__":
    main()
