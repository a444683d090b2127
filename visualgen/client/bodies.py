"""From the client's arguments to a request body that trtllm-serve accepts too."""

import base64
import os
import secrets
from typing import Any

import numpy as np
import PIL.Image

from visualgen.client.results import Picture
from visualgen.errors import RequestError
from visualgen.files import PathLike, compact, read_bytes
from visualgen.media.images import MAX_IMAGE_BYTES, portable_image

Prompt = str | dict[str, Any]
ImageLike = Picture | PathLike | bytes | PIL.Image.Image | np.ndarray


def image_bytes(image: ImageLike) -> bytes:
    if isinstance(image, Picture):
        image = image.pixels if image.format == "safetensors" else image.data
    elif isinstance(image, str | os.PathLike):
        try:
            image = read_bytes(image, MAX_IMAGE_BYTES)
        except ValueError as error:
            raise RequestError(f"image: {error}") from None
    return portable_image(image)


def make_body(prompt: Prompt, seed: int | None, fields: dict[str, Any], **fixed: Any) -> dict[str, Any]:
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


def image_body(prompt: Prompt, seed: int | None, fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("n") not in (None, 1):
        raise RequestError("the client makes one image at a time: call it once for each seed")
    extras = {"output_type": "image", **(fields.get("extra_params") or {})}
    return make_body(prompt, seed, fields, extra_params=extras, response_format="b64_json")


def video_body(prompt: Prompt, image: ImageLike | None, seed: int | None, fields: dict[str, Any]) -> dict[str, Any]:
    """It travels as JSON, because multipart cannot tell an empty negative prompt from none."""
    body = make_body(prompt, seed, fields, response_format="file")
    if image is not None:
        body["image_reference"] = {"content": base64.b64encode(image_bytes(image)).decode(), "format": "base64"}
    return body
