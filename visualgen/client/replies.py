"""From a server's reply to a picture or a clip, with its receipt."""

import base64
import contextlib
import hashlib
from typing import Any
from urllib.parse import quote as quote_url

import requests

from visualgen.client.results import Clip, Picture
from visualgen.client.transport import Transport
from visualgen.errors import ServerError
from visualgen.hints import quote
from visualgen.request.receipt import RECEIPT_HEADER, Receipt, blank_receipt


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


def find_receipt(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> Receipt:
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
