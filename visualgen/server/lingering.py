"""Lets the sender of a refused upload read the refusal."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_LINGER_SECONDS = 60


class LingeringClose:
    """Reads and drops the rest of a refused upload, so that its sender gets the refusal and no broken pipe.

    uvicorn does that itself on a connection that is kept alive, but urllib and many proxies ask it to close, and a
    draining server closes them all.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on, and hold back the end of its reply until its body has all arrived."""
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        is_sending = True
        will_close = asks_to_close(scope)

        async def receive_and_note() -> Message:
            nonlocal is_sending
            message = await receive()
            is_sending = message.get("more_body", False)
            return message

        async def send_and_linger(message: Message) -> None:
            nonlocal will_close
            if (b"connection", b"close") in message.get("headers", ()):
                will_close = True
            if will_close and is_sending and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})  # its length is stated, so the caller can read it now
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(MAX_LINGER_SECONDS):
                        while is_sending:
                            await receive_and_note()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_and_note, send_and_linger)


def asks_to_close(scope: Scope) -> bool:
    return scope["http_version"] == "1.0" or Headers(scope=scope).get("connection", "").lower() == "close"
