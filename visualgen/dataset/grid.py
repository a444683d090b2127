"""`vg.grid`: a row for each combination of some named values."""

import itertools
import math
import numbers
import re
import string
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from visualgen.dataset.inputs import ROLES
from visualgen.dataset.rows import COLUMNS
from visualgen.dataset.table import MAX_ROWS
from visualgen.errors import RequestError, quote, suggest
from visualgen.request.field_names import suggest_field

# Columns whose one value is a dict, which anywhere else is an axis.
OBJECT_COLUMNS = ("extra_params", "labels", "stats")
# Columns whose one value is a list of numbers, with how deeply it is nested.
NUMBER_COLUMNS = {"actions": 2, "state": 1, "control_guidance_interval": 1, "condition_video_latent_indexes": 1}
# The manifest and a table have these under their own names, so they need no label.
SHOWN_COLUMNS = ("id", "seed", *ROLES)


class Choice(NamedTuple):
    """One value of an axis."""

    label: Any
    value: Any


def grid(prompt: str | dict[str, Any], /, **axes: Any) -> list[dict[str, Any]]:
    """Make a row for each combination of the axes, as a list of dicts for `vg.batch`. The last axis varies fastest.

        vg.grid("a {colour} car {time}", colour=["red", "blue"], time={"night": "after dark"}, seed=range(4))

    A list or a range is an axis, and so is a dict from each label to its value. An axis is filled in wherever a
    template names it. If it is not in the prompt, and has a column's name, it sets that. Each is kept as a label.

    Anything else is a column of every row. Text is a template too, as in `image="frames/{time}.png"`, and a function
    is given the row's labels, as in `expect_still=lambda row: row["motion"] == "still"`.
    """
    if "prompt" in axes:
        raise RequestError('grid: its first argument is the prompt. For several, write grid("{text}", text=[...])')
    if not isinstance(axes.get("labels", {}), Mapping):
        raise RequestError("grid: labels must be a dict of those that every row has. Each axis is a label already")
    choices = {name: read_axis(name, value) for name, value in axes.items() if is_axis(name, value)}
    fixed = {"prompt": prompt} | {name: value for name, value in axes.items() if name not in choices}
    templated = {name for value in fixed.values() for name in names_in(value)}
    for name in templated & fixed.keys():  # as in colour="red": an axis of one value
        choices[name] = read_axis(name, [fixed.pop(name)])
    check_names(templated, choices, fixed)
    settings = find_settings(choices, in_prompts=set(names_in([prompt, fixed.get("negative_prompt")])))
    count = math.prod(len(axis) for axis in choices.values())
    if count > MAX_ROWS:
        raise RequestError(f"grid: that is {count:,} rows, and the limit is {MAX_ROWS:,}")

    rows = []
    for combination in itertools.product(*choices.values()):
        chosen = dict(zip(choices, combination, strict=True))
        labels = {name: choice.label for name, choice in chosen.items()}
        values = {name: choice.value for name, choice in chosen.items()}
        row = {name: value(dict(labels)) if callable(value) else fill(value, values) for name, value in fixed.items()}
        row |= {name: values[name] for name in settings}
        kept = {name: label for name, label in labels.items() if name not in row or needs_label(name, chosen[name])}
        row["labels"] = {**row.get("labels", {}), **kept}
        rows.append(row)
    return rows


def find_settings(choices: dict[str, list[Choice]], in_prompts: set[str]) -> list[str]:
    """Name the axes that set a column. One in a prompt is only a word, as `size` is in "a {size} car"."""
    named_as_columns = [name for name in choices if name in COLUMNS]
    for name in in_prompts.intersection(named_as_columns):
        if not all(isinstance(choice.value, str) for choice in choices[name]):
            raise RequestError(
                f"grid: {name} is in the prompt, and could be the setting of that name too. Rename the axis, "
                f'and if it is both, add {name}=lambda row: row["its new name"]'
            )
    return [name for name in named_as_columns if name not in in_prompts]


def needs_label(name: str, choice: Choice) -> bool:
    return name not in SHOWN_COLUMNS or choice.label is not choice.value


def is_axis(name: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return name not in OBJECT_COLUMNS
    if name in NUMBER_COLUMNS and isinstance(value, list | tuple) and is_nested_numbers(value, NUMBER_COLUMNS[name]):
        return False
    if hasattr(value, "ndim"):  # an array of more dimensions is a picture, a clip or actions
        return value.ndim == 1
    return isinstance(value, list | tuple | range | Set | Iterator)


def is_nested_numbers(value: Any, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, numbers.Real)
    return isinstance(value, list | tuple) and len(value) > 0 and is_nested_numbers(value[0], depth - 1)


def read_axis(name: str, values: Any) -> list[Choice]:
    if isinstance(values, set | frozenset):
        values = sorted(values, key=str)  # a set's order differs from run to run
    pairs = values.items() if isinstance(values, Mapping) else ((value, value) for value in values)
    axis = [Choice(*pair) for pair in itertools.islice(pairs, MAX_ROWS + 1)]
    if not axis:
        raise RequestError(f"grid: the axis {name} has no values")
    return axis


def names_in(template: Any) -> Iterator[str]:
    """Yield the axes that a template names. A JSON prompt may name them at any depth."""
    if isinstance(template, dict | list):
        for part in template.values() if isinstance(template, dict) else template:
            yield from names_in(part)
    elif isinstance(template, str):
        try:
            fields = [field for _text, field, _format, _conversion in string.Formatter().parse(template)]
        except ValueError as error:
            raise RequestError(f"grid: {quote(template)}: {error}. Write a brace that is text twice") from None
        yield from (re.split(r"[.\[]", field)[0] for field in fields if field is not None)


def check_names(templated: set[str], choices: dict[str, list[Choice]], fixed: dict[str, Any]) -> None:
    """Refuse a place in a template that no axis fills, and a keyword that would have no effect."""
    if unfilled := templated - choices.keys():
        name = min(unfilled)
        advice = suggest(name, choices) or ". Pass a JSON prompt as a dict, and write a brace that is text twice"
        raise RequestError(f"grid: a template names {quote(name)}, and no axis has that name{advice}")
    may_be_read = choices.keys() if any(map(callable, fixed.values())) else ()
    for name in [*choices, *fixed]:
        if name not in templated and name not in COLUMNS and name not in may_be_read:
            advice = suggest_field(name, COLUMNS) or f": write {{{name}}} in the prompt, or put it in labels={{...}}"
            raise RequestError(f"grid: {name} is in no template, and is not a column{advice}")


def fill(template: Any, values: dict[str, Any]) -> Any:
    if isinstance(template, dict):
        return {key: fill(part, values) for key, part in template.items()}
    if isinstance(template, list):
        return [fill(part, values) for part in template]
    if not isinstance(template, str):
        return template
    try:
        return template.format_map(values)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise RequestError(f"grid: {quote(template)} cannot be filled in: {error}") from None
