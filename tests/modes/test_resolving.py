"""Each mode's defaults, refusals and warnings, which need no weights."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

import visualgen as vg
from tests.helpers import copy_model, edit_json, file_bytes
from tests.modes.oracles import clip
from tests.modes.requests import DROID, IMAGE, MOVES, PROMPT, STATE, VIDEO, request
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.media.clips import array_as_clip
from visualgen.request.chunk import cut_chunk
from visualgen.request.prompts import default_negative_prompt
from visualgen.request.resolve import resolve

UNSET = dict.fromkeys(("width", "height", "num_inference_steps", "negative_prompt"))
SOURCE = {"video_reference": VIDEO}
EDGE = SOURCE | {"edge": True}
POLICY = {"image_reference": IMAGE, "action_mode": "policy", **DROID}
FORWARD = POLICY | {"action_mode": "forward_dynamics", "action": MOVES[:8]}
FIVE_PANELS = {"blur": True, "seg": VIDEO, "show_control_condition": True, "show_input": True}
INVERSE = SOURCE | {"action_mode": "inverse_dynamics", **DROID}


def video(frames, frame_rate=None, width=32, height=18):
    return vg.MediaRef(array_as_clip(clip(frames, width, height), frame_rate), "bytes")


@pytest.fixture(scope="module")
def models(omni):
    return {name: open_checkpoint(model) for name, model in (omni | {"pocket": "pocket"}).items()}


@pytest.fixture
def plan(models):
    return lambda model="base", prompt=PROMPT, **keys: resolve(prompt, request(**UNSET | keys), models[model])


def summary(plan):
    return str(plan.shape), plan.frame_rate, plan.num_inference_steps, plan.guidance_scale, plan.flow_shift


@pytest.mark.parametrize(
    ("model", "keys", "wanted"),
    [
        ("base", {"video_reference": video(9, 30)}, ("1280x720 with 189 frames", 30, 35, 6, 10)),
        ("base", {"video_reference": video(9, 30, 24, 32), "num_frames": 9}, ("832x1104 with 9 frames", 24, 35, 6, 10)),
        ("base", {"video_reference": video(9), "resolution": "480"}, ("832x480 with 189 frames", 24, 35, 6, 10)),
        ("distilled", {"video_reference": video(9, 30)}, ("1280x720 with 189 frames", 30, 4, 1, 1)),
        ("pocket", {"video_reference": video(9)}, ("96x64 with 17 frames", 12, 35, 2, 5)),
        ("base", {"video_reference": video(200, 30), "edge": True}, ("1280x720 with 189 frames", 30, 35, 3, 10)),
        ("base", {"depth": video(200, 30), "chunked": True}, ("1280x720 with 200 frames", 30, 35, 3, 10)),
        ("base", {"wsm": video(200, 30)}, ("1280x720 with 101 frames", 10, 35, 1, 10)),
        ("base", {"wsm": video(200), "chunked": True}, ("1280x720 with 200 frames", 10, 35, 1, 10)),
        ("base", {"video_reference": video(9), "seg": video(9, 10)}, ("1280x720 with 9 frames", 10, 35, 3, 10)),
        ("base", {"seg": video(18), "depth": video(10)}, ("1280x720 with 18 frames", 24, 35, 6, 10)),
        ("base", POLICY | {"domain_name": "av", "action_chunk_size": None}, ("96x64 with 61 frames", 10, 30, 1, 5)),
        ("policy", {"image_reference": IMAGE, "action": STATE}, ("96x64 with 9 frames", 15, 4, 3, 5)),
    ],
)
def test_defaults(plan, model, keys, wanted):
    assert summary(plan(model, **keys)) == wanted


@pytest.mark.parametrize(("hints", "wanted"), [(["blur"], 1.5), (["seg"], 2), (["wsm"], 3), (["depth", "edge"], 1)])
def test_control_guidance_follows_the_hints(plan, hints, wanted):
    transfer = plan(**dict.fromkeys(hints, VIDEO)).transfer
    assert transfer.control_guidance == wanted and [hint.kind for hint in transfer.hints] == sorted(hints, reverse=True)


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({"depth": video(17)}, (17, 1, 1)),
        ({"depth": video(1), "num_video_frames_per_chunk": 93, "num_conditional_frames": 1}, (1, 0, 1)),
        ({"depth": video(94)}, (93, 1, 2)),
        ({"depth": video(17), "num_video_frames_per_chunk": 90}, (93, 1, 1)),
        (SOURCE | {"chunked": True, "num_frames": 190}, (101, 5, 2)),
        (SOURCE | {"chunked": True, "num_frames": 30}, (33, 5, 1)),
        (SOURCE | {"chunked": True, "num_frames": 100_000}, (189, 5, 544)),
    ],
)
def test_chunks(plan, keys, wanted):
    chunks = plan(**keys).chunks
    assert (chunks.frames, chunks.overlap, chunks.count) == wanted


def test_the_text_of_each_mode(plan):
    continued = plan(prompt="A car.", **SOURCE, chunked=True, num_frames=1000, num_video_frames_per_chunk=49)
    assert "The video is 2.0 seconds long" in continued.prompt_text and continued.use_system_prompt
    hinted = plan(prompt="A car. \n", depth=VIDEO, **EDGE)
    assert hinted.prompt_text == (
        "A car. Follow the edge, depth control video precisely: shape, contour, silhouette, position, and motion of "
        "every visible structure must align with the edge, depth signal at every frame."
    )
    assert hinted.negative_text == "" and not hinted.use_system_prompt
    assert plan(prompt="Go ", **POLICY).prompt_text == "Go "
    assert plan(guidance_scale=2, **POLICY).negative_text == ""
    assert plan(guidance_scale=2, **FORWARD).negative_text == default_negative_prompt()
    caption = json.loads(plan(prompt='Say "go" ', view_point="wrist_view", **POLICY).prompt_text)
    assert caption["actions"] == [{"time": "0:00-0:01", "description": 'Say "go".'}]


def test_a_picture_is_shrunk_to_its_canvas_and_cut_to_whole_latents(plan):
    image = vg.MediaRef(file_bytes(clip(1, 640, 540)[0]), "bytes")
    got = plan(**POLICY | {"image_reference": image, "action_resolution": 256})
    assert (got.actions.canvas, got.actions.picture, got.width, got.height) == ((320, 256), (303, 256), 288, 256)
    assert got.image.crop == (0, 0, 608, 540)


def test_inverse_dynamics_takes_the_frames_of_the_domains_rate(plan):
    got = plan(**INVERSE | {"video_reference": video(17, 30, 96, 64), "width": 96, "height": 64})
    assert np.array_equal(cut_chunk(got, 0, None, 4).opening, VIDEO[:17:2]) and not got.warnings


@pytest.mark.parametrize("actions", [MOVES[:8], MOVES[:8].tolist(), list(MOVES[:8]), torch.tensor(MOVES[:8])])
def test_actions_are_an_array_a_list_or_a_tensor(plan, actions):
    assert np.array_equal(plan(**FORWARD | {"action": actions}).actions.given, MOVES[:8])


def test_a_domain_is_a_name_an_id_or_an_id_with_a_width(plan):
    unnamed = POLICY | {"domain_name": None}
    assert plan(**unnamed, domain_id=8).actions == plan(**POLICY).actions
    assert plan(**unnamed, domain_id=30, raw_action_dim=5).actions.width == 5
    assert plan(**FORWARD | {"domain_name": "libero"}).actions.width == 10


@pytest.mark.parametrize("keys", [{"edge": False}, {"show_input": False, "use_state": False, "chunked": False}])
def test_keys_that_ask_for_nothing_are_harmless_in_a_plain_request(plan, keys):
    assert plan(**keys).task == "text-to-video"


def test_the_default_params_of_an_engine_ask_for_no_mode(engines):
    params = engines["base"].default_params
    assert {"action_mode", "edge", "condition_video_keep"} <= params.extra_params.keys()
    assert engines["base"]._service.admit(PROMPT, params).task == "text-to-video"


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("base", SOURCE | {"condition_video_latent_indexes": []}, "at least 1 item"),
        ("base", SOURCE | {"condition_video_latent_indexes": [-1]}, "greater than or equal to 0"),
        ("base", SOURCE | {"condition_video_latent_indexes": [0.5]}, "valid integer"),
        ("base", SOURCE | {"condition_video_latent_indexes": [True]}, "valid integer"),
        ("base", SOURCE | {"condition_frame_indexes_vision": [3], "num_frames": 12}, "3 is out of range"),
        ("base", SOURCE | {"condition_frame_indexes_vision": [0], "condition_video_latent_indexes": [1]}, "differ"),
        ("base", SOURCE | {"condition_video_latent_indexes": [0], "num_frames": 1}, "num_frames above 1"),
        ("base", SOURCE | {"image_reference": IMAGE}, "cannot be sent together"),
        ("base", SOURCE | {"output_type": "image"}, "output_type cannot be image"),
        ("base", SOURCE | {"width": 100, "height": 64}, "multiples of 16"),
        ("base", SOURCE | {"num_video_frames_per_chunk": 9}, "only for a transfer"),
        ("base", SOURCE | {"control_guidance": 2}, "only for a transfer"),
        ("base", SOURCE | {"edge": False}, "edge cannot be false"),
        ("base", SOURCE | {"chunked": True, "num_frames": 100_001}, "100,000 at most"),
        ("base", SOURCE | {"chunked": True, "num_conditional_frames": 4}, "must be 0 or 4k+1"),
        ("base", SOURCE | {"chunked": True, "num_video_frames_per_chunk": 5}, "must be smaller than"),
        ("base", {"video_reference": [video(5), video(5)]}, "one video is taken"),
        ("base", {"image_reference": vg.MediaRef(b"\0\0\0\x18ftypisom", "bytes")}, "send it as video_reference"),
        ("base", {"condition_video_keep": "last"}, "only for a continuation"),
        ("base", {"edge": True}, "send video_reference"),
        ("base", {"depth": VIDEO, "show_input": True}, "show_input needs the source"),
        ("base", {"depth": VIDEO, "num_first_chunk_conditional_frames": 1}, "needs the source"),
        ("base", {"depth": VIDEO, "image_reference": IMAGE}, "cannot be combined with image_reference"),
        ("base", {"depth": "not base64!"}, "extra_params.depth is not valid base64"),
        ("base", {"depth": 1}, "a hint is true, a clip, or an object"),
        ("base", SOURCE | {"seg": True}, "seg cannot be computed"),
        ("base", SOURCE | {"edge": {"control_path": "a.mp4"}}, "control_path is not accepted"),
        ("base", SOURCE | {"edge": {"preset_edge_threshold": "hard"}}, "unknown preset"),
        ("base", SOURCE | {"edge": {"preset_blur_strength": "low"}}, "belongs to blur"),
        ("base", SOURCE | {"edge": {"contrl": "a"}}, "did you mean 'control'"),
        ("base", EDGE | {"blur": {"control_weight": 2}}, "must be equal"),
        ("base", EDGE | {"control_guidance_interval": [900, 100]}, "lower timestep comes first"),
        ("base", EDGE | {"num_first_chunk_conditional_frames": 21}, "can be 20 at most"),
        ("base", EDGE | {"enable_audio": True}, "cannot be combined with transfer"),
        ("base", INVERSE | EDGE, "cannot be combined with action_mode"),
        ("base", POLICY | {"enable_audio": True}, "cannot be combined with action_mode"),
        ("base", POLICY | {"output_type": "image"}, "output_type cannot be image"),
        ("base", POLICY | {"domain_name": None}, "needs a domain"),
        ("base", POLICY | {"domain_name": "droid_lerobots"}, "did you mean 'droid_lerobot'"),
        ("base", POLICY | {"domain_id": 1}, "disagree: droid_lerobot is 8"),
        ("base", POLICY | {"domain_name": None, "domain_id": 32}, "must be under 32"),
        ("base", POLICY | {"domain_name": "libero"}, "raw_action_dim is needed"),
        ("base", POLICY | {"domain_name": "libero", "raw_action_dim": 65}, "takes 64 at most"),
        ("base", POLICY | {"raw_action_dim": 7}, "width of droid_lerobot is 10 (got 7)"),
        ("base", POLICY | {"action_chunk_size": 6}, "multiple of 4"),
        ("base", POLICY | {"action": MOVES}, "policy finds the actions itself"),
        ("base", POLICY | {"view_point": "side"}, "choose from ego_view"),
        ("base", POLICY | {"image_reference": None}, "needs image_reference or video_reference"),
        ("base", POLICY | {"image_reference": vg.MediaRef(file_bytes(VIDEO[0, :8]), "bytes")}, "16 or more"),
        ("base", FORWARD | {"action": None}, "needs extra_params.action"),
        ("base", FORWARD | {"action": MOVES.T}, "row 0 has 20 values"),
        ("base", FORWARD | {"action": [[0.0] * 10, [0.0] * 9]}, "row 1 has 9 values"),
        ("base", FORWARD | {"action": MOVES * np.nan}, "finite number"),
        ("base", FORWARD | {"action": [[1e39] * 10]}, "action.0.0"),
        ("base", FORWARD | {"action": [["1"] * 10]}, "valid number"),
        ("base", FORWARD | {"use_state": True}, "only for a policy"),
        ("base", POLICY | {"action_mode": "inverse_dynamics"}, "needs video_reference"),
        ("base", INVERSE | {"video_reference": video(16, 30)}, "too short"),
        ("base", {"enable_audio": True, "frame_rate": 1}, "60 s at a time at most (got 189)"),
        ("base", EDGE | {"num_video_frames_per_chunk": 7197}, "the limit is 8"),
        ("base", SOURCE | {"condition_video_latent_indexes": [1700], "num_frames": 7000}, "the limit is 8"),
        ("base", EDGE | FIVE_PANELS | {"width": 4096, "height": 64}, "20480 wide"),
        ("base", {"domain_name": "av"}, "need action_mode"),
        ("pocket", POLICY, "pocket has no head for actions: its transformer does not enable action_gen"),
        ("pocket", {"enable_audio": True}, "pocket has no audio tower"),
        ("policy", {}, "is a robot policy, and does only policy"),
        ("base", SOURCE | {"emphasize_control_in_prompt": False}, "only for a transfer"),
        ("base", {"depth": "my.mp4"}, "give a file as MediaRef"),
        ("policy", {"image_reference": IMAGE, "action_mode": "policy"}, "must be one row: the robot's state"),
        ("policy", {"image_reference": IMAGE, "action": MOVES[0]}, "(7 joint positions and a gripper) is 8"),
        ("policy", {"image_reference": IMAGE, "action": STATE, "domain_name": "av"}, "for droid_lerobot alone"),
        ("policy", {"image_reference": IMAGE, "action": STATE, "chunked": True}, "later states are unknown"),
        ("policy", FORWARD, "is a robot policy"),
    ],
)
def test_refusals(plan, model, keys, message):
    with pytest.raises(vg.RequestError, match=re.escape(message)):
        plan(model, **keys)


@pytest.mark.parametrize("keys", [SOURCE, {"depth": VIDEO}, POLICY, {"chunked": True}, {"enable_audio": True}])
def test_another_family_refuses_each_mode(family, keys):
    with pytest.raises(vg.RequestError, match=r"does not take it|does only|no audio tower"):
        resolve(PROMPT, request(**keys), open_checkpoint(family("Wan2.2-T2V-A14B")))


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("base", SOURCE, "does not go on from its end"),
        ("base", {"video_reference": VIDEO[:2]}, "has 2 of the 5 frames"),
        ("base", SOURCE | {"num_frames": 5}, "nothing new was made"),
        ("base", {"video_reference": video(5, 30), "num_frames": 9}, "motion runs at 0.8 times the speed"),
        ("base", SOURCE | {"width": 64, "height": 64}, "33% of the 96x64 video was cropped"),
        ("base", {"depth": video(200)}, "only the first 189 of 200 frames were transferred: raise num_frames"),
        ("base", {"depth": VIDEO, "num_frames": 30}, "lowered from 30 to 21"),
        ("base", EDGE | {"depth": VIDEO[:9]}, "the depth hint has 9 of 21 frames"),
        ("base", EDGE | {"num_first_chunk_conditional_frames": 7}, "lowered from 7 to 5"),
        ("base", EDGE | {"use_duration_template": True}, "use_duration_template has no effect"),
        ("base", EDGE | {"guidance_scale": 0.5}, "unguided below 1"),
        ("base", {"edge": {"control": VIDEO, "preset_edge_threshold": "low"}}, "the edge hint was supplied"),
        ("base", FORWARD | {"action": MOVES[:5]}, "the last was repeated 3 times"),
        ("base", FORWARD | {"action": MOVES, "chunked": False}, "only the first 8 of 20 actions"),
        ("base", FORWARD | {"action": [[0.001, 0, 0, 1, 0, 0, 0, 1, 0, 0.4]] * 8}, "physical"),
        ("base", POLICY | {"num_frames": 189}, "num_frames has no effect"),
        ("base", POLICY | {"width": 128, "height": 128}, "never enlarged"),
        ("base", POLICY | {"image_reference": None} | SOURCE, "starts from the video's first frame"),
        ("base", INVERSE | {"video_reference": video(20, 24)}, "each action spans 0.0833 s"),
        ("base", POLICY | {"frame_rate": 24}, "that of droid_lerobot is usually 15"),
        ("base", INVERSE | {"chunked": True, "num_frames": 9}, "num_frames has no effect"),
        ("base", SOURCE | {"resolution": 480, "width": 96, "height": 64}, "resolution has no effect beside a size"),
        ("base", {"video_reference": VIDEO[:9], "seg": VIDEO, "show_input": True}, "the video has 9 of 21 frames"),
        ("base", EDGE | {"num_video_frames_per_chunk": 93}, "padded to a chunk of 93"),
        ("base", SOURCE | {"depth": VIDEO[:9]}, "the output has 9 of the video's 21 frames"),
        ("base", FORWARD | {"action": MOVES[:16], "num_frames": 9}, "num_frames has no effect"),
        ("distilled", EDGE, "no distilled Cosmos3 was published for transfer"),
        ("pocket", SOURCE, "pocket was published for another task"),
    ],
)
def test_warnings(plan, model, keys, message):
    assert message in "\n".join(plan(model, **keys).warnings)


def test_control_guidance_that_no_step_gets_is_warned_of(engines):
    for interval, is_idle in (([0, 1], True), ([0, 950], False)):
        out = engines["base"].generate(PROMPT, request(depth=VIDEO[:5], control_guidance_interval=interval))
        assert ("control_guidance had no effect" in str(out.receipt["warnings"])) == is_idle


def test_the_default_params_of_a_robot_policy_get_no_warning(engines):
    params = engines["policy"].default_params
    params.image_reference = vg.MediaRef(file_bytes(clip(1, 736, 544)[0]), "bytes")
    params.extra_params["action"] = STATE
    assert not engines["policy"]._service.admit(PROMPT, params).warnings


def test_a_checkpoint_for_one_task_says_so_in_any_other(tmp_path):
    folder = copy_model("pocket-4step", tmp_path).rename(tmp_path / "Cosmos3-Super-Text2Image-4Step")
    checkpoint = open_checkpoint(folder)
    assert not resolve(PROMPT, request(num_frames=1, negative_prompt=None), checkpoint).warnings
    assert "for another task (text-to-image), so continuation" in str(
        resolve(PROMPT, request(**SOURCE), checkpoint).warnings
    )


def test_a_policy_block_that_is_wrong_is_refused(omni, tmp_path):
    folder = shutil.copytree(omni["policy"], tmp_path / "policy")
    edit_json(folder / "checkpoint.json", policy={"action_chunk_size": 0})
    with pytest.raises(vg.CheckpointError, match=r"checkpoint\.json: policy\.action_chunk_size"):
        open_checkpoint(folder)
