"""Faults that users report in other diffusion servers, with their inputs. Others are tested under their topics."""

import re
import shutil
import sys
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

import visualgen as vg
from tests.helpers import IMAGE, INT8, QUICK, edit_json, write_lists
from tests.kernels.oracle import draw, exact, l1
from visualgen.attention import attend
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.kernels import int8
from visualgen.pocket.random_model import save_random_model
from visualgen.request.resolve import resolve

ATTENTION = yaml.safe_load(INT8.read_text())["attention_config"]
STILL = vg.VisualGenParams(seed=0, extra_params=IMAGE)
each_arithmetic = pytest.mark.parametrize("emulate", [False, True], ids=["the CPU's", "a GPU's"])


def test_a_whitelisted_last_word_after_a_two_word_match_keeps_the_offsets(tmp_path):
    guardrail = vg.Guardrail(blocklist=write_lists(tmp_path, ["ice box", "flat"], allowed=["flat"]))
    assert [(each.text, each.span) for each in guardrail.check("an ice box lies flat").findings] == [
        ("ice box", (3, 10))
    ]


def test_a_brand_is_named_and_the_generic_noun_is_offered(tmp_path):
    guardrail = vg.Guardrail(blocklist=write_lists(tmp_path, ["xbox"]))
    (finding,) = guardrail.check("a robot arm picks up an Xbox controller").findings
    assert (finding.text, finding.entry, finding.suggestion.lower()) == ("Xbox", "xbox", "game controller")
    assert guardrail.check(f"a robot arm picks up a {finding.suggestion}").safe


def test_a_guardrail_that_cannot_be_set_up_names_the_gated_repository(tmp_path, monkeypatch):
    def offline():
        raise OSError("no token")

    module = SimpleNamespace(Qwen3Guard=offline, RetinaFaceFilter=offline)
    monkeypatch.setitem(sys.modules, "cosmos_guardrail.cosmos_guardrail", module)
    for options in ({"blocklist": tmp_path}, {"blocklist": tmp_path / "absent"}, {"guardrail_networks": True}):
        with pytest.raises(vg.ConfigError, match=r"gated .*nvidia/Cosmos-1\.0-Guardrail"):
            vg.VisualGen("pocket-4step", QUICK, **options)


@each_arithmetic
def test_values_near_the_fp16_limit_do_not_overflow(emulate):
    q, k, v = (x.half() for x in draw(20, 300))
    v = (60_000 + 1000 * v).clamp(max=torch.finfo(torch.float16).max)
    assert l1(attend(q, k, v, ATTENTION, emulate=emulate).double(), exact(q, k, v)[0]) < 0.02


@each_arithmetic
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(28, 4, 64), (64, 8, 128), (2, 2, 72), (2, 2, 160)])
def test_real_models_grouped_heads_and_odd_head_sizes(emulate, heads, kv_heads, size):
    q, k, v = draw(33, 70, size, heads=heads, kv_heads=kv_heads)
    assert l1(attend(q, k, v, ATTENTION, emulate=emulate), exact(q, k, v)[0]) < 0.06


def test_a_recipe_reaches_the_denoiser_alone_and_refuses_a_vaes_head_size(monkeypatch):
    sdpa, kernel, heads = F.scaled_dot_product_attention, int8.in_blocks, []
    monkeypatch.setattr(int8, "in_blocks", lambda q, *rest, **keys: heads.append(q.shape) or kernel(q, *rest, **keys))
    with vg.VisualGen("pocket-4step", QUICK | {"attention_config": ATTENTION}) as engine:
        heads.clear()  # of the self-test
        engine.generate("a red car", STILL)
    assert heads == [(1, 4, 96, 64)] * (4 * 5) and F.scaled_dot_product_attention is sdpa
    with pytest.raises(vg.ConfigError, match="head sizes up to 256, not 512"):
        attend(*draw(8, 8, 512), ATTENTION)


def test_after_warm_up_a_cache_follows_a_step_count_that_was_left_out():
    config = {"cache_config": {"cache_backend": "teacache", "coefficients": [0.07]}}
    config["compilation_config"] = {"resolutions": [[32, 32]], "num_frames": [1]}
    params = STILL.model_copy(update={"width": 32, "height": 32, "guidance_scale": 1.0})
    with vg.VisualGen("pocket", config) as engine:
        receipt = engine.generate("a red car", params).receipt
    # Each step adds 0.07 and the threshold is 0.2, so every third is computed, and so is the last of the 35.
    assert receipt["skipped"]["steps"]["prompt"] == [step for step in range(1, 35) if step % 3 != 1]


def test_sizes_follow_the_checkpoint_and_frames_are_never_changed_in_silence(family, tmp_path):
    folder = shutil.copytree(family("Wan2.2-TI2V"), tmp_path / "model")
    edit_json(folder / "vae/config.json", scale_factor_spatial=16)  # as published
    checkpoint = open_checkpoint(folder)

    def plan(**fields):
        return resolve("a car", vg.VisualGenParams(**fields), checkpoint)

    for width, height, nearest in ((1280, 720, "1280x704 or 1280x736"), (640, 624, "640x608 or 640x640")):
        with pytest.raises(vg.RequestError, match=f"multiples of 32 .* try {nearest}"):
            plan(width=width, height=height)
    for asked, made in ((2, 1), (190, 189)):
        lowered = plan(num_frames=asked)
        assert lowered.num_frames == made and f"lowered from {asked} to {made}" in lowered.warnings[0]
    with pytest.raises(ValueError, match="num_frames"):
        plan(num_frames=0)


def test_without_ffmpeg_a_clip_is_still_h264_in_its_own_colours(student, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    output = student.generate("a red car by day", vg.VisualGenParams(seed=0, num_frames=5))
    with av.open(output.save(tmp_path / "car.mp4")) as file:
        assert (file.streams.video[0].codec_context.name, file.streams.video[0].pix_fmt) == ("h264", "yuv420p")
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    assert np.abs(frames.astype(int) - output.video[0].numpy()).mean() < 4


def test_a_deep_model_shows_its_progress_while_it_loads(tmp_path, caplog):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = save_random_model(tmp_path, distilled=True, num_hidden_layers=12, **sizes)
    with caplog.at_level("INFO", "visualgen"):
        vg.VisualGen(folder, QUICK).shutdown()
    assert re.findall(r"Loaded (\d+) of \d+ layers", caplog.text) == ["0", "100", "200"]
