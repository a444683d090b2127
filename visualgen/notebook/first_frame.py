"""The playground's field for a first frame: upload a picture, see it, remove it."""

import base64
import hashlib
import html
import re
from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets
import numpy as np

from visualgen.files import write_atomically
from visualgen.media.images import MAX_IMAGE_BYTES, encode_image, open_image, portable_image, to_rgb
from visualgen.notebook.buttons import Files, UploadButton

UPLOADS = Path("outputs/uploads")
PREVIEW_SIZE = (160, 120)
NO_FRAME = f"Without one, the model draws the scene. A picture may have up to {MAX_IMAGE_BYTES >> 20} MiB."


def as_text(text: str) -> str:
    """HTML that shows the text as it is."""
    return f'<div style="white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.4">{html.escape(text)}</div>'


def draw_preview(name: str, data: bytes) -> str:
    """HTML with a small copy of the picture, read as the server reads it. Raises if the server would refuse it."""
    image, _ = to_rgb(open_image(data))
    caption = as_text(f"{name}, {image.width}x{image.height}")
    image.thumbnail(PREVIEW_SIZE)
    encoded = base64.b64encode(encode_image(np.asarray(image), "png")).decode()
    return f'<img src="data:image/png;base64,{encoded}" alt="The first frame" style="display: block">{caption}'


def keep_upload(name: str, data: bytes) -> Path:
    """Write a PNG or JPEG where a copied request can find it. The digest keeps two files of one name apart."""
    stem = re.sub(r"[^\w-]+", "_", Path(name).stem)[:40]
    digest = hashlib.sha256(data).hexdigest()[:8]
    suffix = "png" if data.startswith(b"\x89PNG") else "jpg"
    return write_atomically(UPLOADS.absolute() / f"{stem}-{digest}.{suffix}", data)


class FirstFrame:
    """`path` is the chosen picture's file on the kernel's machine, or None. `on_change` is called when it changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.path: Path | None = None
        self._on_change = on_change
        self.upload = UploadButton(self._take, self._say, description="Upload first frame", limit_bytes=MAX_IMAGE_BYTES)
        self.remove = widgets.Button(description="Remove it", disabled=True)
        self.preview = widgets.HTML(as_text(NO_FRAME))
        self.message = widgets.HTML()
        buttons = widgets.HBox([self.upload, self.remove], layout={"flex_flow": "row wrap"})
        self.box = widgets.VBox([buttons, self.message, self.preview])
        self.remove.on_click(lambda _: setattr(self.upload, "value", ()))

    def _take(self, files: Files) -> None:
        """Follow the button's new value. Raises, with nothing changed, if the picture cannot be used."""
        if not files:
            self._clear()
            return
        name = files[0]["name"]
        data = portable_image(bytes(files[0]["content"]))
        preview = draw_preview(name, data)
        self.path = keep_upload(name, data)
        self._on_change()
        self.remove.disabled = False
        self.message.value = ""
        self.preview.value = preview

    def _say(self, text: str) -> None:
        self.message.value = f"<strong>{as_text(text)}</strong>"
        self.remove.disabled = False  # it also gives up an upload that has stalled

    def _clear(self) -> None:
        self.upload.abandon()
        self.path = None
        self._on_change()
        self.remove.disabled = True
        self.message.value = ""
        self.preview.value = as_text(NO_FRAME)
