"""Turns pydantic's errors into lines that give the key's path and the nearest valid name or value."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from visualgen.config.base import TAGS
from visualgen.hints import quote, suggest

Location = tuple[str | int, ...]


def sections(annotation: Any, location: Location = ()) -> Iterator[tuple[Location, type[BaseModel]]]:
    """Every model under `annotation`, with the location that pydantic reports for it."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        location += tuple(fields[tag].default for tag in TAGS if tag in fields)
        yield location, annotation
        for name, field in fields.items():
            yield from sections(field.annotation, (*location, name))
    else:
        for argument in get_args(annotation):
            yield from sections(argument, location)


def path_in(document: Any, problem: ErrorDetails) -> str:
    """The problem's location without the names that pydantic adds for the arms of a union."""
    path = ""
    for part in problem["loc"]:
        if isinstance(document, Mapping) and part in document:
            path, document = f"{path}.{part}", document[part]
        elif isinstance(document, list | tuple) and isinstance(part, int) and part < len(document):
            path, document = f"{path}[{part}]", document[part]
    if problem["type"] == "missing" and isinstance(problem["loc"][-1], str):
        path += f".{problem['loc'][-1]}"
    return path.removeprefix(".")


def choose_from(wrong: object, options: Sequence[str]) -> str:
    return suggest(wrong, options) or f"; choose from {', '.join(options)}"


def describe(problem: ErrorDetails, known: dict[Location, type[BaseModel]]) -> str:
    location, value, context = problem["loc"], problem["input"], problem.get("ctx", {})
    match problem["type"]:
        case "extra_forbidden":
            key, siblings = location[-1], list(known[location[:-1]].model_fields)
            homes = [
                ".".join(map(str, at)) or "the top level" for at, model in known.items() if key in model.model_fields
            ]
            return "unknown key" + (f"; it belongs under {' or '.join(homes)}" if homes else choose_from(key, siblings))
        case "literal_error" | "enum":
            return f"{quote(value)} is not valid" + choose_from(value, re.findall(r"'(\w+)'", context["expected"]))
        case "union_tag_invalid":
            tags = re.findall(r"'(\w+)'", context["expected_tags"])
            return f"{quote(context['tag'])} is not a valid {context['discriminator']}" + choose_from(
                context["tag"], tags
            )
        case "union_tag_not_found":
            tags = [str(at[-1]) for at in known if at and at[:-1] == location]
            return f"{context['discriminator']} must be written out; choose from {', '.join(tags)}"
        case "value_error":
            return str(context["error"])
        case "missing":
            return "a value is missing"
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"expected `key: value` lines (got {quote(value)})"
        case "tuple_type" | "list_type":
            return f"expected a list in [brackets] (got {quote(value)})"
        case _:
            return f"{problem['msg'].removeprefix('Input ')} (got {quote(value)})"


def explain(error: ValidationError, root: type[BaseModel], document: Any) -> str:
    known = dict(sections(root))
    lines: dict[str, str] = {}
    for problem in error.errors():
        if problem["type"] != "extra_forbidden" or problem["loc"][:-1] in known:
            lines.setdefault(path_in(document, problem), describe(problem, known))
    return "\n".join(f"{path}: {text}" if path else text for path, text in lines.items())
