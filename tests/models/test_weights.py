import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import visualgen as vg
from tests.helpers import copy_model, edit_json, plan_on_cpu
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.models.cosmos3.weights import empty_stock
from visualgen.models.shards import SINGLE_FILE


def load(folder, dtype="float32"):
    return Cosmos3Pipeline(replace(plan_on_cpu(folder), dtype=dtype)).transformer


def test_shards_load_without_the_head_for_text_and_the_small_layers_stay_float32(published):
    assert len(list((published["base"] / "transformer").glob("*.safetensors"))) > 3
    dtypes = {name: weight.dtype for name, weight in load(published["base"], "bfloat16").named_parameters()}
    assert not [name for name in dtypes if name.startswith("lm_head")]
    assert all(
        (dtype == torch.float32) == name.startswith(("time_embedder", "proj_", "audio_", "action_"))
        for name, dtype in dtypes.items()
    )
    assert {"reasoner.0.self_attn.to_q.weight", "generator.0.self_attn.add_q_proj.weight"} <= set(dtypes)


def test_a_model_the_size_of_super_is_built_without_memory():
    stock = empty_stock(
        {
            "hidden_size": 5120,
            "intermediate_size": 25600,
            "num_hidden_layers": 64,
            "num_attention_heads": 64,
            "use_moe": True,
        }
    )
    model = Cosmos3Transformer(stock)
    assert all(weight.is_meta for weight in model.parameters())
    assert 2 * sum(weight.numel() for weight in model.parameters()) > 120e9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("proj_in.bias"), "lack 1 tensors, proj_in.bias"),
        (lambda tensors: tensors.update({"layers.0.extra": torch.ones(1)}), "layers.0.extra"),
        (lambda tensors: tensors.update({"proj_in.bias": torch.ones(3)}), r"has shape \[3\]"),
        (lambda tensors: tensors.update({"proj_in.bias": tensors["proj_in.bias"].to(torch.float8_e4m3fn)}), "F8_E4M3"),
    ],
)
def test_no_partial_load(tmp_path, change, message):
    folder = copy_model("pocket", tmp_path)
    tensors = load_file(vg.checkpoint_path("pocket") / "transformer" / SINGLE_FILE)
    change(tensors)
    save_file(tensors, folder / "transformer" / SINGLE_FILE)
    with pytest.raises(vg.CheckpointError, match=message):
        load(folder)


def test_the_older_key_prefix_and_extra_config_keys_load(tmp_path):
    folder = copy_model("pocket", tmp_path)
    tensors = load_file(vg.checkpoint_path("pocket") / "transformer" / SINGLE_FILE)
    save_file({f"model.{key}": value for key, value in tensors.items()}, folder / "transformer" / SINGLE_FILE)
    edit_json(folder / "transformer/config.json", max_position_embeddings=262144)
    assert torch.equal(load(folder).proj_out.weight, tensors["proj_out.weight"].float())


@pytest.mark.parametrize("keep", [0, 2000])
def test_an_unfinished_download_names_its_shard(published, tmp_path, keep):
    folder = shutil.copytree(published["base"], tmp_path / "model")
    shard = max((folder / "transformer").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:keep]) if keep else shard.unlink()
    with pytest.raises(vg.CheckpointError, match=shard.name):
        load(folder)
