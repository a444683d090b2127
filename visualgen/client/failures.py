"""Turns a failed reply, from a server or from a proxy before it, into one of our errors."""

import html
import re

import requests

from visualgen.errors import GenerationError, GuardrailError, RequestError, ServerError, excerpt, quote, shorten
from visualgen.guardrail.policy import BLOCKED

BARE_FAILURES = {"Video generation failed": "clips", "Image generation failed": "stills"}
LONGEST_PAGE_TEXT = 200  # characters
SEARCHED_CHARACTERS = 8192  # of a page, for its title
LONGEST_REQUEST_ID = 128
PAGE_TITLE = re.compile(r"<(?:title|h1)\b[^<>]*>([^<]+)", re.IGNORECASE)


def explain_failure(message: str) -> str:
    """Add the likely causes to a failure for which trtllm-serve gives none."""
    if message not in BARE_FAILURES:
        return message
    return (
        f"{message}. trtllm-serve answers like this to a guardrail block, or if its model makes no "
        f"{BARE_FAILURES[message]}; its log has the cause"
    )


def server_message(reply: requests.Response) -> str | None:
    """Return the message of an error's JSON body, or None if the reply has no such body, as a proxy's has not."""
    try:
        body = reply.json()
        return shorten(str(body["message"] if "message" in body else body["error"]["message"]))
    except (ValueError, KeyError, TypeError):
        return None


def describe_body(reply: requests.Response) -> str:
    """Say in one short line what a reply holds that is not the API's: a web page's title, or the start of a text."""
    text = reply.content[:SEARCHED_CHARACTERS].decode(errors="replace").strip()
    is_page = text.startswith("<") or "html" in reply.headers.get("content-type", "")
    if is_page:
        title = PAGE_TITLE.search(text)
        text = html.unescape(title[1]) if title else ""
    line = excerpt(" ".join((text or reply.reason or "").split()), LONGEST_PAGE_TEXT)
    return f"{line} (a web page, so a proxy or another site answered)" if is_page else line


def is_refusal(status: int) -> bool:
    return 400 <= status < 500 and status not in (408, 429)  # those two may work another time


def describe_failure(reply: requests.Response) -> str:
    """Write the message for a failed reply. That of a 5xx ends with the id by which the server's log knows it."""
    status = reply.status_code
    message = server_message(reply)
    if message is None:
        message = f"HTTP {status}: {describe_body(reply)}"
    elif status == 500:
        message = explain_failure(message)
    elif not is_refusal(status):
        message = f"HTTP {status}: {message}"
    if status == 401 and reply.history and "Authorization" not in reply.request.headers:
        message += f". The request was redirected to {quote(reply.url)}, and a key does not follow to another server"
    request_id = reply.headers.get("x-request-id")
    if status >= 500 and request_id:
        message += f" (request id {excerpt(request_id, LONGEST_REQUEST_ID)})"
    return message


def raise_for_error(reply: requests.Response) -> None:
    """Raise the error of ours that a failed reply stands for, with the server's message."""
    status = reply.status_code
    if status in (200, 202):
        return
    message = describe_failure(reply)
    if is_refusal(status):
        kind = GuardrailError if message.startswith(BLOCKED) else RequestError
        raise kind(message, status=status)
    if status == 500:
        raise GenerationError(message)
    raise ServerError(message)
