"""The teacher's training set: scenes, encoded once by the finished encoder."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visualgen.pocket import whole_clip
from visualgen.pocket.loop import Stage, load_stage
from visualgen.pocket.vae import build_vae, draw_batch
from visualgen.pocket.world import FRAMES, Scene, draw_scene

MOST_CLIPS = 3000
STILLS_PER_CLIP = 8
MORE_ROCKS = 0.25  # the rock is the one thing that no first frame shows, and takes the most examples


@dataclass(frozen=True)
class Examples:
    scenes: list[Scene]
    latents: Tensor  # normalised, (N, C, T, H, W)

    def draw(self, rng: np.random.Generator, count: int) -> tuple[list[Scene], Tensor]:
        rows = rng.integers(len(self.scenes), size=count)
        return [self.scenes[row] for row in rows], self.latents[rows]


@dataclass(frozen=True)
class TrainingSet:
    stills: Examples
    clips: Examples
    mean: Tensor  # per channel
    std: float  # one for all channels: whitening each would magnify those that hold little


@torch.no_grad()
def encode_scenes(vae: Any, rng: np.random.Generator, count: int, frames: int) -> dict[str, Any]:
    scenes = [draw_scene(rng) for _ in range(count)]
    scenes = [replace(scene, motion="rock") if frames > 1 and rng.uniform() < MORE_ROCKS else scene for scene in scenes]
    size = 16 if frames == 1 else 2
    batches = (draw_batch(scenes[start : start + size], frames)[0] for start in range(0, count, size))
    latents = torch.cat([whole_clip.encode(vae, pixels) for pixels in batches])
    return {"scenes": [asdict(scene) for scene in scenes], "latents": latents}


def load_training_set(stage: Stage) -> TrainingSet:
    path = stage.work / "latents.pt"
    if not path.exists():
        vae, rng, clips = build_vae(), stage.stream(0), min(2 * stage.steps, MOST_CLIPS)
        load_stage(vae, stage.work, "vae")
        parts = [encode_scenes(vae, rng, STILLS_PER_CLIP * clips, 1), encode_scenes(vae, rng, clips, FRAMES)]
        torch.save(parts, partial := path.with_suffix(f".partial{stage.rank}"))
        partial.replace(path)
    parts = torch.load(path)
    variance, mean = torch.var_mean(parts[1]["latents"], dim=(0, 2, 3, 4))
    std = variance.mean().sqrt().item()
    stills, clips_ = (
        Examples([Scene(**scene) for scene in part["scenes"]], (part["latents"] - mean[:, None, None, None]) / std)
        for part in parts
    )
    return TrainingSet(stills, clips_, mean, std)
