import pytest
import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer

from tests.helpers import edit_json
from visualgen.pocket.export import save_checkpoint
from visualgen.pocket.words import IDS

VARIANTS = {
    "base": {"sound_gen": True, "sound_dim": 8, "action_gen": True, "action_dim": 4},
    "distilled": {},
    "edge": {"hidden_act": "relu2", "qk_norm_for_text": False, "use_und_k_norm_for_gen": True, "attention_bias": True},
}


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Narrow random models, stored and shaped as NVIDIA's: bf16 shards, a 16x VAE, 48 channels, 2x2 patches."""
    torch.manual_seed(0)
    vae = AutoencoderKLWan(
        base_dim=8,
        z_dim=48,
        num_res_blocks=1,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
        latents_mean=torch.linspace(-0.5, 0.5, 48).tolist(),
        latents_std=torch.linspace(0.5, 1.5, 48).tolist(),
    ).bfloat16()
    folders = {}
    for name, options in VARIANTS.items():
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": len(IDS)}
        transformer = Cosmos3OmniTransformer(num_attention_heads=4, num_key_value_heads=2, **sizes, **options)
        for key, weight in transformer.named_parameters():
            if "norm" in key:  # all ones would hide a norm that is loaded into the wrong place
                weight.data.uniform_(0.5, 2)
        folder = folders[name] = tmp_path_factory.mktemp(name)
        save_checkpoint(folder, transformer.bfloat16(), vae, distilled=name == "distilled", max_shard_size="300KB")
    edit_json(
        folders["base"] / "scheduler/scheduler_config.json", use_karras_sigmas=True, sigma_max=200, sigma_min=0.147
    )
    edit_json(folders["edge"] / "model_index.json", use_native_flow_schedule=True)
    return folders
