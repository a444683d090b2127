"""Copies each notebook's result from its executed copy into assets/gallery, for pages that cannot run it.

The cell tagged `gallery` gives the picture that opens its notebook, and the one tagged `animation` gives the README's.
"""

import base64
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[1]
GALLERY = ROOT / "assets/gallery"


def picture_in(cell: nbformat.NotebookNode, kind: str) -> bytes:
    (encoded,) = (output.data[kind] for output in cell.outputs if kind in output.get("data", {}))
    return base64.b64decode(encoded)


def main() -> None:
    for source in sorted((ROOT / "cookbooks").glob("*.ipynb")):
        for cell in nbformat.read(ROOT / "outputs/notebooks" / source.name, 4).cells:
            tags = cell.metadata.get("tags", [])
            if "gallery" in tags:
                (GALLERY / f"{source.name[:2]}.png").write_bytes(picture_in(cell, "image/png"))
            if "animation" in tags:
                (GALLERY / "clips.gif").write_bytes(picture_in(cell, "image/gif"))


if __name__ == "__main__":
    main()
