"""The columns by which a row asks for a continuation, a transfer or actions. They mean what `generate`'s flags do."""

import re
from typing import Any

import numpy as np

from visualgen.client.file_request import FileRequest, UnitFlags
from visualgen.dataset.cells import BOOLEANS
from visualgen.dataset.row import BatchRow
from visualgen.errors import RequestError, quote, suggest
from visualgen.media.hints import PRESETS
from visualgen.request.action_rows import read_action_table, read_actions
from visualgen.request.modes import COMPUTED_HINTS, HINT_KINDS

UNIT_COLUMNS = ("units", "scaling", "poses")
CALL_COLUMNS = ("state", *UNIT_COLUMNS)  # settings of the client's calls, which no server sees
MODE_COLUMNS = ("control", "domain", "sound", *CALL_COLUMNS)


def read_computed_hint(kind: str, cell: Any) -> dict[str, Any] | bool | None:
    """Read a hint's cell that says true, false or a preset. Returns None for any other, which must be a clip."""
    if not isinstance(cell, str | bool):
        return None
    word = str(cell).lower()
    if BOOLEANS.get(word) is False:
        return False
    if word not in BOOLEANS and word not in PRESETS:
        return None
    if kind not in COMPUTED_HINTS:
        raise ValueError("only edge and blur are computed from the video, so this must be a clip's path")
    return {COMPUTED_HINTS[kind]: word} if word in PRESETS else {}


def named_hints(control: Any) -> list[str]:
    """Read a `control` cell, such as "edge" or "edge, blur"."""
    kinds = re.findall(r"\w+", control) if isinstance(control, str) else control
    if not isinstance(kinds, list):
        raise RequestError(f"control: it must name hints, and a hint's file has its own column (got {quote(control)})")
    for kind in kinds:
        if kind not in HINT_KINDS:
            choices = f"{', '.join(HINT_KINDS)}{suggest(kind, HINT_KINDS)}"
            raise RequestError(f"control: {quote(kind)} is no hint: choose from {choices}")
    return kinds


def spell_as_extras(fields: dict[str, Any], roles: set[str]) -> None:
    """Replace the columns of our own naming by the keys of extra_params that they stand for."""
    for kind in [*named_hints(fields.pop("control", [])), *roles.intersection(HINT_KINDS)]:
        fields.setdefault(kind, {})
    renamed = {}
    if "sound" in fields:
        renamed["enable_audio"] = fields.pop("sound")
    if "domain" in fields:
        domain = str(fields.pop("domain"))
        if domain.isdecimal():
            renamed["domain_id"] = int(domain)
        else:
            renamed["domain_name"] = domain
    for key, value in renamed.items():
        if fields.setdefault(key, value) != value:
            raise RequestError(f"{key} is given twice, under two names, and the values differ")


def imply_mode(row: BatchRow, *, video_is_the_files: bool) -> None:
    """Set what a row's inputs imply: the mode of its actions, and that a continuation goes on from the end."""
    extras = dict(row.extras)
    if "actions" in row.inputs:
        extras.setdefault("action_mode", "forward_dynamics")
    elif "state" in row.fields:
        extras.setdefault("action_mode", "policy")
    # A request file that names its own video means what it means upstream, where a clip is made again from its start.
    goes_on = "seconds" in row.fields or not video_is_the_files
    if "video" in row.inputs and goes_on and not (row.hints or extras.get("action_mode")):
        extras.setdefault("condition_video_keep", "last")
    if extras:
        row.fields["extra_params"] = extras


def find_conflict(row: BatchRow) -> str | None:
    """Say why a row's cells ask for two modes, or hold what its mode would ignore."""
    roles = row.inputs.keys()
    action_mode = row.extras.get("action_mode")
    if row.is_still and "image" in roles:
        return f"an image starts a clip, but this row asks for a still ({row.fields['format']})"
    if row.is_still and (roles or not row.is_plain):
        return f"{row.mode} makes a clip, but this row asks for a still ({row.fields['format']})"
    if {"image", "video"} <= roles:
        return "it has an image and a video: keep one"
    if row.hints and (action_mode or "image" in roles):
        return "a hint follows videos, and cannot be combined with an image or with actions"
    for kind in row.hints:
        if kind not in roles and kind not in COMPUTED_HINTS and not row.extras[kind]:
            return f"only edge and blur are computed from the video: name a clip in the column {kind}"
    if row.mode == "continuation" and "seconds" in row.fields and row.extras["condition_video_keep"] == "first":
        return "seconds goes on from the video's end, but condition_video_keep is first"
    if action_mode:
        return find_action_conflict(row, action_mode)
    if idle := [name for name in (*UNIT_COLUMNS, "stats") if name in row.fields or name in roles]:
        return f"{idle[0]} needs actions, a state or an action_mode"
    return None


def find_action_conflict(row: BatchRow, mode: str) -> str | None:
    roles = row.inputs.keys()
    plays = mode == "forward_dynamics"
    if row.fields["format"] == "pt":
        return "actions cannot be kept in the pt format: use mp4 or safetensors"
    if not plays and "actions" in roles:
        return f"{mode} finds the actions itself: leave actions empty"
    if not plays and "poses" in row.fields:
        return "poses describes the actions that forward_dynamics plays"
    if mode != "policy" and "state" in row.fields:
        return f"state is for a policy (got {mode})"
    if mode == "inverse_dynamics" and "video" not in roles:
        return "inverse_dynamics needs a video, whose actions it finds"
    if not roles & {"image", "video"}:
        return f"{mode} needs an image, its first frame"
    if plays and ("actions" in roles) == ("action" in row.extras):
        return "forward_dynamics needs the actions to play, in either actions or extra_params.action"
    if plays and "units" not in row.fields:
        return "say what the actions are in the column units: physical, or model if they are already scaled"
    return None


def file_request(row: BatchRow) -> FileRequest:
    """Write a row that is not plain as the client's calls take it."""
    fields = {name: value for name, value in row.fields.items() if name not in CALL_COLUMNS}
    extras = row.extras | {"output_type": "video"}
    if "fps" in fields:
        fields["frame_rate"] = fields.pop("fps")
    files = dict(row.paths)
    units = UnitFlags(stats=files.pop("stats", None), **{name: row.fields.get(name) for name in UNIT_COLUMNS})

    table = None
    state: np.ndarray | None = None
    given = extras.pop("action", None) if row.extras.get("action_mode") else None
    if row.mode == "forward_dynamics":
        table = read_action_table(files.pop("actions", given))
    elif row.mode == "policy" and (given is not None or "state" in row.fields):
        state = read_actions(row.fields.get("state", given), "state")

    prompt = fields.pop("prompt")
    format = fields.pop("format")
    seconds = fields.pop("seconds", None)
    fields["extra_params"] = extras
    return FileRequest(prompt, fields, format, files, seconds, rows=state, table=table, units=units)
