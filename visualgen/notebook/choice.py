"""Which model or server a notebook uses: what its first cell says, or what the VISUALGEN_* variables say."""

import os
from typing import NamedTuple

from visualgen.checkpoint.locate import BUNDLED
from visualgen.files import PathLike


class Setting(NamedTuple):
    variable: str
    value: str


def read_variables(task: str, kinds: tuple[str, ...]) -> Setting | None:
    """The first variable of these kinds that is set. A task's own form, such as VISUALGEN_MODEL_T2I, comes first."""
    suffixes = [f"_{task}", ""] if task else [""]
    for suffix in suffixes:
        for kind in kinds:
            variable = f"VISUALGEN_{kind}{suffix}"
            if value := os.environ.get(variable):
                return Setting(variable, value)
    return None


def find_replacement(model: PathLike, url: str, task: str, kinds: tuple[str, ...]) -> Setting | None:
    """The variable that takes the place of a bundled model. Any other model, or a URL, wins. It says which."""
    setting = read_variables(task, kinds)
    if setting is None or setting.value == (url or model):
        return None
    if url or model not in BUNDLED:
        print(f"{setting.variable} is set, but this notebook names {url or model}, and that wins.")
        return None
    print(f"{setting.variable} is set, so {setting.value} takes the place of {model}.")
    return setting


def choose_model(model: PathLike, *, task: str = "") -> PathLike:
    """The model to open in this process: `model`, unless it is a bundled one and VISUALGEN_MODEL names another."""
    setting = find_replacement(model, "", task, ("MODEL",))
    return setting.value if setting else model
