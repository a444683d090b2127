"""The parts of a checkpoint that only sound and actions need."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

import visualgen as vg
from tests.checkpoint.mock_hub import REPO
from tests.helpers import QUICK
from tests.modes.requests import EACH_MODE, PROMPT, request

SILENT = request(num_frames=5)
WITH_SOUND = request(num_frames=5, enable_audio=True)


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
    ("removed", "error", "message"),
    [
        ("config.json", vg.RequestError, "no audio tower: its folder lacks sound_tokenizer"),
        ("diffusion_pytorch_model.safetensors", vg.CheckpointError, "cannot load .*sound_tokenizer"),
    ],
)
def test_without_the_sound_decoder_only_sound_is_refused(folder, removed, error, message):
    (folder / "sound_tokenizer" / removed).unlink()
    with vg.VisualGen(folder, QUICK) as engine:
        with pytest.raises(error, match=message):
            engine.generate(PROMPT, WITH_SOUND)
        assert engine.generate(PROMPT, SILENT).audio is None


def test_a_checkpoint_that_declares_heads_and_lacks_them_still_makes_video(folder):
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    save_file(
        {name: tensor for name, tensor in load_file(path).items() if not name.startswith(("audio", "action"))}, path
    )
    with vg.VisualGen(folder, QUICK) as engine:
        assert engine.generate(PROMPT, SILENT).video.shape[1] == 5
        for params, head in ((WITH_SOUND, "sound"), (request(**EACH_MODE["policy"][1]), "actions")):
            with pytest.raises(vg.RequestError, match=f"has a head for {head}, but its weights do not"):
                engine.generate(PROMPT, params)


def test_a_robot_policy_warms_up_as_one(omni, caplog):
    with caplog.at_level("INFO", "visualgen"):
        vg.VisualGen(omni["policy"], {"compilation_config": {"resolutions": [[64, 96]]}}).shutdown()
    assert "Warmed up 96x64, 9 frames" in caplog.text
