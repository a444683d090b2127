"""What the client returns: a file's bytes and its receipt, able to show themselves in Jupyter."""

import base64
import contextlib
import html
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import requests

from visualgen.client.failures import describe_body
from visualgen.client.receipts import NO_NOTES, Notes, find_receipt
from visualgen.client.transport import Transport
from visualgen.errors import ServerError
from visualgen.files import PathLike, write_atomically
from visualgen.media.formats import (
    CLIPS,
    MEDIA_TYPES,
    STILLS,
    SoundAndActions,
    decode,
    decode_extras,
    encode,
    format_of,
)
from visualgen.media.images import encode_image
from visualgen.media.readers.tensors import TensorFile
from visualgen.request.receipt import ReceiptJson

SHOWN_WIDTH = 480
SHOWN_ROWS = 5
MOST_SHOWN_BYTES = 100 << 20  # a notebook that holds more may not open again
DEFAULT_FRAME_RATE = 24
LOST_SOUND = (
    "the clip has no sound, as trtllm-serve leaves it out of an AVI, which it sends when it lacks ffmpeg: "
    'ask for format="safetensors", and save that as mp4'
)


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
        return write_atomically(path, self._convert(format))

    def _convert(self, format: str) -> bytes:
        return encode(self._frames, format, None)

    def __repr__(self) -> str:
        return f"<{self.format}, {len(self.data):,} bytes, seed {self.receipt['request']['seed']}>"

    def _tag(self, template: str, data: bytes, format: str) -> str:
        """Fill in an HTML tag's `source`, `width` and `label`."""
        source = f"data:{MEDIA_TYPES[format]};base64,{base64.b64encode(data).decode()}"
        label = html.escape(self.receipt["request"]["prompt"][:200])
        return template.format(source=source, width=SHOWN_WIDTH, label=label)

    def _shown_warnings(self) -> str:
        return "".join(f"<p>Warning: {html.escape(warning)}</p>" for warning in self.receipt["warnings"])


class Picture(MediaResult):
    """A still that a server has made."""

    @property
    def pixels(self) -> np.ndarray:
        """The decoded picture, as uint8 (H, W, 3)."""
        return self._frames[0]

    def _repr_html_(self) -> str | None:
        if self.format not in STILLS:
            return None
        picture = self._tag('<img src="{source}" width="{width}" alt="{label}">', self.data, self.format)
        return picture + self._shown_warnings()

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

    @cached_property
    def _extras(self) -> SoundAndActions:
        return decode_extras(self.data, self.format)

    @property
    def audio(self) -> np.ndarray | None:
        """The sound, as float32 (channels, samples) within -1..1, or None."""
        return self._extras.audio

    @property
    def sample_rate(self) -> int | None:
        return self._extras.sample_rate

    @property
    def actions(self) -> np.ndarray | None:
        """The actions, as float32 (steps, width) in `units`, or None. Row i leads from frame i to frame i + 1."""
        return self._extras.action

    @property
    def units(self) -> str | None:
        """The space that `actions` are in: "physical" or "model". Unless a call converted them, it is the model's."""
        if self.actions is None:
            return None
        return (self.receipt.get("units") or {}).get("units", "model")

    def _frame_rate(self) -> float:
        """Return the file's own frame rate, or else the request's."""
        from visualgen.media.video import read_frame_rate  # PyAV is slow to import

        file_rate = None
        if self.format in CLIPS:
            file_rate = read_frame_rate(self.data)
        elif self.format == "safetensors":
            file_rate = read_tensor_rate(self.data)
        request = self.receipt["request"]
        return file_rate or request.get("frame_rate") or request.get("fps") or DEFAULT_FRAME_RATE

    def _convert(self, format: str) -> bytes:
        """Encode the clip again, with its sound. Only safetensors has a place for actions."""
        labels = self.receipt.get("units")
        data = encode(self._frames, format, self._frame_rate(), **self._extras._asdict(), action_labels=labels)
        if format in STILLS and self.audio is not None:
            warnings.warn(f"{format} holds no sound, so it was left out: use mp4", stacklevel=3)
        return data

    def _repr_html_(self) -> str | None:
        if self.format == "pt":
            return None
        return self._player() + self._action_table() + self._shown_warnings()

    def _player(self, *, loop: bool = True) -> str:
        """Show the clip as an MP4, which browsers play. They start one unasked only if it is muted."""
        data = self.data if self.format == "mp4" else self._convert("mp4")
        if len(data) > MOST_SHOWN_BYTES:
            return f"<p>This clip of {len(data) >> 20:,} MiB is too large to show here: save it, and open the file.</p>"
        playing = ""
        if self.audio is None:
            playing = "autoplay loop muted " if loop else "autoplay muted "
        template = '<video src="{source}" width="{width}" title="{label}" controls ' + playing + "playsinline></video>"
        return self._tag(template, data, "mp4")

    def _action_table(self) -> str:
        """Show the first rows of the actions, under a caption that names their units."""
        if self.actions is None:
            return ""
        steps, width = self.actions.shape
        caption = f"{steps} actions, in " + ("physical units" if self.units == "physical" else "the model's units")
        if steps > SHOWN_ROWS:
            caption += f". The first {SHOWN_ROWS}:"
        rows = ["<th>step</th>" + "".join(f"<th>{channel}</th>" for channel in range(width))]
        for step, action in enumerate(self.actions[:SHOWN_ROWS]):
            rows.append(f"<th>{step}</th>" + "".join(f"<td>{value:.4f}</td>" for value in action))
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f'<p>{caption}</p><div style="overflow-x: auto"><table style="text-align: right">{table}</table></div>'


@dataclass(frozen=True, repr=False)
class LongRollout(Clip):
    """A clip whose frames are too many for a tensor file. `data` is an MP4, and its actions are held beside that."""

    rows: np.ndarray

    @cached_property
    def _extras(self) -> SoundAndActions:
        return SoundAndActions(action=self.rows)


def read_tensor_rate(data: bytes) -> float | None:
    """Return the frame rate that a safetensors file states in its header, as both servers' do."""
    rate = TensorFile(data).metadata.get("frame_rate")
    return float(rate) if rate else None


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


def read_picture(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> Picture:
    """Take the still out of the image route's reply. `body` is the request, for a server without receipts."""
    data = b""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        item = reply.json()["data"][0]
        data = base64.b64decode(item["b64_json"], validate=True)
    format = detect_format(data)
    if format is None:
        raise ServerError(f"{transport.url} answered with no image: {describe_body(reply)}")
    return Picture(data, format, find_receipt(transport, reply, body))


def read_clip(transport: Transport, reply: requests.Response, body: dict[str, Any], notes: Notes = NO_NOTES) -> Clip:
    """Take the clip out of a video route's reply. `body` is the request, for a server without receipts."""
    format = detect_format(reply.content)
    if format is None:
        raise ServerError(f"{transport.url} answered with no video: {describe_body(reply)}")
    clip = Clip(reply.content, format, notes.added_to(find_receipt(transport, reply, body)))
    extras = body.get("extra_params")
    if format == "avi" and isinstance(extras, dict) and extras.get("enable_audio") and clip.audio is None:
        clip.receipt["warnings"].append(LOST_SOUND)
        warnings.warn(LOST_SOUND, stacklevel=4)
    return clip
