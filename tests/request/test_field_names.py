"""What the Python API says of names that it does not have, and of very many of them."""

import pytest
from pydantic import ValidationError

import visualgen as vg
from visualgen.config.args import load_config
from visualgen.request.extras import EXTRA_KEYS
from visualgen.request.field_names import MEANINGS, suggest_field
from visualgen.server.wire import ImageBody, VideoBody

MANY = {f"key_{number}": 1 for number in range(5000)}


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("steps", "'num_inference_steps'"),
        ("cfg", "'guidance_scale'"),
        ("cfgScale", "'guidance_scale'"),
        ("frames", "'num_frames'"),
        ("duration", "'num_frames'"),
        ("fps", "'frame_rate'"),
        ("image", "'image_reference'"),
        ("negative", "'negative_prompt'"),
        ("size", "'width' and 'height'"),
        ("shift", "'flow_shift', in extra_params"),
        ("sede", "'seed'"),
        ("widht", "'width'"),
        ("negativePrompt", "'negative_prompt'"),
    ],
)
def test_params_name_the_field_that_was_meant(name, meant):
    with pytest.raises(ValidationError) as refusal:
        vg.VisualGenParams(**{name: 1})
    (problem,) = refusal.value.errors()
    assert (problem["type"], problem["loc"]) == ("extra_forbidden", (name,))
    assert problem["msg"].endswith(f"did you mean {meant}?")


# Settings of diffusers' pipelines, A1111's txt2img and ComfyUI's KSampler that have no counterpart here.
@pytest.mark.parametrize("body", [ImageBody, VideoBody])
def test_a_setting_that_we_lack_gets_no_suggestion(body):
    names = (
        "eta latents sigmas timesteps strength clip_skip prompt_2 prompt_embeds negative_prompt_embeds "
        "guidance_rescale mask_image return_dict sampler_name scheduler denoise denoising_strength subseed styles "
        "tiling hr_scale hr_prompt s_noise seed_resize_from_w mode lora"
    )
    assert {name: advice for name in names.split() if (advice := suggest_field(name, body.model_fields))} == {}


def test_every_meaning_is_a_real_field():
    real = {*ImageBody.model_fields, *VideoBody.model_fields, *EXTRA_KEYS}
    assert {field for fields in MEANINGS for field in fields} <= real


@pytest.mark.parametrize(
    "fields", [MANY, {"k" * 100_000: 1}, {"image_reference": MANY}, {"image_reference": [1] * 5000}], ids=range(4)
)
def test_huge_params_get_a_short_error(fields):
    with pytest.raises(ValidationError) as refusal:
        vg.VisualGenParams(**fields)
    assert len(str(refusal.value)) < 5000


def test_a_configs_many_unknown_keys_are_counted():
    with pytest.raises(vg.ConfigError, match=r"(?s)^key_0: unknown key.*\nand 4,985 more$"):
        load_config(MANY)
