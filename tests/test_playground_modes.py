"""The playground's modes, the action pad and the client, on a server of pocket-omni."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import visualgen as vg
from tests.client.stand_in import StandIn
from tests.helpers import FIRST_FRAME, QUICK, ROOT
from visualgen.client.transport import ServerFacts
from visualgen.media.formats import decode, decode_extras
from visualgen.notebook import ActionPad, Playground
from visualgen.notebook.form_requests import KINDS, offered_kinds
from visualgen.pocket.omni import make_world, track

CLIPS = ROOT / "assets/clips"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """These tests compare requests, and not pictures, so the model's default is cut to two steps."""
    folder = shutil.copytree(vg.checkpoint_path("pocket-omni"), tmp_path_factory.mktemp("omni") / "model")
    profile = folder / "visualgen.json"
    profile.write_text(profile.read_text().replace('"num_inference_steps": 10', '"num_inference_steps": 2'))
    with vg.serve(folder, config=QUICK) as server:
        yield vg.Client(server.url)


@pytest.fixture
def form(client, tmp_path, monkeypatch):
    folder = tmp_path / 'my "project"; it\'s $(one)'
    folder.mkdir()
    monkeypatch.chdir(folder)
    with closing(Playground(client, '@a blue car; it\'s "$(going)" {name} to the flag', seed=3)) as opened:
        yield opened
    for job in client.jobs():  # of the copied Python
        job.cancel()


def shown(widget):
    return widget.layout.display != "none"


def test_it_offers_what_the_server_has(form, student_server):
    assert form.kind.options == tuple(KINDS) and form.settings.domain.options == ("pusht",)
    assert shown(form.settings.sound) and not shown(form.settings.actions) and not shown(form.source.box)
    with closing(Playground(vg.Client(student_server.url))) as plain:
        assert plain.kind.options == ("Clip", "Image") and not shown(plain.settings.sound)
    assert offered_kinds(ServerFacts(True, modes=["continuation", "sound"])) == ["Clip", "Image", "Longer clip"]
    assert offered_kinds(ServerFacts(True, policy={"fps": 15}, modes=["policy"])) == ["Policy"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the video has 12 frames a second")
def test_each_kind_works_on_trtllm_serve(omni, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(omni["base"], tmp_path / "model")
    quick = {"shape": {"width": 96, "height": 64, "num_frames": 9}, "num_inference_steps": 1, "guidance_scale": 1}
    (folder / "visualgen.json").write_text(json.dumps({"image": quick, "video": quick}))
    with (
        vg.VisualGen(folder, QUICK) as engine,
        StandIn(engine) as other,
        closing(Playground(vg.Client(other.url), "a car")) as form,
    ):
        form.upload.choose("frame.png", FIRST_FRAME.read_bytes())
        form.source.upload.choose("car.mp4", (CLIPS / "car.mp4").read_bytes())
        form.settings.domain.value = "pusht"
        form.settings.seconds.value = 0.5
        for kind in list(KINDS)[2:]:
            form.kind.value = kind
            form.generate.click()
            assert form.wait(), form.status.value
            assert "does not say which modes" in form.about.value
        assert not shown(form.settings.state)
        form.settings.domain.value = "droid_lerobot"
        form.settings.state.value = "0, 0, 0, 0, 0, 0, 0, 1"
        assert shown(form.settings.state) and "state=[[0.0," in form.python.value and "use_state" in form.curl.value


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    ("kind", "settings", "clip", "task"),
    [
        ("Clip", {"sound": True}, None, "image-to-video"),
        ("Longer clip", {"seconds": 1.5, "sound": True}, "car.mp4", "continuation"),
        ("New look", {"hint": "edge"}, "car.mp4", "transfer"),
        ("New look", {"hint": "depth"}, "car_depth.mp4", "transfer"),
        ("Play actions", {"actions": "throttle;jump\n" + "0,5;0\n" * 20}, None, "forward-dynamics"),
        ("Find actions", {}, "car.mp4", "inverse-dynamics"),
        ("Policy", {}, None, "policy"),
    ],
)
def test_the_form_and_both_copies_make_the_same(form, tmp_path, kind, settings, clip, task):
    form.kind.value = kind
    for name, value in settings.items():
        assert shown(getattr(form.settings, name))
        getattr(form.settings, name).value = value
    form.upload.choose("frame.png", FIRST_FRAME.read_bytes())
    form.source.upload.choose('a "drive"; <i>.MP4', (CLIPS / (clip or "car.mp4")).read_bytes())
    form.generate.click()
    made = form.wait()
    assert made, form.status.value
    assert made.receipt["request"]["task"] == task and (made.audio is not None) == ("sound" in settings)
    assert form.client.jobs() == []
    for command in ([sys.executable, "-c", form.python.value], ["sh", "-c", form.curl.value]):
        subprocess.run(command, cwd=tmp_path, check=True)
        (saved,) = tmp_path.glob("clip.*")
        assert np.array_equal(decode(saved.read_bytes(), made.format), made.frames)
        assert np.array_equal(decode_extras(saved.read_bytes(), made.format).action, made.actions)
        saved.unlink()


def test_what_is_missing_or_wrong_is_named_and_the_last_result_goes_on(form):
    form.kind.value = "Play actions"
    form.generate.click()
    assert "needs a first frame" in form.status.value and form.python.value.startswith("# ") and form.reuse.disabled
    form.upload.choose("frame.png", FIRST_FRAME.read_bytes())
    for text, words in {"1, 0\n1, <b>": "&lt;b&gt;", "": "the actions", "1, 0, 0": "takes 2 values"}.items():
        form.settings.actions.value = text
        form.generate.click()
        assert form.wait() is None and words in form.status.value

    form.settings.actions.value = "1 0\n" * 16
    form.generate.click()
    first = form.wait()
    form.reuse.click()
    assert np.array_equal(decode(form.first_frame.path.read_bytes(), "png")[0], first.frames[-1])

    form.kind.value = "Longer clip"
    form.source.upload.choose("notes.mp4", b"no video")
    form.generate.click()
    assert "notes.mp4 was not used" in form.source.message.value and "needs a clip" in form.status.value
    form.reuse.click()
    assert form.source.facts.num_frames == 17 and form.source.path.parent == Path("outputs/uploads").absolute()


def test_a_long_clip_can_be_cancelled(form):
    form.kind.value = "Longer clip"
    form.settings.seconds.value = 500
    form.source.upload.choose("car.mp4", (CLIPS / "car.mp4").read_bytes())
    form.generate.click()
    form.cancel.click()
    assert form.wait() is None and form.status.value == "Cancelled" and form.client.jobs() == []


def test_the_pad_goes_on_from_each_press_and_survives_an_error(client):
    moves = {"Right": [[1, 0]] * 16, "<b>Wrong</b>": [[1, 0, 0]]}
    pad = ActionPad(client, make_world("a red car").picture, moves, domain="pusht", units="model", seed=0)
    for label in ("Right", "<b>Wrong</b>"):
        pad.buttons[label].click()
    assert "takes 2 values" in pad.status.value
    pad.buttons["Right"].click()
    assert pad.pressed == ["Right", "Right"] and len(pad.frames) == 33
    assert track(pad.frames).speed == pytest.approx(1.25, abs=0.25)
    pad.restart.click()
    with pytest.raises(ValueError, match="press a button"):
        len(pad.frames)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_client_takes_the_models_own_rate(client):
    frames = make_world("a red car").play([[1, 0]] * 16).frames  # an array has no rate
    pusht = {"domain": "pusht", "units": "model"}
    clips = {
        17: client.extend(frames, "a red car", seconds=1),
        12: client.transfer(frames, "a red car", seconds=1),
        25: client.act(frames[0], "drive left", seconds=2, **pusht),
    }
    assert [len(clip.frames) for clip in clips.values()] == list(clips)
    for clip in [*clips.values(), *(client.infer_actions(each, **pusht) for each in (frames, CLIPS / "car.mp4"))]:
        assert clip.receipt["request"]["frame_rate"] == 12 and clip.receipt["warnings"] == []
