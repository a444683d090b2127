"""`extra_params`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import quote, suggest


@dataclass(frozen=True)
class ExtraParam:
    type: str
    default: Any
    description: str
    range: tuple[Any, ...] | None = None  # the choices for text; the least and the most for a number


SPECS = {
    "output_type": ExtraParam("str", "video", "image makes a still, with the image defaults", ("video", "image")),
    "use_duration_template": ExtraParam("bool", True, "State the length and the frame rate in the prompt"),
    "use_resolution_template": ExtraParam("bool", True, "State the size in the prompt"),
    "use_system_prompt": ExtraParam("bool", None, "Put the system prompt first; null follows the checkpoint"),
    "use_guardrails": ExtraParam("bool", True, "Check the prompts before generating"),
    "enable_audio": ExtraParam("bool", False, "Sound is not built yet, so true is refused"),
    "flow_shift": ExtraParam("float", None, "Moves a base model's steps towards high noise", (0.01, 1000.0)),
    "guidance_scale_2": ExtraParam("float", None, "Guidance for the low-noise transformer", (1.0, 1000.0)),
}
EVERYWHERE = ("output_type", "use_guardrails", "enable_audio")
UNBUILT = {
    "video-to-video": "condition_video_latent_indexes condition_video_keep condition_frame_indexes_vision",
    "action generation": "action_mode domain_name domain_id raw_action_dim action_chunk_size action use_state "
    "action_resolution action_fps view_point",
    "transfer": "edge blur depth seg wsm control_guidance control_guidance_interval num_video_frames_per_chunk "
    "num_conditional_frames num_first_chunk_conditional_frames max_frames show_control_condition show_input "
    "share_vision_temporal_positions emphasize_control_in_prompt",
}
FEATURE_OF = {key: feature for feature, keys in UNBUILT.items() for key in keys.split()}
# Upstream's defaults ask for nothing, and scripts send them back.
HARMLESS = {"condition_video_latent_indexes": [0, 1], "condition_video_keep": "first"}
TYPES = {"bool": (bool,), "str": (str,), "float": (float, int)}


def specs_for(checkpoint: Checkpoint) -> dict[str, ExtraParam]:
    specs = {key: spec for key, spec in SPECS.items() if key in (*EVERYWHERE, *checkpoint.family.extras)}
    if checkpoint.tasks == ("text-to-image",):
        specs["output_type"] = replace(specs["output_type"], default="image")
    return specs


def find_problems(extras: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> Iterator[str]:
    """Without a checkpoint, only those that every model would have."""
    specs = specs_for(checkpoint) if checkpoint else SPECS
    if unknown := [key for key in extras if key not in SPECS and key not in FEATURE_OF]:
        yield f"Unknown extra_params {quote(unknown)}. Supported: {sorted(specs)}{suggest(unknown[0], specs)}"
    for key, value in extras.items():
        if value is None or key in unknown:
            continue
        if checkpoint and key in SPECS and key not in specs:
            if value is not False:
                yield f"extra_params.{key}: {checkpoint.family.name} does not take it"
            continue
        if key in FEATURE_OF:
            if value is not False and value != HARMLESS.get(key):
                yield f"extra_params.{key}: not built yet: {FEATURE_OF[key]}"
            continue
        spec = SPECS[key]
        if type(value) not in TYPES[spec.type]:
            yield f"extra_params.{key}: expected type {spec.type} (got {quote(value)})"
        elif spec.range and not (
            value in spec.range if spec.type == "str" else spec.range[0] <= value <= spec.range[1]
        ):
            yield f"extra_params.{key}: {quote(value)} is out of range {list(spec.range)}"


def with_defaults(extras: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Every key. One that the family does not take is None."""
    given = {
        key: spec.default if extras.get(key) is None else extras[key] for key, spec in specs_for(checkpoint).items()
    }
    return dict.fromkeys(SPECS) | given
