"""Says which of our fields a user meant by a name that we do not have.

Nearness of spelling alone misleads: `steps` is nearer to `style` than to `num_inference_steps`. So the names that
diffusers, A1111, ComfyUI and other servers use are looked up first, and only a slip of the keyboard is guessed at.
"""

import difflib
import re
from collections.abc import Collection

from visualgen.errors import LONGEST_QUOTE

BOTH_SIDES = ("size", "width")
# Each group of names stands for the first of its fields that the request has.
MEANINGS = {
    ("num_inference_steps",): "steps step num_steps n_steps inference_steps infer_steps sampling_steps sample_steps "
    "num_sampling_steps ddim_steps",
    ("guidance_scale",): "cfg cfg_scale guidance scale guide_scale sample_guide_scale true_cfg_scale "
    "embedded_guidance_scale",
    ("num_frames",): "frames frame_num frame_count n_frames video_frames video_length length",
    ("seconds", "num_frames"): "seconds duration duration_seconds",
    ("frame_rate",): "fps frames_per_second",
    BOTH_SIDES: "size resolution image_size video_size dimensions aspect_ratio",
    ("width",): "w",
    ("height",): "h",
    ("seed",): "generator noise_seed base_seed random_seed manual_seed",
    ("prompt",): "text positive positive_prompt caption input inputs",
    ("negative_prompt",): "negative neg neg_prompt n_prompt negative_text",
    ("max_sequence_length",): "max_length max_seq_len max_tokens",
    ("n",): "batch_size n_iter num_images num_samples samples num_outputs num_images_per_prompt num_outputs_per_prompt",
    ("image_reference",): "image images init_image init_images input_image start_image first_frame image_path "
    "image_url vision_path reference_image",
    ("video_reference",): "video input_video init_video video_path video_url",
    ("model",): "model_id model_name ckpt_name checkpoint",
    ("extra_params",): "extras extra_body extra_args",
    ("flow_shift",): "shift sample_shift",
    ("enable_audio",): "sound enable_sound generate_sound generate_audio",
    ("use_guardrails",): "guardrails safety_checker enable_safety_checker",
}
# These look like a slip for one of our names, but are settings of their own, which we lack.
LOOK_ALIKES = "mode speed weight styles guidance_rescale guidance_scale_3 mask_reference"
LEAST_LIKENESS = 0.75  # difflib's ratio for two letters of four swapped
MOST_SLIPPED_LETTERS = 2


def bare(name: str) -> str:
    """Reduce a name to what `cfg_scale`, `cfgScale` and `CFG scale` share."""
    return re.sub(r"[-_ ]", "", name[:LONGEST_QUOTE].lower())


_FIELDS_BY_NAME = {bare(name): fields for fields, names in MEANINGS.items() for name in names.split()}
_FIELDS_BY_NAME |= dict.fromkeys(map(bare, LOOK_ALIKES.split()), ())


def find_meant(name: object, fields: Collection[str]) -> str | None:
    """Return the one of `fields` that `name` most likely stands for, or None if that would be a guess."""
    if not isinstance(name, str):
        return None
    sent = bare(name)
    by_spelling = {bare(field): field for field in fields}
    if sent in by_spelling:
        return by_spelling[sent]
    if sent in _FIELDS_BY_NAME:
        return next((field for field in _FIELDS_BY_NAME[sent] if field in fields), None)
    about_as_long = [spelling for spelling in by_spelling if abs(len(spelling) - len(sent)) <= MOST_SLIPPED_LETTERS]
    nearest = difflib.get_close_matches(sent, about_as_long, n=1, cutoff=LEAST_LIKENESS)
    if not nearest:
        return None
    field = by_spelling[nearest[0]]
    has_another_word = name.startswith(f"{field}_") or name.endswith(f"_{field}")  # as `prompt_2` or `hr_prompt`
    return None if has_another_word else field


def suggest_field(name: object, fields: Collection[str], extras: Collection[str] = ()) -> str:
    """Return `; did you mean 'x'?` for an unknown field, or nothing. `extras` are the keys of `extra_params`."""
    # `resolution` is a key of extra_params too, but only for a few modes, and whoever sends it here means the size.
    meant = find_meant(name, [*fields, *(key for key in extras if key != "resolution")])
    if meant is None:
        return ""
    if meant == "width" and _FIELDS_BY_NAME.get(bare(str(name))) == BOTH_SIDES:
        return "; did you mean 'width' and 'height'?"
    if meant in fields:
        return f"; did you mean {meant!r}?"
    if meant == name:
        return "; it belongs in extra_params"
    return f"; did you mean {meant!r}, in extra_params?"


def suggest_extra(name: object, extras: Collection[str], fields: Collection[str]) -> str:
    """Do as `suggest_field`, for an unknown key of `extra_params`."""
    meant = find_meant(name, [*extras, *fields])
    if meant in extras:
        return f"; did you mean {meant!r}?"
    if meant == name:
        return f"; {meant!r} belongs beside extra_params, not in it"
    advice = suggest_field(name, fields)
    return f"{advice.removesuffix('?')}, beside extra_params?" if advice else ""
