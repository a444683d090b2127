"""The training set of the teacher and the student: scenes, encoded once by the finished VAE."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visualgen.pocket.loop import Stage, load_stage
from visualgen.pocket.vae import build_vae, encode, render_batch
from visualgen.pocket.world import FRAMES, Scene, draw_scene

MOST_CLIPS = 3000
STILLS_PER_CLIP = 8
MORE_ROCKS = 0.25  # the rock is the one thing that no first frame shows, and takes the most examples


@dataclass(frozen=True)
class Examples:
    scenes: list[Scene]
    latents: Tensor  # normalised, (N, C, T, H, W)

    def draw(self, rng: np.random.Generator, count: int) -> tuple[list[Scene], Tensor]:
        """Draw `count` scenes at random, with their latents."""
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
    """Draw and encode scenes. The result holds only plain types, which `torch.load` takes."""
    scenes = [draw_scene(rng) for _ in range(count)]
    if frames > 1:
        scenes = [replace(scene, motion="rock") if rng.uniform() < MORE_ROCKS else scene for scene in scenes]
    batch_size = 16 if frames == 1 else 2
    latents = []
    for start in range(0, count, batch_size):
        pixels, _ = render_batch(scenes[start : start + batch_size], frames)
        latents.append(encode(vae, pixels))
    return {"scenes": [asdict(scene) for scene in scenes], "latents": torch.cat(latents)}


def save_training_set(stage: Stage, path: Path) -> None:
    vae = build_vae()
    load_stage(vae, stage.work, "vae")
    rng = stage.stream(0)
    clip_count = min(2 * stage.steps, MOST_CLIPS)
    stills = encode_scenes(vae, rng, STILLS_PER_CLIP * clip_count, frames=1)
    clips = encode_scenes(vae, rng, clip_count, FRAMES)
    partial = path.with_suffix(f".partial{stage.rank}")
    torch.save([stills, clips], partial)
    partial.replace(path)


def load_training_set(stage: Stage) -> TrainingSet:
    """Read the latents in the stage's folder, or encode them if they are not there yet, and normalise them."""
    path = stage.work / "latents.pt"
    if not path.exists():
        save_training_set(stage, path)
    stills, clips = torch.load(path)
    variance, mean = torch.var_mean(clips["latents"], dim=(0, 2, 3, 4))
    std = variance.mean().sqrt().item()

    def normalised(stored: dict[str, Any]) -> Examples:
        scenes = [Scene(**scene) for scene in stored["scenes"]]
        return Examples(scenes, (stored["latents"] - mean[:, None, None, None]) / std)

    return TrainingSet(normalised(stills), normalised(clips), mean, std)
