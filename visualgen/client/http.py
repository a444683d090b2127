"""The client, its jobs, and the bodies that it sends, which hold only what trtllm-serve accepts too."""

import base64
import os
import secrets
import time
from collections.abc import Callable
from typing import Any, Self
from urllib.parse import quote as quote_url

import numpy as np
import PIL.Image

from visualgen.client.results import Clip, Picture, read_clip, read_picture
from visualgen.client.transport import Transport, explain_failure
from visualgen.errors import GenerationError, RequestError, ServerError
from visualgen.files import PathLike, compact, read_bytes
from visualgen.media.images import MAX_IMAGE_BYTES, portable_image

IMAGES = "/v1/images/generations"
SYNC = "/v1/videos/sync"
UPSTREAM_STATES = {"generating": "in_progress", "postprocessing": "in_progress"}
MIN_POLL_SECONDS = 0.05
MAX_POLL_SECONDS = 2.0
MAX_OUTAGE_SECONDS = 300  # how long a job is waited for while its server does not answer

Prompt = str | dict[str, Any]
ImageLike = Picture | PathLike | bytes | PIL.Image.Image | np.ndarray


class Job:
    """A clip that a server makes while the caller does something else.

    `status` is queued, in_progress, completed or failed. It, `progress` (in percent) and `error` are as last seen.
    """

    def __init__(self, transport: Transport, state: dict[str, Any], body: dict[str, Any] | None = None) -> None:
        self.id: str = state["id"]
        self._transport = transport
        if body is None:  # the job was found by its id, so only its state says what was asked for
            body = {"prompt": state.get("prompt", ""), "seed": state.get("seed"), "fps": state.get("fps")}
        self._body = body
        self._update(state)

    def _update(self, state: dict[str, Any]) -> None:
        self.status: str = UPSTREAM_STATES.get(state["status"], state["status"])
        self.progress: int | None = 100 if self.status == "completed" else state.get("progress")
        error = state.get("error")  # an object from our server, and text from trtllm-serve
        self.error: str | None = error.get("message") if isinstance(error, dict) else error

    def refresh(self) -> Self:
        """Fetch the job's state again."""
        reply = self._transport.call("GET", job_route(self.id))
        self._update(self._transport.document(reply, "status"))
        return self

    def result(self, *, timeout: float | None = None, on_progress: Callable[["Job"], object] | None = None) -> Clip:
        """Wait for the clip, through a restart of the server too. A TimeoutError leaves the job running.

        `on_progress` gets the job after each poll.
        """
        started = time.monotonic()
        last_answer = started
        max_outage = min(timeout, MAX_OUTAGE_SECONDS) if timeout else MAX_OUTAGE_SECONDS
        while True:
            try:
                clip = self._poll()
                last_answer = time.monotonic()
            except ServerError:
                if time.monotonic() - last_answer > max_outage:
                    raise
                clip = None
            if on_progress:
                on_progress(self)
            if clip:
                return clip
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"{self.id} was last seen {self.status}, after {timeout:g} s")
            pause = waited / 20  # so that polling adds about 5% to the wait at most
            time.sleep(min(max(pause, MIN_POLL_SECONDS), MAX_POLL_SECONDS))

    def _poll(self) -> Clip | None:
        """Return the clip, or None if it is not ready yet."""
        self.refresh()
        if self.status in ("queued", "in_progress"):
            return None
        if self.status != "completed":
            raise GenerationError(explain_failure(self.error or f"the job is {self.status}"))
        reply = self._transport.call("GET", f"{job_route(self.id)}/content")
        return read_clip(self._transport, reply, self._body)

    def cancel(self) -> None:
        """Delete the job: it stops if it is running, and its clip is removed if it has finished."""
        try:
            self._transport.call("DELETE", job_route(self.id))
        except RequestError as error:
            if error.status != 404:
                raise

    def __repr__(self) -> str:
        if self.progress is None:
            return f"<job {self.id}, {self.status}>"
        return f"<job {self.id}, {self.status}, {self.progress}%>"


class Client:
    """Makes stills and clips on a running server, ours or trtllm-serve.

    `url` may end in /v1. `api_key` defaults to VISUALGEN_API_KEY. `timeout` is the wait for a reply, in seconds.
    """

    def __init__(self, url: str, *, api_key: str | None = None, timeout: float | None = None) -> None:
        self._transport = Transport(url, api_key, timeout)
        self.url = self._transport.url

    def health(self) -> bool:
        """Say whether the server is up and its model is ready."""
        try:
            return self._transport.send("GET", "/health").status_code == 200
        except ServerError:
            return False

    def models(self) -> list[str]:
        """List the names of the server's models."""
        listing = self._get("/v1/models", required_key="data")
        return [model["id"] for model in listing["data"]]

    def image(self, prompt: Prompt, *, seed: int | None = None, **fields: Any) -> Picture:
        """Make a still. `fields` are the route's own: size, negative_prompt, extra_params and so on."""
        body = image_body(prompt, seed, fields)
        reply = self._transport.call("POST", IMAGES, body, slow=True)
        return read_picture(self._transport, reply, body)

    def video(self, prompt: Prompt, *, image: ImageLike | None = None, seed: int | None = None, **fields: Any) -> Clip:
        """Make a clip, from `image` if one is given. `fields` are the route's own: size, num_frames, fps and so on."""
        body = video_body(prompt, image, seed, fields)
        reply = self._transport.call("POST", SYNC, body, slow=True)
        return read_clip(self._transport, reply, body)

    def submit(self, prompt: Prompt, *, image: ImageLike | None = None, seed: int | None = None, **fields: Any) -> Job:
        """Ask for a clip as `video` does, but return a job as soon as the server has accepted it."""
        body = video_body(prompt, image, seed, fields)
        reply = self._transport.call("POST", "/v1/videos", body, slow=True)
        state = self._transport.document(reply, "status")
        return Job(self._transport, state, body)

    def job(self, id: str) -> Job:
        """Find a job by its id."""
        state = self._get(job_route(id), required_key="status")
        return Job(self._transport, state)

    def jobs(self) -> list[Job]:
        """List every job on the server, oldest first."""
        listing = self._get("/v1/videos", required_key="data")
        return [Job(self._transport, state) for state in listing["data"]]

    def _get(self, route: str, required_key: str) -> dict[str, Any]:
        reply = self._transport.call("GET", route)
        return self._transport.document(reply, required_key)


def job_route(id: str) -> str:
    return f"/v1/videos/{quote_url(id, safe='')}"


def image_bytes(image: ImageLike) -> bytes:
    """Turn any kind of image into a PNG or a JPEG, the only kinds that trtllm-serve reads."""
    if isinstance(image, Picture):
        image = image.pixels if image.format == "safetensors" else image.data
    elif isinstance(image, str | os.PathLike):
        try:
            image = read_bytes(image, MAX_IMAGE_BYTES)
        except ValueError as error:
            raise RequestError(f"image: {error}") from None
    return portable_image(image)


def make_body(prompt: Prompt, seed: int | None, fields: dict[str, Any], **fixed: Any) -> dict[str, Any]:
    """Build a JSON body from the caller's `fields`, and from the `fixed` ones that the client decides."""
    if "response_format" in fields:
        raise RequestError("the client sets response_format itself, as it always fetches the file")
    if seed is None:
        seed = secrets.randbits(63)  # drawn here, since trtllm-serve does not say which one it drew
    given = {"prompt": prompt, "seed": seed, **fields, **fixed}
    body = {}
    for name, value in given.items():
        if isinstance(value, np.generic):  # seeds often come from numpy, which json cannot write
            value = value.item()
        elif name in ("prompt", "negative_prompt") and isinstance(value, dict):
            value = compact(value)
        if value is not None:
            body[name] = value
    return body


def image_body(prompt: Prompt, seed: int | None, fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("n") not in (None, 1):
        raise RequestError("the client makes one image at a time: call it once for each seed")
    extras = {"output_type": "image", **(fields.get("extra_params") or {})}
    return make_body(prompt, seed, fields, extra_params=extras, response_format="b64_json")


def video_body(prompt: Prompt, image: ImageLike | None, seed: int | None, fields: dict[str, Any]) -> dict[str, Any]:
    """Build a clip's body. It travels as JSON, because multipart cannot tell an empty negative prompt from none."""
    body = make_body(prompt, seed, fields, response_format="file")
    if image is not None:
        content = base64.b64encode(image_bytes(image)).decode()
        body["image_reference"] = {"content": content, "format": "base64"}
    return body
