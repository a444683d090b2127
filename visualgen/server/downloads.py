"""Serves a stored result, whole or in ranges, so that a browser can seek in it and a download can be resumed."""

import os
from typing import BinaryIO

from fastapi import Response
from fastapi.responses import FileResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from visualgen.errors import RequestError, quote
from visualgen.media.formats import MEDIA_TYPES, format_of
from visualgen.server.replies import CHUNK_BYTES, attachment_header, result_headers
from visualgen.server.storage import StoredResult


class OpenFileResponse(FileResponse):
    """Starlette's reply with HEAD, Range and If-Range, for a file that is open and may since have been deleted."""

    chunk_size = CHUNK_BYTES

    def __init__(self, file: BinaryIO, headers: dict[str, str], media_type: str) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        # Starlette wants a path. This one leads to the open file, whatever has become of its name.
        super().__init__(f"/dev/fd/{file.fileno()}", headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the file and close it. A bad range is raised, so that its refusal has the body of all our errors."""

        async def send_or_raise(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                raise self._refuse_range(message["status"], Headers(scope=scope)["range"])
            await send(message)

        if not Headers(scope=scope).get("range", "bytes=").lower().startswith("bytes="):  # HTTP says to ignore it
            scope = {**scope, "headers": [header for header in scope["headers"] if header[0] != b"range"]}
        with self._file:
            await super().__call__(scope, receive, send_or_raise)

    def _refuse_range(self, status: int, asked: str) -> Exception:
        if status == 416:
            detail = f"Range {quote(asked)} is outside the file's {self._size} bytes"
            return HTTPException(status, detail, headers={"Content-Range": f"bytes */{self._size}"})
        return RequestError(f"Range must look like bytes=0-1023 (got {quote(asked)})")


def file_reply(result: StoredResult, *, as_attachment: bool) -> Response:
    """Answer with a stored file. It is opened now, so that deleting it cannot cut the download short."""
    try:
        file = result.path.open("rb")
    except FileNotFoundError:
        raise RequestError(f"{result.path.name} not found: it has been removed from the storage", status=404) from None
    headers = result_headers([result.receipt])
    headers["Cache-Control"] = "private"  # a proxy's cache must not go on showing a result that was deleted
    if as_attachment:
        headers |= attachment_header(result.path.name)
    return OpenFileResponse(file, headers, MEDIA_TYPES[format_of(result.path)])
