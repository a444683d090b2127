"""With tiny random checkpoints in folders, of other kinds than the defaults."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file

from tests.scorers.scenes import drawn
from visualgen.errors import CheckpointError, RequestError
from visualgen.scorers import Duplicates, Likeness, Objects, networks

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
CLASSES = {0: "N/A", 1: "Traffic light", 2: "car", 3: "cat"}


def save(folder, kind, config, processor):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def save_encoder(folder):
    config = transformers.ViTConfig(image_size=32, initializer_range=0.3, **SIZES)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return save(folder, transformers.ViTForImageClassification, config, processor)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    config = transformers.YolosConfig(image_size=[32, 48], id2label=CLASSES, initializer_range=0.5, **SIZES)
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 48})
    return save(tmp_path_factory.mktemp("detector"), transformers.YolosForObjectDetection, config, processor)


def test_the_image_is_turned_and_cropped_as_the_model_was_given_it(encoder):
    frames = drawn(1)
    wide = Image.fromarray(np.pad(frames[0], ((0, 0), (30, 30), (0, 0))))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = io.BytesIO()
    wide.transpose(Image.Transpose.ROTATE_90).save(file, "png", exif=exif)
    assert Likeness(encoder)(frames, {"image": file.getvalue()}) == pytest.approx({"likeness": 1, "likeness_start": 1})
    assert Likeness(encoder)(frames, {"image": frames[0, ::-1]})["likeness"] < 0.99


def test_the_least_alike_frame_counts_wherever_it_is(encoder):
    day = drawn(1)[0]
    night = drawn(1, time="night")[0]
    apart = Likeness(encoder)(night, {"image": day})["likeness"]
    assert apart < 0.99
    assert Likeness(encoder)([day, night, day]) == pytest.approx({"likeness": apart}, abs=1e-5)
    scores = Likeness(encoder)([day, night, day], {"image": day})
    assert scores == pytest.approx({"likeness": apart, "likeness_start": 1}, abs=1e-5)
    assert Likeness(encoder)(day) == {}


def test_any_clip_or_still_has_a_vector_of_one_size(encoder):
    clips = [drawn(), drawn(2), drawn(1)[0], np.zeros((3, 3, 500, 3), np.uint8)]
    vectors = np.stack([Duplicates(encoder).embed(clip) for clip in clips])
    assert vectors.dtype == np.float32
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1)


def test_likeness_and_duplicates_share_one_model(tmp_path, device):
    folder = save_encoder(tmp_path)
    Likeness(folder)(drawn(2))
    (tmp_path / "config.json").unlink()
    assert Duplicates(folder, device=device).embed(drawn(2)).any()


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    folder = save_encoder(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["vit.embeddings.cls_token"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"its weights lack embeddings\.cls_token"):
        Likeness(folder)(drawn(2))


def test_what_is_no_model_or_another_kind_of_model_is_refused(tmp_path, encoder):
    with pytest.raises(CheckpointError, match="is not a model"):
        Likeness(str(tmp_path))(drawn(2))
    with pytest.raises(CheckpointError, match="as an object detector"):
        Objects("subject", encoder)(drawn(1), {"subject": "car"})


def test_confidence_is_the_mean_of_each_frames_surest_detection(detector):
    frames = np.concatenate([drawn(1, time=time) for time in ("day", "sunset", "night")])
    stock = transformers.pipeline("object-detection", detector, device="cpu")
    detections = [stock(Image.fromarray(frame), threshold=0) for frame in frames]
    name = max(detections[0], key=lambda found: found["score"] * (found["label"] != "N/A"))["label"]
    surest = [max((found["score"] for found in each if found["label"] == name), default=0) for each in detections]
    scorer = Objects("Main thing", detector, threshold=float(np.mean(sorted(surest)[1:])), device="cpu")
    expected = {"main_thing_confidence": np.mean(surest), "main_thing_share": 1 / 3}
    assert scorer(frames, {"Main thing": name}) == pytest.approx(expected, abs=1e-5)


def test_a_name_may_differ_in_case_and_separators_and_have_an_article(detector, monkeypatch):
    monkeypatch.setattr(networks.Detector, "confidence", lambda self, frame, classes: classes == [1])
    assert Objects("subject", detector)(drawn(1), {"subject": " A traffic_LIGHT"})["subject_share"] == 1


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("small red car", r"did you mean 'car'\?"),
        ("caat", "did you mean 'cat'"),
        ("robot", "it knows 3: car, cat, traffic light"),
        ("N/A", "it knows 3"),
    ],
)
def test_an_unknown_object_is_refused_with_near_ones(detector, name, advice):
    with pytest.raises(RequestError, match=f"knows no object '{name}'; {advice}"):
        Objects("subject", detector)(drawn(1), {"subject": name})


def test_a_row_that_names_no_object_has_no_score():
    for empty in ("", " ", None, float("nan")):
        assert Objects("subject")(drawn(1), {"subject": empty}) == {}
    with pytest.warns(UserWarning, match="no label 'subjet'.*did you mean 'subject'"):
        assert Objects("subjet")(drawn(1), {"subject": "car"}) == {}
    with pytest.raises(RequestError, match="give a row"):
        Objects("subject")(drawn(1))
