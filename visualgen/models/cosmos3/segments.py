"""A sample is a list of segments: runs of tokens that follow the prompt in one sequence.

Text-to-video is one video segment that is all noisy. In image-to-video its first frame is clean. Control videos, sound
and actions are further segments. The forward pass and the sampler know nothing of modes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


@dataclass(frozen=True)
class Segment:
    kind: Literal["video", "sound", "action"]  # picks the projections into and out of the model
    latents: Tensor  # float32 (batch, channels, frames, height, width); sound and actions are 1 high and 1 wide
    noisy: Tensor  # boolean (1, channels or 1, frames, 1, 1): what is to be denoised. The rest is given, or "clean"
    rate: float  # frame i lies at the time (first + i) / rate, times the config's `base_fps`
    first: int = 0
    domain: int = 0  # for actions: the kind of robot or vehicle, which picks a row of their projections
    follows: bool = False  # it starts where the segment before it ends, and not with it

    def with_latents(self, latents: Tensor) -> "Segment":
        """Take the noisy part from `latents`, and keep the clean part as it is."""
        return replace(self, latents=torch.where(self.noisy, latents, self.latents))


def video_segment(latents: Tensor, fps: float, clean_frames: int = 0) -> Segment:
    """Describe a video whose leading `clean_frames` latent frames are given."""
    frames = torch.arange(latents.shape[2], device=latents.device)
    return Segment("video", latents, rearrange(frames >= clean_frames, "t -> 1 1 t 1 1"), fps)


def sound_segment(channels: int, tokens: int, rate: float, device: str) -> Segment:
    """Describe a sound that is all to be made."""
    latents = torch.zeros(1, channels, tokens, 1, 1, dtype=torch.float32, device=device)
    return Segment("sound", latents, torch.ones_like(latents[:, :1], dtype=torch.bool), rate)


def action_segment(rows: Tensor, given: int, channels: int, rate: float, first: int, domain: int) -> Segment:
    """Describe actions (steps, width), of which the leading `given` are clean. The channels past their width stay 0."""
    noisy = torch.ones_like(rows, dtype=torch.bool)
    noisy[:given] = False
    padding = (0, channels - rows.shape[1])
    latents = rearrange(F.pad(rows, padding), "t c -> 1 c t 1 1")
    return Segment("action", latents, rearrange(F.pad(noisy, padding), "t c -> 1 c t 1 1"), rate, first, domain)


def patch_size(segment: Segment, config: Any) -> int:
    """Return the side of the square of latents that makes one token. `config` is the transformer's."""
    return config.latent_patch_size if segment.kind == "video" else 1


def token_grid(segment: Segment, config: Any) -> tuple[int, int, int]:
    """Count a segment's frames, and the rows and columns of tokens in each."""
    frames, height, width = segment.latents.shape[2:]
    patch = patch_size(segment, config)
    return frames, math.ceil(height / patch), math.ceil(width / patch)


def token_counts(segments: Sequence[Segment], config: Any) -> list[int]:
    return [math.prod(token_grid(segment, config)) for segment in segments]


def patchify(segment: Segment, config: Any) -> Tensor:
    """Cut the latents into (batch, frames, tokens in a frame, features). Odd sizes are padded with zeros."""
    patch = patch_size(segment, config)
    height, width = segment.latents.shape[3:]
    padded = F.pad(segment.latents, (0, -width % patch, 0, -height % patch))
    return rearrange(padded, "b c t (h ph) (w pw) -> b t (h w) (ph pw c)", ph=patch, pw=patch)


def unpatchify(patches: Tensor, segment: Segment, config: Any) -> Tensor:
    """Put (batch, tokens, features) back into the shape of the segment's latents."""
    patch = patch_size(segment, config)
    frames, rows, _ = token_grid(segment, config)
    padded = rearrange(patches, "b (t h w) (ph pw c) -> b c t (h ph) (w pw)", t=frames, h=rows, ph=patch, pw=patch)
    height, width = segment.latents.shape[3:]
    return padded[..., :height, :width]


def token_positions(segments: Sequence[Segment], text_lengths: Tensor, config: Any) -> Tensor:
    """Return each token's time, row and column, as float32 (3, batch, tokens).

    Every segment starts at the same time, a margin after the prompt's end. So a control video lies on its target.
    """
    grids: list[Tensor] = []
    for segment in segments:
        sizes = token_grid(segment, config)
        times, rows, columns = (torch.arange(size, dtype=torch.float32, device=text_lengths.device) for size in sizes)
        times = times + segment.first
        if config.enable_fps_modulation and len(times) > 1:
            times = times / segment.rate * config.base_fps
        if segment.follows and grids:
            times = times + grids[-1].max().ceil() + 1
        grid = torch.stack(torch.meshgrid(times, rows, columns, indexing="ij"))
        grids.append(rearrange(grid, "coordinate t h w -> coordinate 1 (t h w)"))

    start = text_lengths[:, None] + config.unified_3d_mrope_temporal_modality_margin
    spatial_start = torch.zeros_like(start) if config.unified_3d_mrope_reset_spatial_ids else start
    return torch.cat(grids, dim=2) + torch.stack([start, spatial_start, spatial_start])
