"""The parts of a checkpoint that only sound and actions need."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import visualgen as vg
from tests.checkpoint.mock_hub import REPO
from tests.helpers import QUICK, edit_json
from tests.modes.requests import EACH_MODE, PROMPT, request

SILENT = request(num_frames=5)
WITH_SOUND = request(num_frames=5, enable_audio=True)
POLICY = request(**EACH_MODE["policy"][1])


@pytest.fixture
def folder(omni, tmp_path):
    return shutil.copytree(omni["base"], tmp_path / "model")


def test_the_sound_decoder_is_fetched_for_the_first_request_with_sound(hub, folder):
    hub.publish(folder)
    with vg.VisualGen(REPO, QUICK) as engine:
        engine.generate(PROMPT, SILENT)
        assert not any("sound_tokenizer" in name for name in hub.weights_sent())
        assert engine.generate(PROMPT, WITH_SOUND).audio.shape == (1, 2, 11520)
    assert any("sound_tokenizer" in name for name in hub.weights_sent())


@pytest.mark.parametrize(
    ("damaged", "message"),
    [("config.json", "lacks a readable sound_tokenizer"), ("diffusion_pytorch_model.safetensors", "cannot load")],
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["missing", "broken"])
def test_without_the_sound_decoder_only_sound_is_refused(folder, damaged, message, damage):
    damage(folder / "sound_tokenizer" / damaged)
    with vg.VisualGen(folder, QUICK) as engine:
        with pytest.raises(vg.RequestError, match=f"no audio tower: .*{message}"):
            engine.generate(PROMPT, WITH_SOUND)
        assert engine.generate(PROMPT, SILENT).audio is None


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        (("audio", "action"), (), "lack 5 tensors"),
        (("audio_proj", "action_proj"), (), "lack 4 tensors"),
        ((), ("audio_pos_embed.weight", "action_pos_embed.weight"), "no place"),
    ],
)
def test_a_checkpoint_whose_heads_do_not_fit_its_config_still_makes_video(folder, dropped, added, message):
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    kept = {name: tensor for name, tensor in load_file(path).items() if not name.startswith(dropped)}
    save_file(kept | {name: torch.zeros(2) for name in added}, path)
    with vg.VisualGen(folder, QUICK) as engine:
        assert engine.generate(PROMPT, SILENT).video.shape[1] == 5
        for params, head in ((WITH_SOUND, "sound"), (POLICY, "actions")):
            with pytest.raises(vg.RequestError, match=f"no usable head for {head}: .*{message}"):
                engine.generate(PROMPT, params)


def test_a_config_without_the_sizes_of_its_heads_still_makes_video(folder):
    edit_json(folder / "transformer/config.json", action_dim=None, sound_dim=None)
    with vg.VisualGen(folder, QUICK) as engine:
        assert engine.generate(PROMPT, SILENT).video.shape[1] == 5
        for params, message in ((WITH_SOUND, "no audio tower"), (POLICY, "no head for actions")):
            with pytest.raises(vg.RequestError, match=message):
                engine.generate(PROMPT, params)


def test_a_robot_policy_warms_up_as_one(omni, caplog):
    with caplog.at_level("INFO", "visualgen"):
        vg.VisualGen(omni["policy"], {"compilation_config": {"resolutions": [[64, 96]]}}).shutdown()
    assert "Warmed up 96x64, 9 frames" in caplog.text
