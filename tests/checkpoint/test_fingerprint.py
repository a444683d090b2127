import runpy
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import visualgen as vg
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.outlines import OUTLINES, PICKLE, WEIGHTS, large_safetensors, write_files
from tests.helpers import ROOT, copy_model, edit_json
from visualgen.checkpoint import index
from visualgen.checkpoint import locate as locating
from visualgen.checkpoint.fingerprint import adapter_fingerprint, fingerprint
from visualgen.checkpoint.locate import locate
from visualgen.config import RuntimeLoRAConfig
from visualgen.guardrail.policy import make_policy
from visualgen.request.service import open_service

# Stored jobs and data sets name values like these. They are never to be edited.
FROZEN = {
    "pocket": "bb43fc452695bbe4ac4c725903694f11",
    "pocket-4step": "e0df1c5c66824272288e1e53ac5a1afa",
    "cosmos3": "0c983f9c0f460b0cd5059fe1c3e7336b",
    "cosmos3-pickled": "b0156a7a3c45bd28a7121de1f0646945",
    "wan-two-transformers": "4f0d9c11953db47a82696167b627392d",
    "wan-pickled": "53f4362e8b1a98a3d854997c3506ac18",
    "wan-image": "09ec6f78bfe84df59641d8327cdcf146",
    "flux": "0750bd9eb3b342b1bcaea5a01364c92a",
    "qwen": "9d3808af284e94ebd3e791e6bf8457b3",
}
UNCOVERED = {
    "sound_tokenizer/config.json": {},
    f"sound_tokenizer/{WEIGHTS}": b"sound",
    "vision_encoder/pytorch_model.bin": b"vision",
    "checkpoint.json": {},
    "tokenizer/.DS_Store": b"litter",
}


@pytest.mark.parametrize("name", ["pocket", "pocket-4step"])
def test_the_bundled_models_keep_their_fingerprints(name):
    assert fingerprint(locate(name)) == FROZEN[name]


@pytest.mark.parametrize("name", OUTLINES)
def test_every_family_keeps_its_fingerprint_with_and_without_other_components(tmp_path, name):
    assert fingerprint(locate(write_files(tmp_path, OUTLINES[name]))) == FROZEN[name]
    assert fingerprint(locate(write_files(tmp_path, UNCOVERED))) == FROZEN[name]


def test_a_sampled_file_keeps_its_fingerprint(tmp_path):
    write_files(tmp_path, OUTLINES["cosmos3"] | {f"transformer/{WEIGHTS}": large_safetensors()})
    assert fingerprint(locate(tmp_path)) == "f9192b38bec4a6f681c18738ea06b89a"


def test_an_adapter_keeps_its_fingerprint(tmp_path):
    write_files(tmp_path, {"a.safetensors": b"a", "adapter_config.json": {"r": 4}})
    assert adapter_fingerprint(RuntimeLoRAConfig(path=str(tmp_path), scale=0.5)) == "777b07e8cf49"


@pytest.mark.parametrize("weights", [WEIGHTS, PICKLE])
def test_downloading_and_loading_one_more_component_leaves_the_fingerprint_alone(hub, tmp_path, monkeypatch, weights):
    sound = {"sound_tokenizer/config.json": {}, f"sound_tokenizer/{weights}": b"sound"}
    hub.publish(write_files(tmp_path / "model", OUTLINES["cosmos3"] | sound))
    snapshot = vg.checkpoint_path(REPO)
    assert not (snapshot / "sound_tokenizer" / weights).exists()

    loaded = index.weighted_parts(snapshot) | {"sound_tokenizer": "diffusers"}
    for module in (index, locating):
        monkeypatch.setattr(module, "PARTS", (*module.PARTS, "sound_tokenizer"))
        monkeypatch.setattr(module, "weighted_parts", lambda folder: loaded)
    monkeypatch.setattr(locating, "SMALL_FILES", [*locating.SMALL_FILES, "sound_tokenizer/*.json"])
    assert vg.checkpoint_path(REPO) == snapshot
    assert all((snapshot / name).exists() for name in sound)

    # Run the module afresh, so that it would see the wider lists if it imported them.
    afresh = runpy.run_path(fingerprint.__code__.co_filename)["fingerprint"]
    assert afresh(locate(snapshot)) == FROZEN["cosmos3"]


def test_a_copy_is_the_same_model_and_one_changed_tensor_is_another(tmp_path):
    folder = copy_model("pocket", tmp_path)
    assert fingerprint(locate(folder)) == fingerprint(locate("pocket")) != fingerprint(locate("pocket-4step"))
    tensors = {"large": np.zeros(9 << 20, np.float32), "small": np.zeros(3, np.float32)}
    seen = set()
    for changed in ({}, {"large": tensors["large"] + 1}, {"small": tensors["small"] + 1}):
        save_file(tensors | changed, folder / "transformer/shard.safetensors")
        seen.add(fingerprint(locate(folder)))
    assert len(seen) == 3


def test_a_lora_and_its_scale_make_another_model_wherever_it_lies(tmp_path):
    def with_lora(**keys):
        config = {"runtime_lora_config": keys} if keys else None
        return open_service("pocket", config, None, make_policy("off", None, False)).fingerprint()

    fog = str(ROOT / "assets/lora")
    copy = str(shutil.copy(ROOT / "assets/lora/fog.safetensors", tmp_path))
    assert with_lora(path=fog) == with_lora(path=copy, scale=1)
    assert len({with_lora(), with_lora(path=fog), with_lora(path=fog, scale=0.5)}) == 3


def test_files_that_are_read_now_but_hold_no_weights_in_use_leave_the_fingerprint_alone(tmp_path):
    """Stored jobs name fingerprints."""
    folder = copy_model("pocket", tmp_path)
    (folder / "text_encoder").mkdir()
    edit_json(folder / "model_index.json", text_encoder=["transformers", "T5EncoderModel"])
    before = fingerprint(locate(folder))
    for name in ("config.json", "checkpoint.json", "vae/diffusion_pytorch_model.bin", "text_encoder/pytorch_model.bin"):
        (folder / name).write_text("{}")
    assert fingerprint(locate(folder)) == before


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_count_when_they_are_the_ones_in_use(tmp_path, zipped):
    folder = copy_model("pocket", tmp_path)
    (folder / "transformer/diffusion_pytorch_model.safetensors").unlink()
    seen = set()
    for last in (0.0, 1.0):
        tensors = {"a": torch.tensor([0.0] * 9999 + [last])}
        torch.save(tensors, folder / "transformer/diffusion_pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        seen.add(fingerprint(locate(folder)))
    assert len(seen) == 2
