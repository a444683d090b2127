"""Turns whatever a user gives as a scorer into one with a name and a version, under which its scores are kept."""

import dataclasses
import functools
import importlib
import inspect
import re
import runpy
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from visualgen.dataset.scorer_versions import SHIPPED, hash_behaviour
from visualgen.errors import RequestError, quote, suggest

BEFORE_VERSION = "@"  # in a name, as in lambda@3f2a9c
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
        return {"embed", "compare"} <= set(dir(self.function))

    def note_use(self) -> None:
        _version_before.setdefault(hash_behaviour(self.function), self.version)


def read_scorers(given: Any) -> list[Scorer]:
    """Name one scorer or several. Those whose names would not tell them apart have their versions added."""
    if isinstance(given, str) or callable(given) or not isinstance(given, Iterable):
        given = [given]
    once_each = {each if isinstance(each, str) else id(each): each for each in given}
    scorers = [read_scorer(each) for each in once_each.values()]
    counts = Counter(scorer.name for scorer in scorers)
    named: dict[str, Scorer] = {}
    for scorer in scorers:
        name = scorer.name
        if counts[name] > 1 or is_anonymous(scorer.function):
            name += f"{BEFORE_VERSION}{scorer.version[:6]}"
        while name in named:  # they differ in something that cannot be hashed
            name += "+"
        named[name] = scorer._replace(name=name)
    return list(named.values())


def is_anonymous(function: Any) -> bool:
    """Say whether many different scorers would have this one's name, as lambdas and a factory's closures do."""
    if inspect.isfunction(function):
        return function.__name__ == "<lambda>" or bool(function.__closure__)
    return isinstance(function, functools.partial)


def read_scorer(given: Any) -> Scorer:
    function = find_by_name(given) if isinstance(given, str) else given
    if isinstance(function, type):
        function = build(function, {})
    version = hash_behaviour(function)
    scorer = Scorer(name_of(function), _version_before.get(version, version), function)
    if not (callable(function) or scorer.compares_rows):
        raise RequestError(f"{SCORERS_ARE} (got {quote(given)})")
    return scorer


def name_of(function: Any) -> str:
    """Name a function as it is called, and an object by its class and required settings, as in `objects:subject`."""
    if inspect.isroutine(function):
        return function.__name__.strip("<>").lower()
    name = type(function).__name__.lower()
    for field in dataclasses.fields(function) if dataclasses.is_dataclass(function) else ():
        setting = getattr(function, field.name, None)
        if field.default is dataclasses.MISSING and isinstance(setting, str):
            name += f":{setting}"
    return name


def find_by_name(text: str) -> Any:
    """Find a scorer such as `motion`, `objects:label=subject`, `my_file.py:function` or `my_module:function`."""
    ours = importlib.import_module(SHIPPED)  # by name, as this package must not depend on the torch that they may load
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
        names = run_file(Path(place).expanduser()) if place.endswith(".py") else vars(importlib.import_module(place))
    except (FileNotFoundError, ModuleNotFoundError, TypeError) as error:
        raise RequestError(f"the scorer {quote(text)} cannot be loaded: {error}") from None
    if name not in names:
        raise RequestError(f"{place} has no {quote(name)}{suggest(name, names)}")
    return names[name]


def run_file(path: Path) -> dict[str, Any]:
    """Run a file as Python would, so that it can import the files beside it, and return its names."""
    folder = str(path.absolute().parent)
    sys.path.insert(0, folder)
    try:
        return runpy.run_path(str(path))
    finally:
        sys.path.remove(folder)


def build(kind: Any, settings: dict[str, str]) -> Any:
    """Give a scorer its settings, which are text. A function has none."""
    fields = {field.name: field for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    name = kind.__name__.lower()
    if unknown := settings.keys() - fields.keys():
        taken = ", ".join(fields) or "none"
        raise RequestError(f"the scorer {name} has no setting {quote(min(unknown))}: it takes {taken}")
    if not isinstance(kind, type):
        return kind
    numbers: dict[Any, Any] = {int: int, float: float}
    try:
        return kind(**{key: numbers.get(fields[key].type, str)(text) for key, text in settings.items()})
    except (TypeError, ValueError) as error:
        raise RequestError(f"the scorer {name}: {error}. In text, a setting follows as {name}:KEY=VALUE") from None
