"""`visualgen upsample` and `vg.Upsampler`, around a model that writes gibberish."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import ROOT, write_lists
from tests.upsample.plain import tiny_network
from visualgen.cli import app
from visualgen.notebook import record_drafts

DRIVE = ROOT / "assets/prompts/drive.json"
SHORT = {"temporal_caption": "A café by day"}


def upsample(*arguments):
    return CliRunner().invoke(app, ["upsample", *map(str, arguments)])


def test_a_sentence_becomes_a_prompt_that_generates(tiny_folder, tmp_path, student):
    result = upsample("a red car", "-o", tmp_path / "car.json", "--model", tiny_folder, "--seconds", 3)
    assert result.exit_code == 0 and "Writing leaves" in result.stderr
    prompt = json.loads(text := (tmp_path / "car.json").read_text(encoding="utf-8"))
    assert prompt["temporal_caption"].startswith("a red car") and prompt["duration"] == "3s"
    assert student.generate(text, vg.VisualGenParams(seed=0)).video.shape[1] == 17


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_revises_a_file_as_windows_saves_it(tiny_folder, tmp_path, encoding):
    source = tmp_path / "source.json"
    output = tmp_path / "night.json"
    source.write_text(json.dumps(SHORT, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert upsample("the same, at night", "--from", source, "-o", output, "--model", tiny_folder).exit_code == 0
    assert json.loads(output.read_bytes()) == {"temporal_caption": "A café by day Note: at night"}


def test_the_command_spares_the_users_files(tmp_path):
    source = shutil.copy(DRIVE, tmp_path)
    assert "would replace" in upsample("at night", "--from", source, "-o", source).stderr
    assert "must end in .json" in upsample("a car", "-o", tmp_path / "car.png").stderr
    assert isinstance(upsample("a car", "-o", source, "--model", "absent").exception, vg.CheckpointError)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DRIVE.read_bytes()]


def test_seeds_give_variants(tiny_folder):
    upsampler = vg.Upsampler(tiny_folder)
    progress = []
    first, again, other = (
        upsampler.write("a car", layout="image", temperature=1, seed=seed, on_progress=lambda *n: progress.append(n))
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert progress[-1] == (30, 30)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (" . ", {}, "no words"),
        ('{"a": "b"}', {}, "already a JSON prompt"),
        ("car " * 600, {}, "the limit is 2,000"),
        ("a \ud800", {}, "not valid Unicode"),
        ("a beheading", {}, "guardrail blocked"),
        ("at night", {"source": {"mood": "a beheading"}}, r"prompt\.mood"),
        ("at night", {"source": {}}, "empty or plain text"),
        ("at night", {"source": '{"mood": "calm"}'}, "not JSON text"),
        ("at night", {"source": {"prompt": "a car", "seed": 1}}, "a whole request"),
        ("at night", {"source": ROOT / "LICENSE"}, "empty or plain text"),
        ("at night", {"source": DRIVE.with_name("drove.json")}, "did you mean 'drive.json'"),
        ("at night", {"source": SHORT, "layout": "image"}, "keeps the layout"),
        ("a car", {"layout": "clip"}, "image or video"),
        ("a car", {"layout": "image", "seconds": 3}, "no length"),
        ("a car", {"seconds": 0}, "whole number"),
        ("a car", {"temperature": float("nan")}, "temperature"),
        ("a car", {"temperature": 1, "seed": -1}, "whole number"),
        ("a car", {"seed": 1}, "set a temperature"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_input_is_refused_before_the_model_loads(text, options, cause):
    with pytest.raises(vg.RequestError, match=cause):
        vg.Upsampler("absent").write(text, **options)


def test_the_notebooks_record_holds_the_trees_that_were_checked(tiny_folder):
    upsampler = vg.Upsampler(tiny_folder)
    with record_drafts(upsampler) as passes:
        upsampler.write("night instead of day", source={"a": "on the road, on the hill", "b": "A car by day"})
    trees = [tree for trees in passes for tree in trees]
    assert any(tree.paths for tree in trees) and upsampler._steps is None
    for tree in trees:
        assert len(tree.words) == len(tree.mask) == len(tree.packed_mask)
        for path in [*tree.paths, tree.accepted]:
            assert tree.mask[path[-1]].nonzero()[0].tolist() == path


def test_the_whole_result_meets_the_users_word_lists(tiny_folder, tmp_path):
    upsampler = vg.Upsampler(tiny_folder, blocklist=write_lists(tmp_path, custom=["note"]))
    with pytest.raises(vg.GuardrailError, match="Note"):
        upsampler.write("at night", source=SHORT)


def test_a_leaf_that_the_model_cannot_hold_is_named(tiny_folder):
    with pytest.raises(vg.RequestError, match=r"'road road.* reads only 1,024"):
        vg.Upsampler(tiny_folder).write("at night", source={"background": "road " * 600})


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: weight.clone() for name, weight in weights.items() if name != "model.norm.weight"},
        folder / "model.safetensors",
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "not a language model"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot run"),
        (drop_a_weight, "lack model.norm.weight"),
        (lambda folder: tiny_network("gemma2", vocab_size=512).save_pretrained(folder), "soft-capping"),
        (lambda folder: tiny_network("bloom", vocab_size=512).save_pretrained(folder), "cannot run"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tiny_folder, tmp_path, damage, cause):
    damage(folder := shutil.copytree(tiny_folder, tmp_path / "model"))
    with pytest.raises(vg.CheckpointError, match=cause):
        vg.Upsampler(folder).write("a car")
