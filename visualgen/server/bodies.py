"""Reads a JSON or multipart request into plain fields, within a stated size."""

import asyncio
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import ClientDisconnect

from visualgen.errors import RequestError, quote
from visualgen.files import decode, parse_json
from visualgen.request.params import MediaRef
from visualgen.server.wire import JSON, MULTIPART

MAX_BODY_BYTES = 72 << 20  # the largest image, in base64, with room for the prompts
MAX_PARTS = 100
MAX_JSON_VALUES = 250_000  # counted by commas and brackets, of which the two prompts may hold 200,000
SILENCE_SECONDS = 60  # a stalled upload must not keep its place in the queue


async def read_body(request: Request) -> bytes:
    """Raises as soon as the body is known to be too long."""
    too_long = RequestError(f"the request body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_long
    body = bytearray()
    try:
        async with asyncio.timeout(SILENCE_SECONDS) as patience:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_long
                patience.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
    except TimeoutError:
        raise RequestError(f"no more of the body arrived for {SILENCE_SECONDS} s", status=408) from None
    except ClientDisconnect:
        raise RequestError("the connection closed before the body was complete") from None
    return bytes(body)


def json_object(data: bytes, rule: str) -> dict[str, Any]:
    if data.count(b",") + data.count(b"[") > MAX_JSON_VALUES:  # parsing holds the interpreter, and so health
        raise RequestError(f"{rule} of {MAX_JSON_VALUES:,} values at most", status=413)
    try:
        document = parse_json(decode(data))
    except ValueError as error:
        raise RequestError(f"{rule}: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"{rule} (got {quote(document)})")
    return document


def read_text_part(name: str, data: bytes) -> Any:
    """`curl -F prompt=<file` sends a file as it was saved, so parts are decoded as files are."""
    if name in ("extra_params", "extra_args"):
        return json_object(data, f"{name!r} must be a JSON object string")
    try:
        text = decode(data)
        return parse_json(text) if name.endswith("_reference") and text.lstrip().startswith(("{", "[")) else text
    except ValueError as error:
        raise RequestError(f"{quote(name)} cannot be read: {error}") from None


def read_multipart(body: bytes, boundary: bytes) -> dict[str, Any]:
    if not boundary or b"--%s--" % boundary not in body:
        raise RequestError("the multipart body is cut short, or its boundary is not the one in the content type")
    if body.count(b"\r\n--" + boundary) > MAX_PARTS:
        raise RequestError(f"the multipart body has more than the limit of {MAX_PARTS} parts", status=413)
    fields: dict[str, Any] = {}

    def on_field(part: Field) -> None:
        name = (part.field_name or b"").decode(errors="replace")
        if part.value:
            fields[name] = read_text_part(name, part.value)

    def on_file(part: File) -> None:
        name = (part.field_name or b"").decode(errors="replace")
        if not name.endswith("_reference"):
            raise RequestError(f"{quote(name)} must be a text part, not a file (with curl, write < for @)", status=422)
        part.file_object.seek(0)
        fields[name] = MediaRef(part.file_object.read(), "bytes")

    try:
        parser = FormParser(
            MULTIPART, on_field, on_file, boundary=boundary, config={"MAX_MEMORY_FILE_SIZE": MAX_BODY_BYTES}
        )
        parser.write(body)
        parser.finalize()
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the multipart body cannot be read: {error}") from None
    return fields


async def read_fields(request: Request, accepted: tuple[str, ...]) -> dict[str, Any]:
    name, options = parse_options_header(request.headers.get("content-type"))
    kind = name.decode("latin-1").lower()
    if kind not in accepted:
        raise RequestError(f"Unsupported content-type {quote(kind)}: send {' or '.join(accepted)}")
    body = await read_body(request)
    if kind == JSON:  # a large body takes a while, and health must not wait for it
        return await run_in_threadpool(json_object, body, "the body must be a JSON object")
    return await run_in_threadpool(read_multipart, body, options.get(b"boundary", b""))
