"""The playground's widgets that ipywidgets lacks: buttons to upload and to copy, and the fields for input files.

The buttons need JavaScript, which anywidget ships to the page with no CDN.
"""

import base64
import hashlib
import html
import mimetypes
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import numpy as np
import traitlets
from PIL import Image
from traitlets.utils.bunch import Bunch

from visualgen.errors import RequestError
from visualgen.files import write_atomically
from visualgen.media.clips import InputClip, iter_frames, open_clip
from visualgen.media.images import MAX_IMAGE_BYTES, encode_image, open_image, portable_image, to_rgb

PIECE_BYTES = 1 << 20
UPLOADS = Path("outputs/uploads")
PREVIEW_SIZE = (160, 120)
MAX_CLIP_UPLOAD = 200 << 20  # the browser and the kernel each hold all of it

Files = tuple[Mapping[str, Any], ...]


class UploadButton(anywidget.AnyWidget):
    """Sends a file to the kernel in pieces. Jupyter drops the connection on a message of more than 10 MiB.

    `value` holds the file as ipywidgets' FileUpload does, and a program may set it. `on_files` gets each new
    value, and raises to refuse it. `on_status` gets a sentence on progress or failure.
    """

    value = traitlets.Tuple()  # not synced: it would travel as one message
    description = traitlets.Unicode().tag(sync=True)
    disabled = traitlets.Bool(False).tag(sync=True)
    accept = traitlets.Unicode("image/*").tag(sync=True)
    limit_bytes = traitlets.Int().tag(sync=True)
    piece_bytes = traitlets.Int(PIECE_BYTES).tag(sync=True)

    _esm = """
    async function upload(model, file, isLatest) {
      model.send({ event: "start", name: file.name, size: file.size });
      if (file.size > model.get("limit_bytes")) return;  // the kernel says so
      try {
        const content = await file.arrayBuffer();
        if (!isLatest()) return;
        const step = model.get("piece_bytes");
        for (let start = 0; start < content.byteLength; start += step) {
          model.send({ event: "piece" }, undefined, [content.slice(start, start + step)]);
        }
      } catch (error) {
        console.error(error);  // the kernel will find that bytes are missing
      }
      if (isLatest()) model.send({ event: "end" });
    }

    function render({ model, el }) {
      const accept = model.get("accept");
      const input = Object.assign(document.createElement("input"), { type: "file", accept, hidden: true });
      const button = document.createElement("button");
      button.className = "jupyter-widgets jupyter-button widget-button";
      button.textContent = model.get("description");
      button.onclick = () => input.click();

      let latest;
      input.onchange = () => {
        const file = input.files[0];
        input.value = "";  // or choosing the same file again would do nothing
        if (!file) return;
        latest = file;
        upload(model, file, () => latest === file);
      };

      const showDisabled = () => (button.disabled = model.get("disabled"));
      model.on("change:disabled", showDisabled);
      showDisabled();
      el.append(button, input);
    }

    export default { render };
    """

    def __init__(self, on_files: Callable[[Files], None], on_status: Callable[[str], None], **traits: Any) -> None:
        super().__init__(**traits)
        self._on_files = on_files
        self._on_status = on_status
        self.arriving: str | None = None  # the name of the file that is on its way
        self._size = 0
        self._content = bytearray()
        self.on_msg(self._receive)

    def choose(self, name: str, data: bytes) -> None:
        """Make this file the value. If it is refused, say why, and keep the one from before."""
        file = Bunch(
            name=name,
            type=mimetypes.guess_type(name)[0] or "",
            size=len(data),
            content=memoryview(data),
            last_modified=datetime.now(UTC),
        )
        try:
            self.value = (file,)
        except (RequestError, OSError) as error:
            self._on_status(f"{name} was not used: {error}")

    def abandon(self) -> None:
        """Forget the file that is on its way, and ignore the rest of it."""
        self.arriving = None
        self._content = bytearray()

    @traitlets.validate("value")
    def _offer(self, proposal: Bunch) -> Files:
        """Offer a new value to `on_files`. This is a validator, since an observer would run too late to refuse it."""
        self._on_files(proposal.value)
        return proposal.value

    def _receive(self, widget: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        if message["event"] == "start":
            self._begin(message["name"], message["size"])
        elif self.arriving and message["event"] == "piece":
            self._content += buffers[0]
            self._on_status(f"Uploading {self.arriving}: {len(self._content) / self._size:.0%}")
        elif self.arriving:
            self._finish(self.arriving)

    def _begin(self, name: str, size: int) -> None:
        self.abandon()
        if size > self.limit_bytes:
            self._on_status(f"{name} was not used: it is larger than the limit of {self.limit_bytes >> 20} MiB")
            return
        self.arriving = name
        self._size = size
        self._on_status(f"Uploading {name}")

    def _finish(self, name: str) -> None:
        try:
            if len(self._content) == self._size:
                self.choose(name, bytes(self._content))
            else:
                self._on_status(f"{name} was not used: only part of it arrived. Choose it again")
        finally:
            self.abandon()


class CopyButton(anywidget.AnyWidget):
    """Puts `text` on the clipboard of the browser's machine, and says whether it could."""

    description = traitlets.Unicode().tag(sync=True)
    text = traitlets.Unicode().tag(sync=True)

    _esm = """
    // navigator.clipboard exists only on https and localhost, and Jupyter is often reached by plain http.
    function copyBySelection(text, parent) {
      const area = Object.assign(document.createElement("textarea"), { value: text });
      area.style = "position: fixed; opacity: 0";
      parent.append(area);
      area.select();
      const copied = document.execCommand("copy");
      area.remove();
      return copied;
    }

    async function copy(text, parent) {
      try {
        await navigator.clipboard.writeText(text);
        return true;
      } catch {
        return copyBySelection(text, parent);
      }
    }

    function render({ model, el }) {
      const button = document.createElement("button");
      button.className = "jupyter-widgets jupyter-button widget-button";
      button.textContent = model.get("description");
      const outcome = Object.assign(document.createElement("div"), { role: "status" });
      outcome.style = "max-width: 148px; margin-left: 4px; color: var(--jp-widgets-color)";

      button.onclick = async () => {
        const copied = await copy(model.get("text"), el);
        outcome.textContent = copied ? "Copied" : "Could not copy: select the code below and press Ctrl+C";
      };
      model.on("change:text", () => (outcome.textContent = ""));
      el.append(button, outcome);
    }

    export default { render };
    """


def as_text(text: str) -> str:
    """Write HTML that shows the text as it is."""
    return f'<div style="white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.4">{html.escape(text)}</div>'


def draw_preview(image: Image.Image, caption: str) -> str:
    """Write HTML with a small copy of a picture, above a caption."""
    image.thumbnail(PREVIEW_SIZE)
    encoded = base64.b64encode(encode_image(np.asarray(image), "png")).decode()
    return f'<img src="data:image/png;base64,{encoded}" alt="The first frame" style="display: block">{as_text(caption)}'


def keep_upload(name: str, data: bytes, suffix: str) -> Path:
    """Write a file where a copied request can find it. The digest keeps two files of one name apart."""
    stem = re.sub(r"[^\w-]+", "_", Path(name).stem)[:40]
    digest = hashlib.sha256(data).hexdigest()[:8]
    return write_atomically(UPLOADS.absolute() / f"{stem}-{digest}{suffix}", data)


class FileField(ABC):
    """A field in which a reader uploads a file, sees it and removes it.

    `path` is the chosen file on the kernel's machine, or None. `on_change` is called when it changes.
    """

    def __init__(self, on_change: Callable[[], None], when_empty: str, **button: Any) -> None:
        self.path: Path | None = None
        self._on_change = on_change
        self._when_empty = as_text(when_empty)
        self.upload = UploadButton(self._use_files, self._show_status, **button)
        self.remove = widgets.Button(description="Remove it", disabled=True)
        self.preview = widgets.HTML(self._when_empty)
        self.message = widgets.HTML()
        buttons = widgets.HBox([self.upload, self.remove], layout={"flex_flow": "row wrap"})
        self.box = widgets.VBox([buttons, self.message, self.preview])
        self.remove.on_click(self._remove_upload)

    @abstractmethod
    def _keep(self, name: str, data: bytes) -> tuple[Path, str]:
        """Save the file, and return its path and a preview's HTML. Raise if the server would refuse it."""

    def _remove_upload(self, button: object) -> None:
        self.upload.value = ()

    def _use_files(self, files: Files) -> None:
        """Follow the button's new value. Raises, with nothing changed, if the file cannot be used."""
        if not files:
            self._clear()
            return
        file = files[0]
        self.path, preview = self._keep(file["name"], bytes(file["content"]))
        self._on_change()
        self.remove.disabled = False
        self.message.value = ""
        self.preview.value = preview

    def _show_status(self, text: str) -> None:
        self.message.value = f"<strong>{as_text(text)}</strong>"
        self.remove.disabled = False  # it also gives up an upload that has stalled

    def _clear(self) -> None:
        self.upload.abandon()
        self.path = None
        self._on_change()
        self.remove.disabled = True
        self.message.value = ""
        self.preview.value = self._when_empty


class FirstFrame(FileField):
    def __init__(self, on_change: Callable[[], None]) -> None:
        when_empty = f"No first frame. A picture may have up to {MAX_IMAGE_BYTES >> 20} MiB."
        super().__init__(on_change, when_empty, description="Upload first frame", limit_bytes=MAX_IMAGE_BYTES)

    def _keep(self, name: str, data: bytes) -> tuple[Path, str]:
        data = portable_image(data)
        image, _ = to_rgb(open_image(data))
        preview = draw_preview(image, f"{name}, {image.width}x{image.height}")
        return keep_upload(name, data, ".png" if data.startswith(b"\x89PNG") else ".jpg"), preview


class SourceClip(FileField):
    """`facts` holds the chosen clip's size, length and rate."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.facts: InputClip | None = None
        when_empty = f"No clip. One may have up to {MAX_CLIP_UPLOAD >> 20} MiB."
        button = {"description": "Upload a clip", "accept": "video/*,image/gif,.mkv", "limit_bytes": MAX_CLIP_UPLOAD}
        super().__init__(on_change, when_empty, **button)

    def _keep(self, name: str, data: bytes) -> tuple[Path, str]:
        clip = open_clip(data, "the clip")
        width, height = clip.size
        (first,) = iter_frames(clip, stop=1)
        preview = draw_preview(Image.fromarray(first), f"{name}, {width}x{height} with {clip.num_frames} frames")
        path = keep_upload(name, data, re.sub(r"[^\w.]", "", Path(name).suffix)[:12])
        self.facts = clip
        return path, preview
