"""The `extra_params` that ask for Cosmos3's other modes, as trtllm-serve spells them. None means "not sent"."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    ValidationError,
)
from pydantic_core import ErrorDetails

from visualgen.errors import MOST_DIGITS, excerpt, quote, suggest
from visualgen.media.hints import PRESETS
from visualgen.request.mode_prompts import VIEW_POINTS
from visualgen.request.modes import COMPUTED_HINTS, HINT_KINDS, ActionMode
from visualgen.request.params import MediaRef, array_as_reference, with_few_unknown_keys

MOST_FRAMES = 100_000  # in a clip that is made in chunks
OLDER_NAMES = {"condition_frame_indexes_vision": "condition_video_latent_indexes"}  # vLLM-Omni still uses it


def as_plain(value: Any) -> Any:
    """Turn an array, a tensor or one of numpy's numbers into lists and plain numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_rows(value: Any) -> Any:
    """Take a list of numbers, as a state is sent, for one row."""
    value = as_plain(value)
    if not isinstance(value, list | tuple):
        return value
    items = [as_plain(item) for item in value]
    return [items] if items and not isinstance(items[0], list | tuple) else items


def as_tier(value: Any) -> Any:
    return int(value) if isinstance(value, str) and len(value) <= MOST_DIGITS and value.isdecimal() else value


def in_order(interval: tuple[float, float]) -> tuple[float, float]:
    low, high = interval
    if low > high:
        raise ValueError("the lower timestep comes first")
    return interval


def as_reference(value: Any) -> Any:
    if isinstance(value, bytes):
        return MediaRef(value, "bytes")
    if isinstance(value, str) and re.fullmatch(r"[^,]{1,4096}\.\w{2,11}", value):  # base64 has no full stop
        raise ValueError('text is read as base64: give a file as MediaRef(path, "path")')
    return MediaRef(value, "base64") if isinstance(value, str) else array_as_reference(value)


def as_hint_object(value: Any) -> Any:
    """Turn the short forms of a hint, true and a bare clip, into the object."""
    if value is True:
        return {}
    if isinstance(value, str | bytes | MediaRef) or hasattr(value, "__array__"):
        return {"control": value}
    if not isinstance(value, dict):
        raise ValueError("a hint is true, a clip, or an object with its preset or its control")
    if value.get("control_path") is not None:
        raise ValueError("control_path is not accepted: send the clip itself as control, in base64")
    given = {key: item for key, item in value.items() if item is not None}
    return with_few_unknown_keys(given, HintKeys.model_fields)


Number = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(as_plain)]
Count = Annotated[StrictInt, Field(ge=0, le=MOST_FRAMES), BeforeValidator(as_plain)]
Length = Annotated[StrictInt, Field(ge=1, le=MOST_FRAMES), BeforeValidator(as_plain)]
Indexes = Annotated[list[Count], Field(min_length=1, fail_fast=True), BeforeValidator(as_plain)]
Value = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-1e30, le=1e30)]  # within float32
Row = Annotated[list[Value], Field(min_length=1, fail_fast=True)]
Rows = Annotated[list[Row], Field(min_length=1, max_length=MOST_FRAMES - 1, fail_fast=True), BeforeValidator(as_rows)]
Tier = Annotated[Literal[256, 480, 704, 720], BeforeValidator(as_tier)]
Interval = Annotated[tuple[Number, Number], AfterValidator(in_order)]


class HintKeys(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    control: Annotated[MediaRef, BeforeValidator(as_reference)] | None = None
    control_weight: Annotated[Number, Field(ge=0)] | None = None
    preset_edge_threshold: StrictStr | None = None
    preset_blur_strength: StrictStr | None = None


HintValue = Annotated[HintKeys, BeforeValidator(as_hint_object)]


class ModeKeys(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    condition_video_latent_indexes: Indexes | None = Field(
        None, description="The output's latent frames that the video gives; null means [0, 1]"
    )
    condition_video_keep: Literal["first", "last"] | None = Field(
        None, description="The end of the video that the output opens with; null means first"
    )
    resolution: Tier | None = Field(None, description="The tier whose size nearest to the video's shape is made")

    chunked: StrictBool | None = Field(None, description="Make a clip or a rollout of any length, in chunks")
    num_video_frames_per_chunk: Length | None = Field(None, description="Frames that the model makes at once")
    num_conditional_frames: Count | None = Field(None, description="Frames that a chunk takes over from the one before")

    edge: HintValue | None = Field(None, description="Follow the video's edges, or a supplied clip of edges")
    blur: HintValue | None = Field(None, description="Follow the video blurred, or a supplied blurred clip")
    depth: HintValue | None = Field(None, description="Follow a supplied clip of depth")
    seg: HintValue | None = Field(None, description="Follow a supplied clip of segmentation")
    wsm: HintValue | None = Field(None, description="Follow a supplied world-scenario map")
    control_guidance: Annotated[Number, Field(ge=0, le=1000)] | None = Field(
        None, description="How hard to push towards the hints"
    )
    control_guidance_interval: Interval | None = Field(None, description="The timesteps at which that applies")
    num_first_chunk_conditional_frames: Count | None = Field(
        None, description="Frames of the video that a transfer opens with"
    )
    max_frames: Length | None = Field(None, description="The most frames that a transfer makes; null means 5,000")
    show_control_condition: StrictBool | None = Field(None, description="Show the hints to the left of the result")
    show_input: StrictBool | None = Field(None, description="Show the video to the left of the result")
    share_vision_temporal_positions: StrictBool | None = Field(
        None, description="false puts the hints before the target in time"
    )
    emphasize_control_in_prompt: StrictBool | None = Field(
        None, description="false leaves out the sentence that names the hints"
    )

    action_mode: ActionMode | None = Field(None, description="What is given and what is found: frames or actions")
    domain_name: StrictStr | None = Field(None, description="The robot or vehicle")
    domain_id: Count | None = Field(None, description="The robot or vehicle, by its number")
    raw_action_dim: Length | None = Field(None, description="Values in one action")
    action_chunk_size: Length | None = Field(None, description="Actions that the model takes at once")
    action: Rows | None = Field(None, description="Rows of actions in the model's space, or a policy's state")
    use_state: StrictBool | None = Field(None, description="Tell a policy the state in action")
    action_resolution: Tier | None = Field(None, description="The tier of the canvas that the picture is put on")
    action_fps: Annotated[Number, Field(ge=0.1, le=1000)] | None = Field(
        None, description="Places the actions in time, in place of the frame rate"
    )
    view_point: StrictStr | None = Field(None, description="Wrap a plain prompt in a caption for this camera")

    @property
    def hints(self) -> dict[str, HintKeys]:
        """Those that were sent, in the model's order."""
        return {kind: getattr(self, kind) for kind in HINT_KINDS if getattr(self, kind)}


CONTINUATION_KEYS = ("condition_video_latent_indexes", "condition_video_keep")
CHUNK_KEYS = ("num_video_frames_per_chunk", "num_conditional_frames")
TRANSFER_KEYS = (
    "control_guidance",
    "control_guidance_interval",
    "num_first_chunk_conditional_frames",
    "max_frames",
    "show_control_condition",
    "show_input",
    "share_vision_temporal_positions",
    "emphasize_control_in_prompt",
)
ACTION_KEYS = (
    "domain_name",
    "domain_id",
    "raw_action_dim",
    "action_chunk_size",
    "action",
    "use_state",
    "action_resolution",
    "action_fps",
    "view_point",
)
MODE_KEYS = frozenset([*ModeKeys.model_fields, *OLDER_NAMES])
SWITCHES = [key for key, field in ModeKeys.model_fields.items() if field.annotation == StrictBool | None]
# The type of each key, as `VisualGen.extra_param_specs` names it.
MODE_TYPES = {
    **dict.fromkeys(ModeKeys.model_fields, "int"),
    **dict.fromkeys(SWITCHES, "bool"),
    **dict.fromkeys(HINT_KINDS, "dict"),
    **dict.fromkeys(("control_guidance", "action_fps"), "float"),
    **dict.fromkeys(("condition_video_keep", "action_mode", "domain_name", "view_point"), "str"),
    **dict.fromkeys(("condition_video_latent_indexes", "control_guidance_interval", "action"), "list"),
}
# trtllm-serve's defaults for two keys. Without a video they ask for nothing, and scripts send them back.
HARMLESS = {"condition_video_latent_indexes": [0, 1], "condition_video_keep": "first"}


def asks_for_nothing(key: str, value: Any) -> bool:
    """Say whether the value leaves its feature off, so that a request without the feature can ignore it."""
    if value is None or value is False:
        return True
    return key in HARMLESS and as_plain(value) == HARMLESS[key]


def sent_values(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the modes' keys, under their present names. Null means absent, and so does false unless for a switch."""
    values = {}
    for key in [*OLDER_NAMES, *ModeKeys.model_fields]:
        value = extras.get(key)
        if value is not None and (value is not False or key in SWITCHES):
            values[OLDER_NAMES.get(key, key)] = value
    return values


def read_mode_keys(extras: Mapping[str, Any]) -> ModeKeys | None:
    """Read the modes' keys. It is None if one has a bad value, which `find_value_problems` reports."""
    try:
        return ModeKeys.model_validate(sent_values(extras))
    except ValidationError:
        return None


def describe(problem: ErrorDetails) -> str:
    """Put one of pydantic's errors into our words."""
    place = excerpt(".".join(map(str, problem["loc"])))
    if problem["type"] == "extra_forbidden":
        return f"extra_params.{place} is unknown{suggest(problem['loc'][-1], HintKeys.model_fields)}"
    return f"extra_params.{place}: {problem['msg'].removeprefix('Value error, ')} (got {quote(problem['input'])})"


def hint_problems(kind: str, hint: HintKeys) -> Iterator[str]:
    if hint.control is None and kind not in COMPUTED_HINTS:
        yield f"extra_params.{kind} cannot be computed from a video, as only edge and blur can: send a clip as control"
    for owner, key in COMPUTED_HINTS.items():
        preset = getattr(hint, key)
        if preset is not None and owner != kind:
            yield f"extra_params.{kind}.{key} belongs to {owner}"
        elif preset is not None and preset not in PRESETS:
            yield f"extra_params.{kind}.{key}: {quote(preset)} is an unknown preset: choose from {', '.join(PRESETS)}"


def find_value_problems(extras: Mapping[str, Any]) -> Iterator[str]:
    """Say what is wrong with the values of the modes' keys, whatever the model and the rest of the request."""
    for older, present in OLDER_NAMES.items():
        both = [as_plain(extras[key]) for key in (older, present) if extras.get(key) is not None]
        if len(both) == 2 and extras[older] is not False and both[0] != both[1]:
            yield f"extra_params.{older} is another name for {present}, but they differ"
    try:
        keys = ModeKeys.model_validate(sent_values(extras))
    except ValidationError as error:
        first_of_each = {problem["loc"][0]: problem for problem in reversed(error.errors())}
        yield from map(describe, reversed(first_of_each.values()))
        return
    for kind, hint in keys.hints.items():
        yield from hint_problems(kind, hint)
    if keys.view_point is not None and keys.view_point not in VIEW_POINTS:
        yield f"extra_params.view_point: {quote(keys.view_point)} is unknown: choose from {', '.join(VIEW_POINTS)}"
