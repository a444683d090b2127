"""Turns whatever a user gives as a scorer into one with a name and a version, under which its scores are kept."""

import dataclasses
import functools
import hashlib
import importlib
import inspect
import re
import runpy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from visualgen.errors import RequestError, quote, suggest

SHIPPED = "visualgen.scorers"  # imported by name, as only its scorers' own work loads torch
MAX_DEPTH = 8
ARGUMENTS = re.compile(r",(?=\w+=)")  # a comma elsewhere belongs to a value
SCORERS_ARE = "a scorer is a function of a clip and its row, one of vg.scorers, or such a one's name"

# A scorer may change what it reads, as by loading a model into a global. Its version then stays the one it had before.
_version_before: dict[str, str] = {}


class Scorer(NamedTuple):
    name: str
    version: str
    function: Any

    @property
    def compares_rows(self) -> bool:
        """Whether it needs the whole set, and so has `embed` and `compare` in place of a call."""
        return hasattr(self.function, "embed") and hasattr(self.function, "compare")

    def note_use(self) -> None:
        _version_before.setdefault(hash_behaviour(self.function), self.version)


def read_scorers(given: Any) -> list[Scorer]:
    """Name one scorer or several. Those whose names would not tell them apart have their version added."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    scorers = list({scorer.version: scorer for scorer in map(read_scorer, given)}.values())
    counts = Counter(scorer.name for scorer in scorers)
    return [
        scorer._replace(name=f"{scorer.name}-{scorer.version[:6]}")
        if counts[scorer.name] > 1 or scorer.name in ("lambda", "partial")
        else scorer
        for scorer in scorers
    ]


def read_scorer(given: Any) -> Scorer:
    function = find_by_name(given) if isinstance(given, str) else given
    if isinstance(function, type):
        function = build(function, {})
    name = getattr(function, "__name__", type(function).__name__).strip("<>").lower()
    version = hash_behaviour(function)
    scorer = Scorer(name, _version_before.get(version, version), function)
    if not (callable(function) or scorer.compares_rows):
        raise RequestError(f"{SCORERS_ARE} (got {quote(given)})")
    return scorer


def find_by_name(text: str) -> Any:
    """Find a scorer such as `motion`, `objects:label=subject`, `my_file.py:function` or `my_module:function`."""
    ours = importlib.import_module(SHIPPED)
    shipped = {name.lower(): getattr(ours, name) for name in ours.__all__}
    name, _, arguments = text.partition(":")
    if name.lower() in shipped:
        pairs = [argument.partition("=") for argument in ARGUMENTS.split(arguments) if argument]
        return build(shipped[name.lower()], {key: value for key, _, value in pairs})

    place, _, name = text.rpartition(":")
    if not place:
        choices = f"{', '.join(shipped)}, or name your own as FILE.py:FUNCTION{suggest(text, shipped)}"
        raise RequestError(f"there is no scorer {quote(text)}: choose from {choices}")
    try:
        if place.endswith(".py"):
            names = runpy.run_path(str(Path(place).expanduser()))
        else:
            names = vars(importlib.import_module(place))
    except (FileNotFoundError, ModuleNotFoundError) as error:
        raise RequestError(f"the scorer {quote(text)} cannot be loaded: {error}") from None
    if name not in names:
        raise RequestError(f"{place} has no {quote(name)}{suggest(name, names)}")
    return names[name]


def build(kind: Any, settings: dict[str, str]) -> Any:
    """Give a scorer its settings, which are text. A function has none."""
    fields = {field.name: field for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    name = kind.__name__.lower()
    for key in settings.keys() - fields.keys():
        raise RequestError(f"the scorer {name} has no setting {quote(key)}: it takes {', '.join(fields) or 'none'}")
    if not isinstance(kind, type):
        return kind
    numbers: dict[Any, Any] = {int: int, float: float}
    try:
        return kind(**{key: numbers.get(fields[key].type, str)(text) for key, text in settings.items()})
    except (TypeError, ValueError) as error:
        raise RequestError(f"the scorer {name}: {error}. In text, a setting follows as {name}:KEY=VALUE") from None


def hash_behaviour(function: Any) -> str:
    """Hash a scorer's code and settings, and the functions and plain values of its own module that it reads."""
    digest = hashlib.sha256()
    home = getattr(getattr(function, "func", function), "__module__", None)
    if str(home).startswith(f"{SHIPPED}."):  # ours span several modules, any of which an upgrade may change
        for path in sorted(Path(inspect.getfile(importlib.import_module(SHIPPED))).parent.glob("*.py")):
            digest.update(path.read_bytes())
    for part in describe(function, home, set(), MAX_DEPTH):
        digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:12]


def describe(value: Any, home: str | None, seen: set[int], depth: int) -> Iterator[str]:
    """Yield text for all of a value that could change a score. Another library's object counts by its type alone."""
    if value is None or isinstance(value, str | bytes | int | float | range | PurePath | np.generic | re.Pattern):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield hashlib.sha256(value.tobytes()).hexdigest()
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
        if depth and id(value) not in seen:
            seen = seen | {id(value)}
            for part in parts_of(value, home):
                yield from describe(part, home, seen, depth - 1)


def parts_of(value: Any, home: str | None) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if getattr(value, "__module__", None) != home:
        return []
    if inspect.isfunction(value):
        cells = inspect.getclosurevars(value).nonlocals
        read = [value.__globals__[name] for name in names_in(value.__code__) if name in value.__globals__]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells.values(), *read]
    attributes = getattr(value, "__dict__", {})
    public = {name: part for name, part in attributes.items() if not name.startswith("_") or inspect.isfunction(part)}
    return [*public.values(), attributes.get("__wrapped__"), None if isinstance(value, type) else type(value)]


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the names that code reads, with those of the functions and comprehensions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
