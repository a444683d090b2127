"""What the client returns: a file's bytes and its receipt, able to show themselves in Jupyter."""

import base64
import contextlib
import hashlib
import html
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote as quote_url

import numpy as np
import requests

from visualgen.client.transport import Transport
from visualgen.errors import ServerError, quote
from visualgen.files import PathLike, write_atomically
from visualgen.media.formats import CLIPS, MEDIA_TYPES, STILLS, decode, encode, format_of
from visualgen.media.images import encode_image
from visualgen.request.receipt import RECEIPT_HEADER, ReceiptJson, blank_receipt

SHOWN_WIDTH = 480
DEFAULT_FRAME_RATE = 24


@dataclass(frozen=True, repr=False)
class MediaResult:
    """A file that a server has made, and its receipt."""

    data: bytes
    format: str
    receipt: ReceiptJson

    @cached_property
    def _frames(self) -> np.ndarray:
        return decode(self.data, self.format)

    def save(self, path: PathLike) -> Path:
        """Write the file as it came, or converted if the suffix names another format."""
        format = format_of(path)
        if format == self.format:
            return write_atomically(path, self.data)
        return write_atomically(path, encode(self._frames, format, self._frame_rate()))

    def _frame_rate(self) -> float | None:
        return None

    def __repr__(self) -> str:
        return f"<{self.format}, {len(self.data):,} bytes, seed {self.receipt['request']['seed']}>"

    def _html(self, template: str) -> str:
        """Fill in an HTML tag's `source`, `width` and `label`, and put the receipt's warnings after it."""
        source = f"data:{MEDIA_TYPES[self.format]};base64,{base64.b64encode(self.data).decode()}"
        label = html.escape(self.receipt["request"]["prompt"][:200])
        warnings = "".join(f"<p>Warning: {html.escape(warning)}</p>" for warning in self.receipt["warnings"])
        return template.format(source=source, width=SHOWN_WIDTH, label=label) + warnings


class Picture(MediaResult):
    """A still that a server has made."""

    @property
    def pixels(self) -> np.ndarray:
        """The decoded picture, as uint8 (H, W, 3)."""
        return self._frames[0]

    def _repr_html_(self) -> str | None:
        if self.format not in STILLS:
            return None
        return self._html('<img src="{source}" width="{width}" alt="{label}">')

    def _repr_png_(self) -> bytes | None:
        if self.format == "pt":
            return None
        return self.data if self.format == "png" else encode_image(self.pixels, "png")


class Clip(MediaResult):
    """A clip that a server has made."""

    @property
    def frames(self) -> np.ndarray:
        """The decoded frames, as uint8 (T, H, W, 3)."""
        return self._frames

    def _frame_rate(self) -> float:
        """Return the file's own frame rate, or else the request's."""
        from visualgen.media.video import read_frame_rate  # PyAV is slow to import

        if self.format in CLIPS:
            file_rate = read_frame_rate(self.data)
            if file_rate:
                return file_rate
        request = self.receipt["request"]
        return request.get("frame_rate") or request.get("fps") or DEFAULT_FRAME_RATE

    def _repr_html_(self) -> str | None:
        if self.format not in CLIPS:
            return None
        return self._html(
            '<video src="{source}" width="{width}" title="{label}" controls autoplay loop muted playsinline></video>'
        )


def detect_format(data: bytes) -> str | None:
    """Tell a file's format by its first bytes. It may not be the one asked for: trtllm-serve can fall back to AVI."""
    has_signature = {
        "png": data[:4] == b"\x89PNG",
        "jpeg": data[:2] == b"\xff\xd8",
        "webp": data[8:12] == b"WEBP",
        "mp4": data[4:8] == b"ftyp",
        "avi": data[8:12] == b"AVI ",
        "pt": data[:4] == b"PK\x03\x04",
        "safetensors": data[6:10] == b'\0\0{"',
    }
    for format, matches in has_signature.items():
        if matches:
            return format
    return None


def find_receipt(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> ReceiptJson:
    """Fetch the server's receipt, or else write down what the client knows. A lost receipt must not cost the result."""
    warnings = []
    receipt_id = reply.headers.get(RECEIPT_HEADER)
    if receipt_id:
        with contextlib.suppress(ServerError, ValueError):
            found = transport.send("GET", f"/v1/receipts/{quote_url(receipt_id, safe='')}")
            if found.status_code == 200:
                return found.json()
        warnings.append("the server's receipt could not be fetched")

    request = dict(body)
    image = None
    reference = body.get("image_reference")
    if isinstance(reference, dict) and reference.get("format") == "base64":
        del request["image_reference"]
        _, _, content = reference["content"].rpartition(",")  # without the head of a data: URI
        image = {"sha256": hashlib.sha256(base64.b64decode(content)).hexdigest()}
    return blank_receipt() | {
        "request": request,
        "input_image": image,
        "warnings": warnings,
        "seconds": {"round_trip": round(reply.elapsed.total_seconds(), 4)},
    }


def read_picture(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> Picture:
    """Take the still out of the image route's reply. `body` is the request, for a server without receipts."""
    data = b""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        item = reply.json()["data"][0]
        data = base64.b64decode(item["b64_json"], validate=True)
    format = detect_format(data)
    if format is None:
        raise ServerError(f"{transport.url} answered with no image: {quote(reply.text)}")
    return Picture(data, format, find_receipt(transport, reply, body))


def read_clip(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> Clip:
    """Take the clip out of a video route's reply. `body` is the request, for a server without receipts."""
    format = detect_format(reply.content)
    if format is None:
        raise ServerError(f"{transport.url} answered with no video: {quote(reply.content[:200])}")
    return Clip(reply.content, format, find_receipt(transport, reply, body))
