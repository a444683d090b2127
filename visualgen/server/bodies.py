"""Reads a JSON or multipart request into plain fields, within a stated size."""

from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from visualgen.errors import RequestError
from visualgen.files import decode, parse_json
from visualgen.hints import quote
from visualgen.request.params import MediaRef

MAX_BODY_BYTES = 72 << 20  # the largest image, in base64, with room for the prompts
JSON, MULTIPART = "application/json", "multipart/form-data"


def limited(request: Request) -> Request:
    """The same request, which raises as soon as its body is known to be too long."""
    too_long = RequestError(f"the request body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_long
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > MAX_BODY_BYTES:
            raise too_long
        return message

    return Request(request.scope, receive)


def json_object(text: str | bytes, rule: str) -> dict[str, Any]:
    try:
        document = parse_json(decode(text) if isinstance(text, bytes) else text)
    except ValueError as error:
        raise RequestError(f"{rule}: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"{rule} (got {quote(document)})")
    return document


async def read_part(name: str, part: str | UploadFile) -> Any:
    if not isinstance(part, str):
        if not name.endswith("_reference"):
            raise RequestError(
                f"{quote(name)} must be a text part, not a file (with curl, write < in place of @)", status=422
            )
        return MediaRef(await part.read(), "bytes")
    if name == "extra_params":
        return json_object(part, "'extra_params' must be a JSON object string")
    if name.endswith("_reference") and part.lstrip().startswith(("{", "[")):
        try:
            return parse_json(part)
        except ValueError as error:
            raise RequestError(f"{quote(name)} is not valid JSON: {error}") from None
    return part


async def read_fields(request: Request, *accepted: str) -> dict[str, Any]:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind not in accepted:
        raise RequestError(f"Unsupported content-type {quote(kind)}: send {' or '.join(accepted)}")
    try:
        if kind == JSON:
            return json_object(await limited(request).body(), "the body must be a JSON object")
        async with limited(request).form(max_files=8, max_fields=64, max_part_size=MAX_BODY_BYTES) as form:
            return {name: await read_part(name, part) for name, part in form.multi_items() if part != ""}
    except ClientDisconnect:
        raise RequestError("the connection closed before the body was complete") from None
    except HTTPException as error:
        raise RequestError(f"the multipart body cannot be read: {error.detail}") from None
