"""Receives a request's body within the limits, and parses it into plain fields."""

import asyncio
import contextlib
import io
import itertools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import ClientDisconnect

from visualgen.errors import RequestError, excerpt, quote
from visualgen.files import decode, parse_json
from visualgen.request.limits import MAX_FORM_BYTES, MAX_JSON_VALUES, MAX_TEXT_BYTES
from visualgen.request.params import MediaRef
from visualgen.server.wire import JSON, MULTIPART
from visualgen.server.worker import StorageError

MAX_BYTES_IN_MEMORY = 16 << 20  # a longer body waits on disk until all of it has arrived
MAX_PARTS = 100
MAX_SILENCE_SECONDS = 60  # a stalled upload must not keep its place in the queue
PIECE_BYTES = 1 << 20  # what is parsed at a time, so that other threads get their turn
VALUE_MARKS = (b",", b"[", b"{")
COMPRESSIONS = ("gzip", "deflate", "br", "zstd")
UPLOAD_ADVICE = "send a large video as a file in a form, as video_reference or control_reference"
BODY_LIMITS = {JSON: MAX_TEXT_BYTES, MULTIPART: MAX_FORM_BYTES}

HoldBytes = Callable[[int], None]  # is told of the bytes that a request brings, and may refuse them

# Bodies of very many values take turns on one thread. Side by side, each would take a share of the GIL from the rest.
MANY_VALUES = 10_000
_SLOW_PARSER = ThreadPoolExecutor(1, "slow-parser")


class UnparsedBody(NamedTuple):
    values: int  # as `count_values` counts them
    parse: Callable[[], dict[str, Any]]


async def read_fields(
    request: Request, content_types: tuple[str, ...], hold: HoldBytes, folder: Path
) -> dict[str, Any]:
    """Read a JSON or multipart body into plain fields. A long one passes through a nameless file in `folder`."""
    header, options = parse_options_header(request.headers.get("content-type"))
    content_type = header.decode("latin-1").lower()
    if content_type not in content_types:
        raise RequestError(f"Unsupported content-type {quote(content_type)}: send {' or '.join(content_types)}")
    encoding = request.headers.get("content-encoding", "")
    if encoding.lower() in COMPRESSIONS:
        raise RequestError(f"Content-Encoding {quote(encoding)} is not read: send the body uncompressed")
    try:
        with tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY, dir=str(folder)) as body:
            await read_body(request, content_type, body, hold)
            if content_type == JSON:
                unparsed = await run_in_threadpool(load_json_body, body)
            else:
                unparsed = await run_in_threadpool(split_multipart, body, options.get(b"boundary", b""))
    except OSError as error:
        raise StorageError(f"the server's storage failed to take the upload: {error.strerror}") from None
    if unparsed.values > MANY_VALUES:
        return await asyncio.get_running_loop().run_in_executor(_SLOW_PARSER, unparsed.parse)
    return await run_in_threadpool(unparsed.parse)


async def read_body(request: Request, content_type: str, body: IO[bytes], hold: HoldBytes) -> None:
    """Receive a body into a file, and refuse it as soon as it is known to be too long or has stalled."""
    limit = BODY_LIMITS[content_type]
    advice = UPLOAD_ADVICE if content_type == JSON else "cut the video shorter, or compress it more"
    too_long = RequestError(f"the request body is larger than the limit of {limit >> 20} MiB: {advice}", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_long
    received = 0
    try:
        async with asyncio.timeout(MAX_SILENCE_SECONDS) as timeout:
            async for data in request.stream():
                received += len(data)
                if received > limit:
                    raise too_long
                hold(len(data))
                if received > MAX_BYTES_IN_MEMORY:
                    await run_in_threadpool(body.write, data)
                else:
                    body.write(data)
                timeout.reschedule(asyncio.get_running_loop().time() + MAX_SILENCE_SECONDS)
    except TimeoutError:
        raise RequestError(f"no more of the body arrived for {MAX_SILENCE_SECONDS} s", status=408) from None
    except ClientDisconnect:
        raise RequestError("the connection closed before the body was complete") from None


def load_json_body(body: IO[bytes]) -> UnparsedBody:
    body.seek(0)
    data = body.read()
    requirement = "the body must be a JSON object"
    values = count_values(data)
    check_value_count(values, requirement)
    return UnparsedBody(values, partial(parse_json_object, data, requirement))


def parse_json_object(data: bytes, requirement: str) -> dict[str, Any]:
    """Parse a JSON object. A refusal starts with `requirement`."""
    try:
        document = parse_json(decode(data))
    except ValueError as error:
        raise RequestError(f"{requirement}: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"{requirement} (got {quote(document)})")
    return document


def count_values(data: bytes) -> int:
    """Count the values in JSON without parsing it, by its commas and brackets. It stops once past the limit."""
    values = 0
    for start in range(0, len(data), PIECE_BYTES):
        values += sum(data.count(mark, start, start + PIECE_BYTES) for mark in VALUE_MARKS)
        if values > MAX_JSON_VALUES:
            break
    return values


def check_value_count(values: int, requirement: str) -> None:
    """Refuse a request that has too many values to be parsed quickly."""
    if values > MAX_JSON_VALUES:
        raise RequestError(
            f"{requirement} of {MAX_JSON_VALUES:,} values at most. Each row of extra_params.action counts, and "
            "each number in it: send a longer rollout in several requests",
            status=413,
        )


def split_multipart(body: IO[bytes], boundary: bytes) -> UnparsedBody:
    """Split a form into its parts. An empty text part counts as absent, and a repeated part keeps its last value."""
    closing_line = b"--" + boundary + b"--"
    body.seek(max(body.tell() - PIECE_BYTES, 0))
    if not boundary or closing_line not in body.read():
        raise RequestError("the multipart body is cut short, or its boundary is not the one in the content type")
    parts: dict[str, bytes | MediaRef] = {}
    part_numbers = itertools.count(1)
    values = 0

    def name_next_part(part: Field | File) -> str:
        if next(part_numbers) > MAX_PARTS:
            raise RequestError(f"the multipart body has more than the limit of {MAX_PARTS} parts", status=413)
        return (part.field_name or b"").decode(errors="replace")

    def on_field(part: Field) -> None:
        nonlocal values
        name = name_next_part(part)
        if not part.value:
            return
        if not name.endswith("prompt"):  # any other part may be read as JSON, and the limit is for all together
            values += count_values(part.value)
            check_value_count(values, f"with {quote(name)}, the form must be text")
        parts[name] = part.value

    def on_file(part: File) -> None:
        name = name_next_part(part)
        if not name.endswith("_reference"):
            raise RequestError(f"{quote(name)} must be a text part, not a file (with curl, write < for @)", status=422)
        with cast(io.BytesIO, part.file_object) as file:
            parts[name] = MediaRef(file.getvalue(), "bytes")  # which, unlike `read`, makes no copy

    try:
        parser = FormParser(
            MULTIPART, on_field, on_file, boundary=boundary, config={"MAX_MEMORY_FILE_SIZE": MAX_FORM_BYTES}
        )
        body.seek(0)
        while piece := body.read(PIECE_BYTES):
            parser.write(piece)
        parser.finalize()
    except RequestError:  # it is a ValueError too, but has its message already
        raise
    except ValueError as error:
        raise RequestError(f"the multipart body cannot be read: {excerpt(error)}") from None
    return UnparsedBody(values, partial(parse_parts, parts))


def parse_parts(parts: dict[str, bytes | MediaRef]) -> dict[str, Any]:
    return {name: parse_text_part(name, part) if isinstance(part, bytes) else part for name, part in parts.items()}


def parse_text_part(name: str, data: bytes) -> Any:
    """Decode a part as a file would be, since `curl -F prompt=<file` sends a file as it was saved."""
    if len(data) > MAX_TEXT_BYTES:
        limit = f"the limit of {MAX_TEXT_BYTES >> 20} MiB for text"
        raise RequestError(f"{quote(name)} is larger than {limit}: {UPLOAD_ADVICE}", status=413)
    if name in ("extra_params", "extra_args"):
        return parse_json_object(data, f"{name!r} must be a JSON object string")
    try:
        text = decode(data)
        if name.endswith("_reference") and text.lstrip().startswith(("{", "[")):
            return parse_json(text)
        if name.startswith(("extra_params[", "extra_args[")) and text.startswith(("{", "[")):
            with contextlib.suppress(ValueError):  # then it is text, and the key's own check says if that will do
                return parse_json(text)
        return text
    except ValueError as error:
        raise RequestError(f"{quote(name)} cannot be read: {error}") from None
