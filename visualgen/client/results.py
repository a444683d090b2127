"""What the client returns: a file's bytes and its receipt, able to show themselves in Jupyter."""

import base64
import html
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from visualgen.files import PathLike, write_atomically
from visualgen.media.formats import MEDIA_TYPES, encode, format_of
from visualgen.media.images import encode_image, open_image
from visualgen.request.receipt import Receipt

SHOWN_WIDTH = 480


@dataclass(frozen=True, repr=False)
class Result:
    data: bytes
    format: str
    receipt: Receipt

    def _decode(self) -> np.ndarray:
        raise NotImplementedError

    def save(self, path: PathLike) -> Path:
        """Write the file as it came, or converted if the suffix names another format."""
        format, rate = format_of(path), self.receipt["request"].get("frame_rate") or 24
        return write_atomically(path, self.data if format == self.format else encode(self._decode(), format, rate))

    def __repr__(self) -> str:
        return f"<{self.format}, {len(self.data):,} bytes, seed {self.receipt['request']['seed']}>"

    def _page(self, tag: str) -> str:
        source = f"data:{MEDIA_TYPES.get(self.format, 'video/x-msvideo')};base64,{base64.b64encode(self.data).decode()}"
        label = html.escape(self.receipt["request"]["prompt"][:200])
        warnings = "".join(f"<p>Warning: {html.escape(warning)}</p>" for warning in self.receipt["warnings"])
        return tag.format(f'src="{source}" width="{SHOWN_WIDTH}"', label) + warnings


class Picture(Result):
    @cached_property
    def pixels(self) -> np.ndarray:
        """uint8 (H, W, 3)."""
        return np.array(open_image(self.data).convert("RGB"))

    def _decode(self) -> np.ndarray:
        return self.pixels[None]

    def _repr_html_(self) -> str:
        return self._page('<img {} alt="{}">')

    def _repr_png_(self) -> bytes:
        return self.data if self.format == "png" else encode_image(self.pixels, "png")


class Clip(Result):
    @cached_property
    def frames(self) -> np.ndarray:
        """uint8 (T, H, W, 3)."""
        from visualgen.media.video import decode_video  # PyAV is slow to import

        return decode_video(self.data)

    def _decode(self) -> np.ndarray:
        return self.frames

    def _repr_html_(self) -> str:
        return self._page('<video {} title="{}" controls autoplay loop muted playsinline></video>')
