"""The client. It sends only what trtllm-serve accepts, and understands both servers' replies."""

import base64
import contextlib
import hashlib
import os
import secrets
from typing import Any
from urllib.parse import quote as quote_url
from urllib.parse import urlsplit

import numpy as np
import PIL.Image
import requests

from visualgen.client.results import Clip, Picture
from visualgen.errors import GenerationError, GuardrailError, RequestError, ServerError
from visualgen.files import PathLike, compact, read_bytes
from visualgen.guardrail.policy import BLOCKED
from visualgen.hints import quote
from visualgen.media.images import MAX_IMAGE_BYTES, portable_image
from visualgen.request.receipt import RECEIPT_HEADER, Receipt, blank_receipt

Prompt = str | dict[str, Any]
ImageLike = Picture | PathLike | bytes | PIL.Image.Image | np.ndarray
CONNECT_SECONDS = 10
BARE_FAILURES = ("Video generation failed", "Image generation failed")


def image_bytes(image: ImageLike) -> bytes:
    if isinstance(image, Picture):
        image = image.data
    elif isinstance(image, str | os.PathLike):
        try:
            image = read_bytes(image, MAX_IMAGE_BYTES)
        except ValueError as error:
            raise RequestError(f"image: {error}") from None
    return portable_image(image)


def raise_for_error(reply: requests.Response) -> None:
    if reply.status_code == 200:
        return
    message = reply.text[:500] or reply.reason
    with contextlib.suppress(ValueError, KeyError, TypeError):
        body = reply.json()
        message = body["message"] if "message" in body else body["error"]["message"]
    if 400 <= reply.status_code < 500:
        kind = GuardrailError if str(message).startswith(BLOCKED) else RequestError
        raise kind(message, status=reply.status_code)
    if message in BARE_FAILURES:
        message += ". trtllm-serve answers a guardrail block like this; its log has the cause"
    raise GenerationError(message) if reply.status_code == 500 else ServerError(f"HTTP {reply.status_code}: {message}")


class Client:
    """`url` may end in /v1. `api_key` defaults to VISUALGEN_API_KEY. `timeout` is the wait for a reply, in seconds."""

    def __init__(self, url: str, *, api_key: str | None = None, timeout: float | None = None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ServerError(f"the server's URL must look like http://localhost:8000 (got {quote(url)})")
        self.url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout
        key = api_key or os.environ.get("VISUALGEN_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._local = parts.hostname in ("localhost", "127.0.0.1", "::1")

    def health(self) -> bool:
        """Whether the server is up and its model is ready."""
        try:
            return self._send("GET", "/health", timeout=CONNECT_SECONDS).status_code == 200
        except ServerError:
            return False

    def models(self) -> list[str]:
        reply = self._send("GET", "/v1/models", timeout=CONNECT_SECONDS)
        raise_for_error(reply)
        return [model["id"] for model in reply.json()["data"]]

    def image(self, prompt: Prompt, *, seed: int | None = None, **fields: Any) -> Picture:
        """Text to image. `fields` are the route's own: size, negative_prompt, extra_params and so on."""
        extras = {"output_type": "image", **(fields.pop("extra_params", None) or {})}
        body = self._body(prompt, seed, fields, extra_params=extras, response_format="b64_json")
        reply = self._generate("/v1/images/generations", body)
        try:
            data = base64.b64decode(reply.json()["data"][0]["b64_json"], validate=True)
        except (ValueError, LookupError, TypeError):
            raise ServerError(f"{self.url} answered with no image: {quote(reply.text)}") from None
        return Picture(data, body.get("format", "png"), self._receipt(reply, body))

    def video(self, prompt: Prompt, *, image: ImageLike | None = None, seed: int | None = None, **fields: Any) -> Clip:
        """Text to video, or image to video. `fields` are the route's own: size, num_frames, fps and so on."""
        body, first = (
            self._body(prompt, seed, fields, response_format="file"),
            None if image is None else image_bytes(image),
        )
        # JSON, because multipart cannot tell an empty negative prompt from none.
        reference = first and {"image_reference": {"content": base64.b64encode(first).decode(), "format": "base64"}}
        reply = self._generate("/v1/videos/sync", body | (reference or {}))
        data = reply.content
        if data[4:8] != b"ftyp" and data[:4] != b"RIFF":  # trtllm-serve without ffmpeg sends AVI
            raise ServerError(f"{self.url} answered with no video: {quote(data[:200])}")
        return Clip(data, "mp4" if data[4:8] == b"ftyp" else "avi", self._receipt(reply, body, first))

    @staticmethod
    def _body(prompt: Prompt, seed: int | None, fields: dict[str, Any], **fixed: Any) -> dict[str, Any]:
        if "response_format" in fields:
            raise RequestError("the client sets response_format itself, as it always fetches the file")
        body = {"prompt": prompt, "seed": secrets.randbits(63) if seed is None else seed, **fields, **fixed}
        for name in ("prompt", "negative_prompt"):
            if isinstance(body.get(name), dict):
                body[name] = compact(body[name])
        # Seeds often come from numpy, which json cannot write.
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in body.items()
            if value is not None
        }

    def _send(self, method: str, route: str, *, timeout: float | None, body: Any = None) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = not self._local  # a company's proxy cannot reach this machine's loopback
            try:
                return session.request(
                    method, self.url + route, json=body, headers=self._headers, timeout=(CONNECT_SECONDS, timeout)
                )
            except (requests.exceptions.InvalidJSONError, TypeError) as error:
                raise RequestError(f"the request cannot be written as JSON: {error}") from None
            except requests.ReadTimeout:
                raise ServerError(f"{self.url} did not answer within {timeout:g} s") from None
            except requests.RequestException as error:
                raise ServerError(
                    f"cannot reach {self.url} ({type(error).__name__}): is the server running?"
                ) from error

    def _generate(self, route: str, body: dict[str, Any]) -> requests.Response:
        reply = self._send("POST", route, timeout=self._timeout, body=body)
        raise_for_error(reply)
        return reply

    def _receipt(self, reply: requests.Response, body: dict[str, Any], image: bytes | None = None) -> Receipt:
        """The server's, or else what the client itself knows. A lost receipt must not cost the result."""
        if receipt_id := reply.headers.get(RECEIPT_HEADER):
            with contextlib.suppress(ServerError, ValueError):
                found = self._send("GET", f"/v1/receipts/{quote_url(receipt_id, safe='')}", timeout=CONNECT_SECONDS)
                if found.status_code == 200:
                    return found.json()
        return blank_receipt() | {
            "request": body,
            "input_image": image and {"sha256": hashlib.sha256(image).hexdigest()},
            "warnings": ["the server's receipt could not be fetched"] if receipt_id else [],
            "seconds": {"round_trip": round(reply.elapsed.total_seconds(), 4)},
        }
