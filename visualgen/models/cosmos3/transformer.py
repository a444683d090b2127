"""Cosmos3's forward pass, split so that the prompt is read once and only the generator runs per step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visualgen.kernels.dense import dense_attention
from visualgen.models.cosmos3.blocks import Attention, GeneratorBlock, KeyValue, ReasonerBlock, Rope, adopt


@dataclass(frozen=True)
class Conditioning:
    """All that a step needs from the prompt, for latents of one shape."""

    text: list[KeyValue]  # one per layer
    rope: Rope  # of the media tokens, whose positions follow the prompt's
    mask: Tensor | None  # hides padding; only training has any


def patchify(latents: Tensor, patch: int) -> Tensor:
    """(B, C, T, H, W) to (B, T, H/p, W/p, p p C). Odd sizes are padded with zeros."""
    padded = F.pad(latents, (0, -latents.shape[4] % patch, 0, -latents.shape[3] % patch))
    return padded.unflatten(4, (-1, patch)).unflatten(3, (-1, patch)).permute(0, 2, 3, 5, 4, 6, 1).flatten(4)


def unpatchify(tokens: Tensor, patch: int, height: int, width: int) -> Tensor:
    padded = tokens.unflatten(4, (patch, patch, -1)).permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)
    return padded[..., :height, :width]


class Cosmos3Transformer(nn.Module):
    """Shares its modules with the stock transformer that it is given, less the text, audio and action heads."""

    embed_tokens: nn.Embedding
    proj_in: nn.Linear
    proj_out: nn.Linear
    time_proj: nn.Module
    time_embedder: nn.Module
    norm_moe_gen: nn.Module
    rotary_emb: nn.Module

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.config = stock.config
        adopt(self, stock, "embed_tokens proj_in proj_out time_proj time_embedder norm_moe_gen rotary_emb")
        self.reasoner = nn.ModuleList(ReasonerBlock(layer) for layer in stock.layers)
        self.generator = nn.ModuleList(GeneratorBlock(layer) for layer in stock.layers)

    def rope(self, positions: Tensor) -> Rope:
        cos, sin = self.rotary_emb(positions, positions.device, torch.float32)
        return cos[:, :, None], sin[:, :, None]

    def media_positions(self, text_lengths: Tensor, grid: Sequence[int], fps: float) -> Tensor:
        """(3, B, tokens): each media token's time, row and column."""
        config = self.config
        axes = [torch.arange(size, dtype=torch.float32, device=text_lengths.device) for size in grid]
        if config.enable_fps_modulation:
            axes[0] = axes[0] / fps * config.base_fps
        positions = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)[:, None]
        start = text_lengths[:, None] + config.unified_3d_mrope_temporal_modality_margin
        spatial_start = 0 * start if config.unified_3d_mrope_reset_spatial_ids else start
        return positions + torch.stack([start, spatial_start, spatial_start])

    def read(
        self, prompts: Sequence[Sequence[int]], latent_shape: Sequence[int], fps: float, *, pad_to: int = 0
    ) -> Conditioning:
        """Run the reasoner on token ids, for latents whose shape ends in (T, H, W)."""
        device = self.proj_in.weight.device
        longest = max(pad_to, *map(len, prompts))
        ids = torch.tensor([[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts], device=device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        places = torch.arange(ids.shape[1], device=device)
        x, rope, text = self.embed_tokens(ids), self.rope(places[None]), []
        for block in self.reasoner:
            x, key_value = block(x, rope)
            text.append(key_value)

        frames, height, width = latent_shape[-3:]
        patch = self.config.latent_patch_size
        grid = (frames, math.ceil(height / patch), math.ceil(width / patch))
        mask = None
        if min(map(len, prompts)) < longest:
            mask = F.pad(places < lengths[:, None], (0, math.prod(grid)), value=True)[:, None, None]
        return Conditioning(text, self.rope(self.media_positions(lengths, grid, fps)), mask)

    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        *,
        clean_frames: int = 0,
        attention: Attention = dense_attention,
    ) -> Tensor:
        """The float32 velocity of (B, C, T, H, W) latents at timesteps (B,); zero on the leading clean frames."""
        patch = self.config.latent_patch_size
        tokens = self.proj_in(patchify(latents, patch))
        noisy = torch.arange(latents.shape[2], device=latents.device)[:, None, None] >= clean_frames
        time = self.time_embedder(self.time_proj(timestep * self.config.timestep_scale))
        x = (tokens + time[:, None, None, None] * noisy[..., None]).flatten(1, 3).to(self.embed_tokens.weight.dtype)
        for block, text in zip(self.generator, conditioning.text, strict=True):
            x = block(x, conditioning.rope, text, conditioning.mask, attention)
        velocity = self.proj_out(self.norm_moe_gen(x).float()).unflatten(1, tokens.shape[1:4])
        return unpatchify(velocity, patch, *latents.shape[3:]) * noisy
