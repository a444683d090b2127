"""Every mode over HTTP, as trtllm-serve and vLLM-Omni spell it, on the real engine and a tiny random checkpoint."""

import base64
import io
import json

import av
import numpy as np
import pytest
import requests
import safetensors.numpy
import torch

import visualgen as vg
from tests.helpers import FIRST_FRAME, QUICK, wait_until
from tests.server.stub import Process, frames_for
from visualgen.media.video import encode_avi, encode_mp4

SYNC = "/v1/videos/sync"
JOBS = "/v1/videos"
CHECK = "/v1/check/video"
SHARED = {"prompt": "a car", "seed": 3, "size": "96x64", "num_inference_steps": 2}
EXACT = {"format": "safetensors"}
PNG = FIRST_FRAME.read_bytes()
MP4 = encode_mp4(frames_for(0, 13), 30)
HINT = encode_mp4(frames_for(1, 9), 30)
ROWS = np.random.default_rng(0).uniform(-1, 1, (8, 9)).astype(np.float32)
AV = {"domain_name": "av", "action_chunk_size": 4}
POLICY = AV | {"action_mode": "policy"}
FORWARD = AV | {"action_mode": "forward_dynamics", "action": ROWS.tolist()}
INVERSE = AV | {"action_mode": "inverse_dynamics"}
VIDEO = {"video_reference": MP4}
IMAGE = {"image_reference": PNG}


def b64(data):
    return base64.b64encode(data).decode()


def send(server, extras=None, files=None, *, route=SYNC, as_json=False, headers=None, **fields):
    """Post a form with uploads, or the same request as JSON with base64."""
    fields = SHARED | fields | {"extra_params": extras or {}}
    files = files or {}
    if as_json:
        references = {name: {"content": b64(data), "format": "base64"} for name, data in files.items()}
        return requests.post(server.url + route, json=fields | references, headers=headers)
    parts = {name: (None, value if isinstance(value, str) else json.dumps(value)) for name, value in fields.items()}
    return requests.post(server.url + route, files=parts | files, headers=headers)


def finish(server, reply):
    """Wait for the job that a reply has accepted, and return it."""
    assert reply.status_code == 202, reply.text
    route = f"{JOBS}/{reply.json()['id']}"
    wait_until(lambda: server.get(route).json()["completed_at"])
    return server.get(route).json()


def tensors(reply):
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"] == "application/octet-stream"
    return safetensors.numpy.load(reply.content)


def receipt_of(server, reply):
    assert reply.status_code == 200, reply.text
    return server.get(f"/v1/receipts/{reply.headers['x-receipt-id']}").json()


@pytest.fixture(scope="module")
def served(tmp_path_factory, omni, site):
    folder = tmp_path_factory.mktemp("modes")
    (folder / "config.yaml").write_text(json.dumps(QUICK))
    (site.folder / "open/clip.mp4").write_bytes(MP4)
    (site.folder / "open/hint.mp4").write_bytes(HINT)
    flags = (
        "--visual_gen_args",
        folder / "config.yaml",
        "--allow_path",
        site.folder / "open",
        "--allow_url",
        f"{site.url}/open",
    )
    with Process(folder / "storage", *flags, model=omni["base"], module="visualgen") as server:
        yield server


@pytest.fixture(scope="module")
def engine(omni):
    with vg.VisualGen(omni["base"], QUICK) as engine:
        yield engine


# The task, then extra_params, the uploads, num_frames, and the frames that come back.
REQUESTS = [
    ("continuation", {"condition_video_latent_indexes": [0, 1], "condition_video_keep": "last"}, VIDEO, 9, 9),
    ("continuation", {"chunked": True, "num_video_frames_per_chunk": 9, "enable_audio": True}, VIDEO, 12, 12),
    ("transfer", {"edge": True, "blur": {"preset_blur_strength": "high"}}, VIDEO, 5, 5),
    ("transfer", {"depth": {"control": b64(HINT)}, "num_video_frames_per_chunk": 5}, {}, None, 9),
    ("forward-dynamics", FORWARD, IMAGE, None, 9),
    ("inverse-dynamics", INVERSE, VIDEO, None, 5),
    ("policy", POLICY, VIDEO, None, 5),
    ("image-to-video", {"enable_audio": True}, IMAGE, 5, 5),
]


@pytest.mark.parametrize(("task", "extras", "files", "num_frames", "made"), REQUESTS, ids=[row[0] for row in REQUESTS])
def test_a_form_and_a_json_job_give_what_the_engine_gives(served, engine, task, extras, files, num_frames, made):
    length = {"num_frames": num_frames} if num_frames else {}
    references = {name: vg.MediaRef(data, "bytes") for name, data in files.items()}
    params = vg.VisualGenParams(
        seed=3, width=96, height=64, num_inference_steps=2, extra_params=extras, **length, **references
    )
    output = engine.generate("a car", params)
    reply = send(served, extras, files, **length, **EXACT)
    job = finish(served, send(served, extras, files, route=JOBS, as_json=True, **length, **EXACT))
    assert receipt_of(served, reply)["request"]["task"] == task
    for result in (tensors(reply), tensors(served.get(f"{JOBS}/{job['id']}/content"))):
        assert len(result["video"]) == made
        assert np.array_equal(result["video"], output.video[0])
        for key in ("audio", "action"):
            assert (key in result) == (getattr(output, key) is not None)
            if key in result:
                assert np.array_equal(result[key].ravel(), getattr(output, key).ravel())
    wait_until(lambda: served.media() == [])


def test_every_spelling_of_a_video_gives_the_same_clip(served, site):
    request = {"num_frames": 9, "num_inference_steps": 1} | EXACT
    references = [
        {"video_reference": {"content": str(site.folder / "open/clip.mp4"), "format": "path"}},
        {"video_reference": {"video_url": f"{site.url}/open/clip.mp4"}},
        {"video_reference": {"video_url": f"data:video/mp4;base64,{b64(MP4)}"}},
        {"input_reference": b64(MP4)},
        {"input_reference": {"content": f"{site.url}/open/clip.mp4", "format": "url"}},
    ]
    replies = [send(served, **request, **reference) for reference in references]
    replies.append(send(served, {"condition_frame_indexes_vision": [0, 1]}, VIDEO, **request))
    replies.append(send(served, files={"input_reference": ("a.png", MP4, "image/png")}, **request))
    assert len({tensors(reply)["video"].tobytes() for reply in replies}) == 1
    assert receipt_of(served, replies[-1])["request"]["task"] == "continuation"
    assert send(served, files={"video_reference": encode_avi(frames_for(0, 5), 30)}, route=CHECK).ok


def test_every_spelling_of_a_hint_gives_the_same_clip(served, site):
    request = {"num_frames": 5, "num_inference_steps": 1} | EXACT
    path = str(site.folder / "open/hint.mp4")
    hints = [
        b64(HINT),
        path,
        {"control_path": path, "control_weight": 2},
        {"control": {"content": f"{site.url}/open/hint.mp4", "format": "url"}},
    ]
    replies = [send(served, {"depth": hint}, **request) for hint in hints]
    upload = {"control_reference": HINT}
    replies.append(send(served, {"depth": {"control_weight": 1.0}}, upload, control_type="depth", **request))
    replies.append(send(served, **request, **{"extra_params[depth]": {"control": b64(HINT)}}))
    assert len({tensors(reply)["video"].tobytes() for reply in replies}) == 1
    assert b64(HINT)[:100] not in served.logs


@pytest.mark.parametrize(
    ("extras", "files", "frames", "rate"),
    [
        ({}, VIDEO, 29, 30),
        ({"chunked": True}, {"input_reference": MP4}, 30, 30),
        ({"wsm": b64(encode_mp4(frames_for(1, 20), 30))}, {}, 10, 10),
        (POLICY | {"chunked": True}, IMAGE, 10, 10),
    ],
)
def test_seconds_count_at_the_rate_that_the_output_gets(served, extras, files, frames, rate):
    result = tensors(send(served, extras, files, seconds=1, num_inference_steps=1, **EXACT))
    assert (len(result["video"]), result["frame_rate"]) == (frames, rate)


def test_actions_come_as_tensors_unless_only_mp4_is_accepted(served):
    notebook = {"Accept": "video/mp4, video/x-msvideo, application/octet-stream"}
    result = tensors(send(served, FORWARD, IMAGE, headers=notebook))
    assert sorted(result) == ["action", "frame_rate", "video"]
    assert np.array_equal(result["action"], ROWS)
    pickled = torch.load(io.BytesIO(send(served, FORWARD, IMAGE, format="pt").content))
    assert np.array_equal(pickled["action"], ROWS)

    only_mp4 = {"Accept": "video/mp4"}
    assert "action" in tensors(send(served, POLICY, IMAGE, headers=only_mp4, format="auto"))
    reply = send(served, POLICY, {"input_reference": PNG}, headers=only_mp4, num_frames=5, flow_shift=5.0)
    assert reply.headers["content-type"] == "video/mp4"
    assert "an MP4 holds no actions" in str(receipt_of(served, reply)["warnings"])


def test_a_job_carries_its_actions_whatever_its_format(served):
    exact = finish(served, send(served, POLICY, IMAGE, route=JOBS))
    action = tensors(served.get(f"{JOBS}/{exact['id']}/content"))["action"]
    described = {"shape": [4, 9], "dtype": "float32", "raw_action_dim": 9, "domain_id": 1}
    assert exact["action"] == described | {"data": action.tolist()}
    assert served.get(JOBS).json()["data"][-1] == exact | {"action": described | {"data": None}}
    clip = finish(served, send(served, POLICY, IMAGE, route=JOBS, headers={"Accept": "video/mp4"}))
    assert clip["action"] == exact["action"]
    assert served.get(f"{JOBS}/{clip['id']}/content").content[4:8] == b"ftyp"


def test_a_jobs_size_is_that_of_its_frames(served):
    extras = {"edge": True, "show_control_condition": True, "show_input": True}
    job = finish(served, send(served, extras, VIDEO, route=JOBS, num_frames=5, **EXACT))
    assert job["size"] == "288x64"
    assert tensors(served.get(f"{JOBS}/{job['id']}/content"))["video"].shape == (5, 64, 288, 3)


def test_vllm_omnis_sound_is_aac(served):
    reply = send(served, generate_sound="true", sound_duration=0.375, num_frames=9, fps=24)
    assert "sound_duration" not in str(receipt_of(served, reply)["warnings"])
    with av.open(io.BytesIO(reply.content)) as container:
        assert container.streams.audio[0].codec_context.name == "aac"


@pytest.mark.parametrize(
    ("extras", "fields", "warning"),
    [
        ({"enable_audio": True}, {"sound_duration": 5}, "sound_duration has no effect, as the sound lasts"),
        ({}, {"sound_duration": 5}, "as no sound is made"),
        ({"negative_metadata_mode": "inverse"}, {}, "negative_metadata_mode 'inverse' has no effect"),
        ({"negative_metadata_mode": "none"}, {}, "was written as with 'same'"),
        ({}, {"input_reference": b64(PNG)}, "input_reference has no effect beside video_reference"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(served, extras, fields, warning):
    reply = send(served, extras, VIDEO, route=CHECK, num_frames=9, negative_prompt="blur", **fields)
    assert warning in str(reply.json()["warnings"])


def test_a_metadata_mode_that_is_met_gets_no_warning(served):
    untemplated = {"use_duration_template": False, "use_resolution_template": False, "negative_metadata_mode": "none"}
    for extras in ({"negative_metadata_mode": "same"}, untemplated):
        assert "metadata" not in str(send(served, extras, route=CHECK, negative_prompt="blur").json()["warnings"])


UPLOADED_HINT = {"control_reference": HINT}
LONG = {"num_frames": 7201}
# extra_params, the uploads, other fields, and the words of the refusal.
REFUSED = [
    ({"edge": False}, VIDEO, {}, "edge"),
    ({"depth": {"control_path": "/data/depth.mp4"}}, {}, {}, "control_path"),
    ({"depth": "depth.mp4"}, {}, {}, "control_path"),
    ({"depth": {"control_path": 1}}, {}, {}, "control_path"),
    ({"edge": {"preset_edge_threshold": "sharp"}}, VIDEO, {}, "unknown preset"),
    *[({kind: True}, VIDEO, {}, f"extra_params.{kind} cannot be computed") for kind in ("depth", "seg", "wsm")],
    ({"control_guidance": 2.0}, VIDEO, {}, "control_guidance"),
    ({"edge": True}, {}, {}, "video_reference"),
    ({"depth": b64(HINT)}, IMAGE, {}, "image"),
    ({"edge": True, "enable_audio": True}, VIDEO, {}, "enable_audio"),
    ({"edge": True} | POLICY, VIDEO, {}, "action"),
    (POLICY | {"enable_audio": True}, IMAGE, {}, "enable_audio"),
    ({"action_mode": "policy"}, IMAGE, {}, "domain_name"),
    (POLICY | {"domain_id": 8}, IMAGE, {}, "domain_id"),
    (FORWARD | {"action": [[0.0] * 7] * 4}, IMAGE, {}, "9"),
    (INVERSE, IMAGE, {}, "needs video_reference"),
    (POLICY, IMAGE, {"format": "mp4"}, "action_mode 'policy': ask for safetensors"),
    (INVERSE, VIDEO, {"format": "avi"}, "action_mode 'inverse_dynamics': ask for safetensors"),
    ({"condition_video_latent_indexes": []}, VIDEO, {}, "condition_video_latent_indexes"),
    ({"condition_video_latent_indexes": [3]}, VIDEO, {"num_frames": 9}, "out of range"),
    ({}, VIDEO | IMAGE, {}, "image_reference"),
    ({}, {"video_reference": PNG}, {}, "an image (PNG), not a video"),
    ({}, UPLOADED_HINT, {}, "needs a control_type"),
    ({}, {}, {"control_type": "depth"}, "control_reference must be a file"),
    ({"depth": b64(HINT)}, UPLOADED_HINT, {"control_type": "depth"}, "conflicts with control_reference"),
    ({"depth": "no base64!"}, {}, {}, "extra_params.depth is not valid base64"),
    ({"negative_metadata_mode": "both"}, {}, {}, "negative_metadata_mode"),
    ({"chunked": True}, {}, {"seconds": 5000, "fps": 24}, "the limit is 100,000"),
    ({"chunked": True}, {}, LONG | EXACT | {"size": "512x256"}, "the limit is 2 GiB: ask for format mp4"),
]


@pytest.mark.parametrize(("extras", "files", "fields", "words"), REFUSED, ids=[row[3] for row in REFUSED])
def test_a_conflict_is_a_400_on_every_route(served, extras, files, fields, words):
    replies = [send(served, extras, files, route=route, **fields) for route in (SYNC, JOBS)]
    if "control_reference" not in files:
        replies.append(send(served, extras, files, as_json=True, **fields))
    for reply in replies:
        assert reply.status_code == 400
        assert words in reply.json()["message"]


def test_actions_cannot_be_asked_of_the_image_route(served):
    reply = served.post("/v1/images/generations", extra_params=POLICY)
    assert reply.status_code == 400
    assert "output_type cannot be image" in reply.json()["message"]


def test_only_chunked_lifts_the_limit_on_frames(served):
    assert send(served, route=CHECK, **LONG).status_code == 422
    assert send(served, {"chunked": True}, route=CHECK, **LONG).status_code == 200
    assert send(served, {"chunked": True}, route=CHECK, num_frames=100_001).status_code == 422


@pytest.mark.parametrize(("extras", "words"), [(POLICY, "action_gen"), ({"enable_audio": True}, "no audio tower")])
def test_a_missing_head_is_a_400(server, extras, words):
    reply = send(server, extras, IMAGE)
    assert reply.status_code == 400
    assert words in reply.json()["message"]


def test_a_policy_checkpoint_says_so_and_refuses_mp4(tmp_path, omni, server):
    plain = {
        "idempotent_jobs": True,
        "version": vg.__version__,
        "server": "visualgen",
        "features": ["chunked"],
        "policy": None,
    }
    assert server.get("/version").json() == plain | {"modes": [], "domains": [], "frame_rate": None}
    with Process(tmp_path, model=omni["policy"]) as robot:
        block = json.loads((omni["policy"] / "checkpoint.json").read_text())["policy"]
        facts = robot.get("/version").json()
        assert (facts["modes"], facts["domains"]) == (["policy"], [block["domain_name"]])
        assert facts["policy"] == {
            "domain_name": block["domain_name"],
            "chunk_size": block["action_chunk_size"],
            "fps": block["conditioning_fps"],
        }
        reply = send(robot, {"action": [0.0] * 8}, IMAGE, format="mp4")
        assert reply.status_code == 400
        assert "action_mode 'policy': ask for safetensors" in reply.json()["message"]
        assert send(robot, {"action": [0.0] * 8}, IMAGE).headers["content-type"] == "application/octet-stream"
        refusal = send(robot, {"depth": {"control_path": str(FIRST_FRAME)}}).json()["message"]
        assert refusal.startswith("extra_params.depth.control_path '")
        assert "without --allow_path" in refusal
