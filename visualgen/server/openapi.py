"""The parts of the OpenAPI document that FastAPI cannot see: bodies, files, examples and the key."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from fastapi import FastAPI, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from visualgen.checkpoint.reader import Checkpoint
from visualgen.media.images import encode_image
from visualgen.request.domains import POLICY_WIDTH
from visualgen.request.modes import HINT_KINDS
from visualgen.server.access import PROBES
from visualgen.server.replies import ErrorResponse
from visualgen.server.wire import JSON, MULTIPART, ImageBody, RequestBody, VideoBody

DESCRIPTION = (
    "The HTTP API of `trtllm-serve` VisualGen. A field that is absent, null or blank in a form takes the model's "
    "default. The spellings of OpenAI, vLLM-Omni and SGLang are taken too, where they do not conflict."
)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "Refused. A 429 comes with Retry-After"},
    "5XX": {"model": ErrorResponse, "description": "Generation or storage failed, or the server is shutting down"},
}
REF_TEMPLATE = "#/components/schemas/{model}"
BINARY_SCHEMA = {"type": "string", "format": "binary"}
BODY_KINDS = (ImageBody, VideoBody)
IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Send the same key and request again, and you get the same job and not a second one",
    "schema": {"type": "string", "minLength": 1, "maxLength": 255},
}
EXAMPLE_FRAME_SHAPE = (144, 256, 3)


def body_reference(kind: type[RequestBody]) -> dict[str, str]:
    return {"$ref": REF_TEMPLATE.format(model=kind.__name__)}


def describe_body(kind: type[RequestBody]) -> dict[str, Any]:
    """Name a route's body. FastAPI cannot, as the routes read their bodies themselves. `complete_openapi` adds more."""
    return {"requestBody": {"required": True, "content": {JSON: {"schema": body_reference(kind)}}}}


def describe_file(
    media_types: Mapping[str, str], or_json: type[BaseModel] | None = None, *, has_ranges: bool = False
) -> dict[str, Any]:
    """Return the decorator's arguments for a route that answers with a file."""
    content = {media_type: {"schema": BINARY_SCHEMA} for media_type in media_types.values()}
    responses: dict[int, Any] = {200: {"description": "The file", "content": content, "model": or_json}}
    if has_ranges:
        responses[206] = {"description": "The bytes that a Range header asked for", "content": content}
    return {"response_class": Response, "responses": responses}


def complete_openapi(app: FastAPI, checkpoint: Checkpoint, *, needs_key: bool) -> None:
    """Add the request bodies, their examples and the key. FastAPI caches the document, so the additions last."""
    document = app.openapi()
    _, bodies = models_json_schema([(kind, "validation") for kind in BODY_KINDS], ref_template=REF_TEMPLATE)
    document["components"]["schemas"] |= bodies["$defs"]
    posts = [methods["post"] for methods in document["paths"].values() if "post" in methods]
    for kind in BODY_KINDS:
        for operation in posts:
            if operation["requestBody"]["content"][JSON]["schema"] == body_reference(kind):
                add_examples(operation, kind, checkpoint)
    document["paths"]["/v1/videos"]["post"]["parameters"] = [IDEMPOTENCY_KEY]
    if needs_key:
        scheme = {"type": "http", "scheme": "bearer", "description": "The server's `--api_key`"}
        document["components"]["securitySchemes"] = {"key": scheme}
        document["security"] = [{"key": []}]
        for path, methods in document["paths"].items():
            if path in PROBES:
                for operation in methods.values():
                    operation["security"] = []


def add_examples(operation: dict[str, Any], kind: type[RequestBody], checkpoint: Checkpoint) -> None:
    """Give a route an example that the model accepts, as JSON and as a form. Say so if there can be none."""
    example = example_request(kind, checkpoint)
    content = operation["requestBody"]["content"]
    content[JSON]["example"] = example
    if MULTIPART in kind.CONTENT_TYPES:
        content[MULTIPART] = {"schema": form_schema(kind, example)}
    if not can_make(kind, checkpoint):
        output = "stills" if kind is ImageBody else "clips"
        operation["description"] += f"\n\n**This server's model makes no {output}, so this route refuses.**"


def can_make(kind: type[RequestBody], checkpoint: Checkpoint) -> bool:
    if kind is ImageBody:
        return "text-to-image" in checkpoint.tasks and not checkpoint.policy
    return "text-to-video" in checkpoint.tasks or "image-to-video" in checkpoint.tasks


def example_request(kind: type[RequestBody], checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the least that the model needs. One that must start from a picture gets a grey one."""
    if kind is ImageBody:
        return {"prompt": "a red car", "seed": 0}
    example: dict[str, Any] = {"prompt": "the red car drives right", "seed": 0}
    if checkpoint.policy or checkpoint.tasks == ("image-to-video",):
        grey = encode_image(np.full(EXAMPLE_FRAME_SHAPE, 128, dtype=np.uint8), "png")
        example["input_reference"] = base64.b64encode(grey).decode()  # an image_reference takes its place
    if checkpoint.policy:
        example["extra_params"] = {"action": [[0] * POLICY_WIDTH]}
    return example


def form_schema(kind: type[RequestBody], example: dict[str, Any]) -> dict[str, Any]:
    """Describe a body as a form, whose fields are blank but for the example's and those that have a default."""
    body = kind.model_json_schema(ref_template=REF_TEMPLATE)
    parts = {
        name: BINARY_SCHEMA if name.endswith("_reference") else blank_for_null(field)
        for name, field in body["properties"].items()
    }
    parts["control_reference"] = BINARY_SCHEMA
    del parts["audio_reference"]  # no model takes one
    parts["control_type"] = {"type": "string", "enum": ["", *HINT_KINDS], "default": ""}
    if "input_reference" in example:
        parts["input_reference"] = {"type": "string", "description": "A first frame, as base64"}
    for name, value in example.items():
        parts[name] = parts[name] | {"examples": [value]}
    return {"type": "object", "properties": parts, "required": body["required"]}


def blank_for_null(field: dict[str, Any]) -> dict[str, Any]:
    """Describe an optional field as a form has it, where blank means absent. Swagger UI would send the word "null"."""
    if field.get("default", "") is not None:
        return field
    value = field["anyOf"][0]  # the other is null
    blank: dict[str, Any] = {"default": ""}
    if value["type"] != "string":
        blank |= {"type": [value["type"], "string"], "maxLength": 0}
    return {key: field[key] for key in field if key != "anyOf"} | value | blank
