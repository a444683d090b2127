"""Checkpoints that would load, and then give wrong video."""

import json

import pytest
from typer.testing import CliRunner

import visualgen as vg
from tests.checkpoint.mock_hub import REPO
from tests.helpers import copy_model, edit_json
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.cli import app

BLOCK = {"cosmos3_nano_sim_bimanual": {"chunk_size": 4}}
POLICY = {"policy": {"domain_name": "droid_lerobot", "action_chunk_size": 32, "conditioning_fps": 15}}


def declare(folder, file, keys):
    if (folder / file).exists():
        edit_json(folder / file, **keys)
    else:
        (folder / file).write_text(json.dumps(keys))
    return folder


@pytest.mark.parametrize(
    ("file", "keys", "kind"),
    [
        ("model_index.json", {"_class_name": "Cosmos3NanoSimBimanualPipeline"}, "block-causal"),
        ("model_index.json", {"_cosmos3_nano_sim_bimanual": {}}, "block-causal"),
        ("modular_model_index.json", {"_class_name": "Cosmos3NanoSimModularPipeline"}, "block-causal"),
        ("transformer/config.json", BLOCK, "block-causal"),
        ("transformer/config.json", {"video_temporal_causal": True}, "block-causal"),
        ("checkpoint.json", BLOCK, "block-causal"),
        ("config.json", {"cosmos3_nano_sim_bimanual": {"video_temporal_causal": True}}, "block-causal"),
        ("config.json", {"model": {"config": {"video_temporal_causal": True}}}, "block-causal"),
        ("checkpoint.json", POLICY, "robot policy"),
    ],
)
def test_each_marker_is_refused_by_name(tmp_path, file, keys, kind):
    folder = declare(copy_model("pocket-4step", tmp_path), file, keys)
    with pytest.raises(vg.CheckpointError, match=rf"pocket-4step is a {kind}.* \({file} has"):
        open_checkpoint(folder)
    result = CliRunner().invoke(app, ["check", "--model", str(folder)])
    assert result.exit_code and kind in result.output


def test_an_ordinary_model_may_carry_the_keys(tmp_path):
    folder = copy_model("pocket-4step", tmp_path)
    declare(folder, "transformer/config.json", {"video_temporal_causal": False})
    declare(folder, "config.json", {"model": {"config": {"video_temporal_causal": False}}})
    declare(folder, "checkpoint.json", {"policy": None, "cosmos3_nano_sim_bimanual": None, "model": "a name"})
    assert open_checkpoint(folder).distilled


@pytest.mark.parametrize(
    ("use", "file", "keys", "kind"),
    [
        (open_checkpoint, "config.json", BLOCK, "block-causal"),
        (vg.checkpoint_path, "config.json", BLOCK, "block-causal"),
        (open_checkpoint, "checkpoint.json", POLICY, "robot policy"),  # without a head for actions
    ],
)
def test_a_hub_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, use, file, keys, kind):
    hub.publish(declare(copy_model("pocket-4step", tmp_path), file, keys))
    with pytest.raises(vg.CheckpointError, match=f"{REPO} is a {kind}"):
        use(REPO)
    assert not hub.weights_sent()
