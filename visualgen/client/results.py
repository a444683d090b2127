"""What the client returns: a file's bytes and its receipt, able to show themselves in Jupyter."""

import base64
import html
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from visualgen.files import PathLike, write_atomically
from visualgen.media.formats import CLIPS, MEDIA_TYPES, STILLS, decode, encode, format_of
from visualgen.media.images import encode_image
from visualgen.request.receipt import Receipt

SHOWN_WIDTH = 480


@dataclass(frozen=True, repr=False)
class Result:
    data: bytes
    format: str
    receipt: Receipt

    @cached_property
    def _frames(self) -> np.ndarray:
        return decode(self.data, self.format)

    def save(self, path: PathLike) -> Path:
        """Write the file as it came, or converted if the suffix names another format."""
        same = (format := format_of(path)) == self.format
        return write_atomically(path, self.data if same else encode(self._frames, format, self._frame_rate()))

    def _frame_rate(self) -> float | None:
        return None

    def __repr__(self) -> str:
        return f"<{self.format}, {len(self.data):,} bytes, seed {self.receipt['request']['seed']}>"

    def _page(self, tag: str) -> str:
        source = f"data:{MEDIA_TYPES[self.format]};base64,{base64.b64encode(self.data).decode()}"
        label = html.escape(self.receipt["request"]["prompt"][:200])
        warnings = "".join(f"<p>Warning: {html.escape(warning)}</p>" for warning in self.receipt["warnings"])
        return tag.format(f'src="{source}" width="{SHOWN_WIDTH}"', label) + warnings


class Picture(Result):
    @property
    def pixels(self) -> np.ndarray:
        """uint8 (H, W, 3)."""
        return self._frames[0]

    def _repr_html_(self) -> str | None:
        return self._page('<img {} alt="{}">') if self.format in STILLS else None

    def _repr_png_(self) -> bytes | None:
        if self.format == "pt":
            return None
        return self.data if self.format == "png" else encode_image(self.pixels, "png")


class Clip(Result):
    @property
    def frames(self) -> np.ndarray:
        """uint8 (T, H, W, 3)."""
        return self._frames

    def _frame_rate(self) -> float:
        from visualgen.media.video import read_frame_rate  # PyAV is slow to import

        request, own = self.receipt["request"], self.format in CLIPS and read_frame_rate(self.data)
        return own or request.get("frame_rate") or request.get("fps") or 24

    def _repr_html_(self) -> str | None:
        tag = '<video {} title="{}" controls autoplay loop muted playsinline></video>'
        return self._page(tag) if self.format in CLIPS else None
