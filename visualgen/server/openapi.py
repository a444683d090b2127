"""Describes what FastAPI cannot see: the routes read their own bodies, and answer with files."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from visualgen.server.schemas import Error
from visualgen.server.wire import MULTIPART, Body, ImageBody, VideoBody

REFERENCE = "#/components/schemas/{model}"
DESCRIPTION = (
    "The HTTP API of `trtllm-serve` VisualGen. A field that is absent or null takes the model's default. "
    "The spellings of OpenAI, vLLM-Omni and SGLang are taken too, where they do not conflict."
)
ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "Refused. A 429 comes with Retry-After"},
    "5XX": {"model": Error, "description": "Generation or storage failed, or the server is shutting down"},
}
UPLOAD = {"type": "string", "format": "binary"}


def takes(kind: type[Body]) -> dict[str, Any]:
    schema = {"$ref": REFERENCE.format(model=kind.__name__)}
    content: dict[str, Any] = {"application/json": {"schema": schema, "example": {"prompt": "a red car", "seed": 0}}}
    if MULTIPART in kind.ENCODINGS:
        form = kind.model_json_schema(ref_template=REFERENCE)
        parts = {name: UPLOAD if name.endswith("_reference") else part for name, part in form["properties"].items()}
        content[MULTIPART] = {"schema": {"type": "object", "properties": parts, "required": form["required"]}}
    return {"requestBody": {"required": True, "content": content}}


def gives_file(media_types: Mapping[str, str], or_json: type[BaseModel] | None = None) -> dict[str, Any]:
    content: dict[str, Any] = {kind: {"schema": UPLOAD} for kind in media_types.values()}
    return {
        "response_class": Response,
        "responses": {200: {"description": "The file", "content": content, "model": or_json}},
    }


def complete_document(app: FastAPI, *, needs_key: bool) -> None:
    """FastAPI keeps the document that it built, so these additions last."""
    document = app.openapi()
    _, bodies = models_json_schema([(ImageBody, "validation"), (VideoBody, "validation")], ref_template=REFERENCE)
    document["components"]["schemas"] |= bodies["$defs"]
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        document["paths"]["/health"]["get"]["security"] = []
