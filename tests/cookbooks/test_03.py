import re

from PIL import Image

from tests.helpers import ROOT
from visualgen.media.video import decode_video
from visualgen.pocket.judge import judge

EDITS = {"ACTIONS": ["does a wheelie"], "IMAGE": str(ROOT / "assets/gallery/playground.png"), "NUM_FRAMES": 9}


def check_the_servers_clips(notebook):
    assert notebook.value("reply.headers['content-type']") == "video/mp4"
    assert notebook.value("clip.data == reply.content")
    assert (notebook.folder / "outputs/clip.mp4").read_bytes() == notebook.value("clip.data")
    assert judge(notebook.value("clip.frames")).matches(subject="car", colour="red", time="sunset", motion="right")
    receipt = notebook.value("clip.receipt")
    assert receipt["kernels"]["attention"].startswith("int8") and not receipt["warnings"]

    assert [judge(frames).motion for frames in notebook.value("futures").values()] == ["right", "left", "jump"]
    at_start, at_end = map(float, re.findall(r"by ([\d.]+) levels", notebook.text("np.std")))
    assert at_start < at_end / 3


def test_claims(notebook):
    check_the_servers_clips(notebook)
    assert "96x64" in notebook.text("width=100")
    (warning,) = notebook.value("rounded.receipt['warnings']")
    assert warning in notebook.text("num_frames=20") and notebook.text("num_frames=20").endswith("17")
    assert Image.open(notebook.folder / "outputs/clips.gif").n_frames == 17
    assert [line.partition(": ")[2] for line in notebook.text("import judge").splitlines()] == [
        "a red car, time sunset, motion right",
        "a blue robot, time day, motion jump",
        "a white truck, time night, motion left",
        "a yellow balloon, time day, motion left",
    ]

    # As a form field, a dict would be sent as its keys, and the last would be taken for the prompt.
    notebook.run("PROMPT = json.loads(sample('assets/prompts/drive.json').read_text())")
    notebook.rerun("requests.post")
    frames = decode_video(notebook.value("reply.content"))
    assert judge(frames).matches(subject="car", colour="red", time="sunset", motion="right")
