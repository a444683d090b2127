"""Cosmos3 checkpoints of any size with random weights, stored as NVIDIA's are: for timing and for tests."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer

from visualgen.pocket.export import save_checkpoint
from visualgen.pocket.words import IDS, build_tokenizer

# Of the published VAE: 16x, and 48 channels.
VAE_GEOMETRY: dict[str, Any] = {
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
VAE_WIDTHS = {"base_dim": 160, "decoder_base_dim": 256}


def random_vae(**widths: int) -> Any:
    """Build a VAE with the published geometry, and these widths."""
    return AutoencoderKLWan(
        **widths,
        **VAE_GEOMETRY,
        latents_mean=torch.linspace(-0.5, 0.5, 48).tolist(),
        latents_std=torch.linspace(0.5, 1.5, 48).tolist(),
    )


def narrow_vae() -> Any:
    return random_vae(base_dim=8, num_res_blocks=1)


def published_vae() -> Any:
    """Build a VAE with the published widths too: 705 million weights."""
    return random_vae(**VAE_WIDTHS)


def random_transformer(**config: Any) -> Any:
    transformer: Any = Cosmos3OmniTransformer(**config)
    for name, weight in transformer.named_parameters():
        if "norm" in name:  # all ones would hide a norm that is loaded into the wrong place
            weight.data.uniform_(0.5, 2)
    return transformer


def save_random_model(
    folder: Path,
    *,
    distilled: bool,
    max_shard_size: str = "5GB",
    make_vae: Callable[[], Any] = narrow_vae,
    **config: Any,
) -> Path:
    """Write a checkpoint whose transformer has this `config`.

    Its tokenizer makes a token of each word that the pocket model knows, however often it comes.
    """
    with torch.random.fork_rng():
        torch.manual_seed(0)
        vae = make_vae()
        transformer = random_transformer(vocab_size=len(IDS), **config)
    save_checkpoint(folder, transformer.bfloat16(), vae.bfloat16(), distilled=distilled, max_shard_size=max_shard_size)
    tokenizer = build_tokenizer()
    tokenizer.backend_tokenizer.normalizer = None
    tokenizer.save_pretrained(folder / "text_tokenizer")
    return folder
