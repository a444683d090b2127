"""Hashes what a scorer does, so that its scores are kept until it is edited, and no longer.

A wrong hit would show stale scores, and a wrong miss only costs time. So whatever can be read safely is hashed.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

SHIPPED = "visualgen.scorers"
SHIPPED_FOLDER = Path(__file__).parents[1] / "scorers"
MAX_DEPTH = 10
ADDRESS = re.compile(r"0x[0-9a-f]+")


def hash_behaviour(scorer: Any) -> str:
    """Hash a scorer's code and settings, and what it reads. Of other modules' code, only the names count."""
    digest = hashlib.sha256()
    home = getattr(scorer.func if isinstance(scorer, functools.partial) else scorer, "__module__", None)
    if str(home).startswith(f"{SHIPPED}."):  # ours span several modules, any of which an upgrade may change
        for path in sorted(SHIPPED_FOLDER.glob("*.py")):
            digest.update(path.read_bytes())
    for part in describe(scorer, home, frozenset()):
        digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:12]


def describe(value: Any, home: str | None, parents: frozenset[int]) -> Iterator[str]:
    """Yield text for a value, and for all that it holds. `parents` are the ids of what holds it."""
    if value is None or isinstance(value, str | bytes | int | float):
        yield repr(value)
        return
    yield type(value).__qualname__
    if id(value) in parents or len(parents) > MAX_DEPTH:
        return
    parts = parts_of(value, home)
    if parts is None:
        yield describe_foreign(value)
    for part in parts or ():
        yield from describe(part, home, parents | {id(value)})


def parts_of(value: Any, home: str | None) -> list[Any] | None:
    """List what a value is made of, or return None for another module's object."""
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return parts_of_function(value) if value.__module__ == home else None
    if isinstance(value, type):
        return parts_of_class(value) if value.__module__ == home else None
    if isinstance(value, list | tuple):
        return [type(value), *value]
    if dataclasses.is_dataclass(value):
        return [type(value), {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}]
    attributes = vars(value) if type(value).__dictoffset__ else {}  # a class with slots has no dict
    if "__wrapped__" in attributes:  # as under functools.cache
        return [attributes["__wrapped__"]]
    return [type(value), attributes] if type(value).__module__ == home else None


def parts_of_function(function: Any) -> list[Any]:
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # its variable has not been set yet
            parts.append(cell.cell_contents)
    return parts + [function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__]


def parts_of_class(kind: type) -> list[Any]:
    members = {name: member for name, member in vars(kind).items() if name == "__call__" or not name.startswith("__")}
    return [members, kind.__bases__]


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the names that code reads, with those of the functions and comprehensions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def describe_foreign(value: Any) -> str:
    """Describe another module's object by how it prints, and an array or a tensor by its numbers too."""
    if isinstance(value, ModuleType):
        return value.__name__
    text = ""
    with contextlib.suppress(Exception):  # it is anyone's code, and may be half built, or on a GPU
        text = ADDRESS.sub("", repr(value))
        if hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype != object:
            text += f"{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    return text
