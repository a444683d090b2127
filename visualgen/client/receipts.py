"""A result's receipt: the server's, or else the client's own, with what only the client knows."""

import base64
import contextlib
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote as quote_url

import requests

from visualgen.client.transport import QUICK_SECONDS, Transport
from visualgen.client.uploads import Uploads
from visualgen.errors import ServerError
from visualgen.media.clips import InputClip
from visualgen.request.modes import HINT_KINDS
from visualgen.request.receipt import RECEIPT_HEADER, ClipRecord, Receipt, ReceiptJson, blank_receipt


@dataclass(frozen=True)
class Notes:
    """What the client did before it sent a request."""

    source: InputClip | None = None  # the caller's clip, of which the server may have got a part, or a copy
    warnings: tuple[str, ...] = ()
    units: dict[str, Any] | None = None
    conversions: tuple[str, ...] = ()  # that the source went through on its way to the server

    def warning(self, *more: str) -> "Notes":
        """Return these notes with more warnings."""
        return replace(self, warnings=(*self.warnings, *more))

    def sending(self, uploads: Uploads) -> "Notes":
        """Return these notes with what the uploads have lost."""
        return replace(self.warning(*uploads.warnings), conversions=uploads.conversions)

    def added_to(self, receipt: ReceiptJson) -> ReceiptJson:
        """Return the receipt with these notes. A warning that the server gave too stands once."""
        receipt = receipt | {"warnings": list(dict.fromkeys([*self.warnings, *receipt["warnings"]]))}
        if self.source:
            source = ClipRecord.model_validate(self.source, from_attributes=True).model_dump(mode="json")
            source["conversions"] += self.conversions
            upload = receipt.get("input_video")
            if upload and upload["sha256"] != source["sha256"]:  # a replay must give the model that very copy
                source["upload"] = upload
            receipt["input_video"] = source
        if self.units:
            receipt["units"] = self.units
        return receipt


NO_NOTES = Notes()


def find_receipt(transport: Transport, reply: requests.Response, body: dict[str, Any]) -> ReceiptJson:
    """Fetch the server's receipt, or else write down what the client knows. A lost receipt must not cost the result."""
    own = own_receipt(body, reply.elapsed.total_seconds())
    receipt_id = reply.headers.get(RECEIPT_HEADER)
    if receipt_id:
        with contextlib.suppress(ServerError, ValueError):
            found = transport.persist("GET", f"/v1/receipts/{quote_url(receipt_id, safe='')}", timeout=QUICK_SECONDS)
            if found.status_code == 200:
                return completed(found.json(), own)
        own["warnings"].append("the server's receipt could not be fetched, or was not one")
    return own


def completed(receipt: Any, own: ReceiptJson) -> ReceiptJson:
    """Give a server's receipt every key that readers count on. Raises ValueError if a key holds the wrong kind."""
    Receipt.model_validate(receipt)
    return blank_receipt() | receipt | {"request": receipt.get("request") or own["request"]}


def own_receipt(body: dict[str, Any], seconds: float) -> ReceiptJson:
    """Write down a request's body, with a hash in place of each picture and clip."""
    request = dict(body)
    receipt = blank_receipt()
    for field, key in (("image_reference", "input_image"), ("video_reference", "input_video")):
        content = content_of(request.get(field))
        if content is not None:
            del request[field]
            receipt[key] = digest(content)
    if "input_reference" in request:
        request["input_reference"] = digest(request["input_reference"])
    if isinstance(request.get("extra_params"), Mapping):
        extras = request["extra_params"].items()
        request["extra_params"] = {key: describe_extra(key, value) for key, value in extras}
    return receipt | {"request": request, "seconds": {"round_trip": round(seconds, 4)}}


def content_of(reference: Any) -> bytes | str | None:
    """Return the file that a reference holds, or None for one that only says where it is."""
    if isinstance(reference, list) and len(reference) == 1:
        reference = reference[0]
    if isinstance(reference, Mapping) and reference.get("format") == "base64":
        return reference["content"]
    return reference if isinstance(reference, bytes) else None


def describe_extra(key: str, value: Any) -> Any:
    """Return the value of an `extra_params` key as JSON can hold it, and without any clip."""
    if key in HINT_KINDS and isinstance(value, Mapping) and value.get("control"):
        return {**value, "control": digest(value["control"])}
    if key in HINT_KINDS and isinstance(value, str):
        return digest(value)
    return value.tolist() if hasattr(value, "tolist") else value


def digest(content: Any) -> Any:
    """Name a file, in bytes or in base64, by its hash. Anything else stays as it is."""
    if isinstance(content, str):
        with contextlib.suppress(ValueError):
            _, _, text = content.rpartition(",")  # without the head of a data: URI
            content = base64.b64decode(text)
    return {"sha256": hashlib.sha256(content).hexdigest()} if isinstance(content, bytes) else content
