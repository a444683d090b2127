"""With the two default models, which are downloaded, on real photographs."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import visualgen as vg
from tests.scorers.measure import photographs, stereo_pair
from tests.scorers.scenes import as_mp4, drawn, pan
from visualgen.media.images import cover, encode_image
from visualgen.scorers import Duplicates, Likeness, Objects
from visualgen.scorers.networks import find_folder, get_detector

pytestmark = pytest.mark.slow


def fetch(model):
    """Its folder. Without a network, the calling test is skipped."""
    try:
        return find_folder(model)
    except vg.CheckpointError:
        pytest.skip(f"{model} cannot be downloaded: is there a network?")


@pytest.fixture(scope="module")
def photos():
    pytest.importorskip("skimage", reason="`make test-slow` installs it")
    return photographs()


@pytest.fixture(scope="module")
def dinov2():
    return fetch(Likeness.model)


@pytest.fixture(scope="module")
def detr():
    return fetch(Objects.model)


def test_a_copy_is_more_alike_than_another_view_which_is_more_alike_than_another_thing(dinov2, photos):
    left, right = stereo_pair()
    clips = (encode_image(left, "jpeg", 90), right, photos["cat"])
    copy, view, cat = (Likeness()(clip, {"image": left})["likeness"] for clip in clips)
    assert copy > view > 0.9
    assert cat < 0.3


def test_a_clip_that_starts_well_and_turns_into_something_else_is_found(dinov2, photos, upstream):
    image = upstream / "cosmos-assets/humanoid_robot.jpg"
    robot = cover(np.array(Image.open(image).convert("RGB")), 320, 320)
    scores = Likeness()(as_mp4(np.stack([robot, robot, cover(photos["cup"], 320, 320)])), {"image": image})
    assert scores["likeness_start"] > 0.9
    assert scores["likeness"] < 0.3


def test_what_happens_at_the_side_of_a_wide_frame_is_seen(dinov2, photos):
    frame = cover(photos["cup"], 640, 240)
    changed = frame.copy()
    changed[:, :180] = cover(photos["cat"], 180, 240)
    assert Likeness()([frame, changed])["likeness"] < 0.95


def test_only_the_copies_among_photographs_and_clips_are_duplicates(dinov2, photos):
    clip = pan(photos["cup"], 2, (384, 256))
    stays = clip[[0] * len(clip)]
    clips = [*photos.values(), clip, stays, as_mp4(clip), encode_image(photos["cat"], "jpeg", 90)]
    compared = Duplicates().compare(np.stack([Duplicates().embed(each) for each in clips]), list(range(len(clips))))
    copies = {row: scores["duplicate_of"] for row, scores in enumerate(compared) if scores.get("duplicate", 0) > 0.95}
    assert copies == {6: 4, 7: 1}


def test_another_motion_from_the_same_first_frame_is_no_duplicate(dinov2):
    clip = as_mp4(drawn())
    vector = Duplicates().embed(clip)
    assert vector @ Duplicates().embed(as_mp4(clip.frames)) > 0.95
    for motion in ("left", "still"):
        assert vector @ Duplicates().embed(as_mp4(drawn(motion=motion))) < 0.9


def test_every_weight_of_detrs_file_is_loaded_though_its_backbone_is_another_librarys(detr):
    def contents(weights):
        kept = [weight for name, weight in weights.items() if not name.endswith("num_batches_tracked")]
        return sorted(weight.to("cpu", torch.float32).numpy().tobytes() for weight in kept)

    network = get_detector(Objects.model, "auto").network
    assert network.config.backbone_config.model_type == "resnet"
    is_same = contents(network.state_dict()) == contents(load_file(detr / "model.safetensors"))
    assert is_same


def test_an_object_is_found_in_the_frames_that_show_it_and_in_no_other(detr, photos):
    # Squares are the cheapest shape for this detector.
    squares = {name: cover(photo, 400, 400) for name, photo in photos.items()}
    scores = Objects("subject")([squares["cat"], squares["cup"]], {"subject": "cat"})
    assert scores == pytest.approx({"subject_confidence": 0.5, "subject_share": 0.5}, abs=0.03)
    with pytest.raises(vg.RequestError, match="did you mean 'motorcycle'"):
        Objects("subject")(squares["motorcycle"], {"subject": "motorbike"})
