import json

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import visualgen as vg
from tests.helpers import IMAGE, QUICK, ROOT
from visualgen.media.compare import psnr
from visualgen.pocket.fog import in_fog

LAYER = "layers.1.self_attn.add_q_proj"
UP, DOWN = torch.randn(256, 2, generator=torch.Generator().manual_seed(0)), torch.ones(2, 128)
PAIR = {f"{LAYER}.lora_A.weight": DOWN, f"{LAYER}.lora_B.weight": UP}


def load(path, model="pocket-4step", **keys):
    return vg.VisualGen(model, QUICK | {"runtime_lora_config": {"path": str(path), **keys}})


def weight_of(engine):
    return engine._runner.pipeline.transformer.generator[1].self_attn.add_q_proj.weight


@pytest.mark.slow
@pytest.mark.parametrize("rslora", [False, True])
def test_a_fused_adapter_equals_pefts(tmp_path, rslora):
    import peft

    stock = diffusers.Cosmos3OmniTransformer.from_pretrained(vg.checkpoint_path("pocket-4step") / "transformer")
    targets = ["add_q_proj", "to_v", "down_proj", "proj_out"]
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, init_lora_weights=False, use_rslora=rslora)
    (adapted := peft.get_peft_model(stock, config)).save_pretrained(tmp_path)
    merged = adapted.merge_and_unload().state_dict()
    for name, weight in load(tmp_path)._runner.pipeline.transformer.named_parameters():
        torch.testing.assert_close(weight, merged[name.replace("reasoner", "layers").replace("generator", "layers")])


@pytest.mark.parametrize(
    ("down", "up", "extra", "keys", "factor"),
    [
        (f"diffusion_model.{LAYER}.lora_down.weight", ".lora_up.weight", {".alpha": 3.0}, {}, 1.5),
        (f"transformer.{LAYER}.lora_A.default.weight", ".lora_B.default.weight", {}, {"scale": -2}, -2),
        (f"lora_unet_{LAYER.replace('.', '_')}.lora_down.weight", ".lora_up.weight", {}, {}, 1),
        (
            "net.b.1.self_attn.add_q_proj.lora.down.weight",
            ".lora.up.weight",
            {},
            {"strip_prefixes": ["net"], "key_map": {"b": "layers"}},
            1,
        ),
    ],
)
def test_the_usual_spellings(student, tmp_path, down, up, extra, keys, factor):
    stem = down.rpartition(".lora")[0]
    save_file(
        {down: DOWN, stem + up: UP} | {stem + key: torch.tensor(value) for key, value in extra.items()},
        tmp_path / "a.safetensors",
    )
    torch.testing.assert_close(
        weight_of(load(tmp_path / "a.safetensors", **keys)), weight_of(student) + factor * UP @ DOWN
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"blocks.0.diff_m": torch.ones(1)}, "blocks.0.diff_m' is no part of a LoRA pair"),
        ({"layers.9.x.lora_A.weight": torch.ones(1, 1)}, "fits no linear layer"),
        ({"proj_in.lora_A.weight": torch.ones(2, 16)}, "lacks its up half"),
        ({"proj_in.lora_A.weight": torch.ones(2, 17), "proj_in.lora_B.weight": torch.ones(128, 2)}, r"is \[128, 16\]"),
        ({"proj_in.lora_A.weight": torch.ones(2, 16) / 0, "proj_in.lora_B.weight": torch.ones(128, 2)}, "infinity"),
        ({f"transformer.{key}": value.clone() for key, value in PAIR.items()}, "a second time"),
    ],
)
def test_there_is_no_partial_load_unless_it_is_asked_for(tmp_path, more, message):
    save_file(PAIR | more, tmp_path / "a.safetensors")
    with pytest.raises(vg.ConfigError, match=message):
        load(tmp_path)
    receipt = load(tmp_path, strict=False).generate("a car", vg.VisualGenParams(extra_params=IMAGE)).receipt
    assert "in part" in receipt["warnings"][0] and receipt["kernels"]["lora"]


def test_files_that_cannot_be_used(tmp_path):
    with pytest.raises(vg.ConfigError, match=r"no \.safetensors file"):
        load(tmp_path / "absent.safetensors")
    save_file({"x.lora_A.weight": DOWN}, tmp_path / "a.safetensors")
    with pytest.raises(vg.ConfigError, match=r"nothing in .* fits"):
        load(tmp_path, strict=False)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"use_dora": True}))
    with pytest.raises(vg.ConfigError, match="use_dora"):
        load(tmp_path)
    (tmp_path / "b.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(vg.ConfigError, match=r"cannot read .*b\.safetensors"):
        load(tmp_path)


def test_wans_own_names_and_its_two_transformers(family, tmp_path):
    shapes = {"self_attn.q": (64, 64), "cross_attn.o": (64, 64), "ffn.0": (128, 64), "ffn.down_proj": (64, 128)}
    tensors = {}
    for name, (rows, columns) in shapes.items():
        stem = f"diffusion_model.blocks.0.{name}"
        tensors |= {f"{stem}.lora_up.weight": torch.ones(rows, 1), f"{stem}.lora_down.weight": torch.ones(1, columns)}
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(vg.ConfigError, match="target_components: name transformer or transformer_2"):
        load(tmp_path, family("Wan2.2-T2V-A14B"))
    blocks = load(tmp_path, family("Wan2.2-T2V-A14B"), target_components=["transformer_2"])._runner.pipeline.blocks
    assert [sum(w.ndim == 2 and bool(w.mean() > 0.9) for w in blocks[n].parameters()) for n in (0, 3)] == [0, 4]


def test_each_expert_takes_its_own_keys_in_kohyas_spelling(family, tmp_path):
    tensors = {}
    for component, size in (("transformer", 1.0), ("transformer_2", 5.0)):
        stem = f"{component}.blocks_0_self_attn_q"
        tensors |= {f"{stem}.lora_up.weight": torch.full((64, 1), size), f"{stem}.lora_down.weight": torch.ones(1, 64)}
    save_file(tensors, tmp_path / "a.safetensors")
    blocks = load(tmp_path, family("Wan2.2-T2V-A14B"), target_components=["transformer_2"])._runner.pipeline.blocks
    assert [round(float(blocks[n].attn1.inner.to_q.weight.mean())) for n in (0, 3)] == [0, 5]


def test_the_fog_adapter_makes_fog(student):
    params = vg.VisualGenParams(seed=0, extra_params=IMAGE)
    plain, foggy = (each.generate("a red car at night", params).image for each in (student, load(ROOT / "assets/lora")))
    assert psnr(foggy, in_fog(plain)) > psnr(foggy, plain) + 6
