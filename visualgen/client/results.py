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


@dataclass(frozen=True, repr=False)
class Result:
    data: bytes
    format: str
    receipt: ReceiptJson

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


def sniff(data: bytes) -> str | None:
    """What came need not be what was asked for: trtllm-serve without ffmpeg sends AVI."""
    signs = {
        "png": data[:4] == b"\x89PNG",
        "jpeg": data[:2] == b"\xff\xd8",
        "webp": data[8:12] == b"WEBP",
        "mp4": data[4:8] == b"ftyp",
        "avi": data[8:12] == b"AVI ",
        "pt": data[:4] == b"PK\x03\x04",
        "safetensors": data[6:10] == b'\0\0{"',
    }
    return next((format for format, seen in signs.items() if seen), None)


def find_receipt(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> ReceiptJson:
    """The server's, or else what the client itself knows. A lost receipt must not cost the result."""
    if receipt_id := reply.headers.get(RECEIPT_HEADER):
        with contextlib.suppress(ServerError, ValueError):
            found = transport.send("GET", f"/v1/receipts/{quote_url(receipt_id, safe='')}")
            if found.status_code == 200:
                return found.json()
    request, image = dict(body), None
    if isinstance(reference := body.get("image_reference"), dict) and reference.get("format") == "base64":
        content = request.pop("image_reference")["content"].rpartition(",")[2]
        image = {"sha256": hashlib.sha256(base64.b64decode(content)).hexdigest()}
    return blank_receipt() | {
        "request": request,
        "input_image": image,
        "warnings": ["the server's receipt could not be fetched"] if receipt_id else [],
        "seconds": {"round_trip": round(reply.elapsed.total_seconds(), 4)},
    }


def read_picture(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> Picture:
    data = b""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        data = base64.b64decode(reply.json()["data"][0]["b64_json"], validate=True)
    if not (format := sniff(data)):
        raise ServerError(f"{transport.url} answered with no image: {quote(reply.text)}")
    return Picture(data, format, find_receipt(transport, reply, body))


def read_clip(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> Clip:
    if not (format := sniff(reply.content)):
        raise ServerError(f"{transport.url} answered with no video: {quote(reply.content[:200])}")
    return Clip(reply.content, format, find_receipt(transport, reply, body))
