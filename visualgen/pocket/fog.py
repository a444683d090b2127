"""A style LoRA: the same world in fog. It is trained on the teacher, and carries over to the student."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import Cosmos3OmniTransformer
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from visualgen.checkpoint.locate import checkpoint_path
from visualgen.models.cosmos3.weights import stage_of
from visualgen.models.vae import Autoencoder
from visualgen.pocket.latents import Examples
from visualgen.pocket.loop import Stage
from visualgen.pocket.render import render, to_frames
from visualgen.pocket.teacher import batch_loss, for_training
from visualgen.pocket.world import FRAMES, HEIGHT, draw_scene

RANK, FOG = 4, 205.0


class LowRank(nn.Module):
    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.down, self.up = (
            nn.Parameter(torch.randn(RANK, inputs) / inputs**0.5),
            nn.Parameter(torch.zeros(outputs, RANK)),
        )

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def in_fog(frames: Tensor) -> Tensor:
    """Thick in the distance, and thin on the road."""
    return frames.float().lerp(torch.tensor(FOG), torch.linspace(0.75, 0.25, HEIGHT)[:, None, None])


@torch.no_grad()
def foggy_examples(vae: Autoencoder, rng: np.random.Generator, count: int, frames: int) -> Examples:
    scenes = [draw_scene(rng) for _ in range(count)]
    clips = (in_fog(torch.from_numpy(to_frames(render(scene, frames)[0]))) for scene in scenes)
    return Examples(scenes, torch.cat([vae.encode(clip) for clip in clips]))


def train_fog(stage: Stage) -> None:
    folder, rng = checkpoint_path("pocket"), stage.stream(0)
    vae = Autoencoder(folder / "vae", "cpu", torch.float32)
    stills, clips = foggy_examples(vae, rng, 2 * stage.steps, 1), foggy_examples(vae, rng, 1 + stage.steps // 5, FRAMES)
    stock: Any = Cosmos3OmniTransformer.from_pretrained(folder / "transformer", dtype=torch.float32).requires_grad_(
        False
    )
    adapters = {
        name: LowRank(*layer.weight.shape)
        for name, layer in stock.named_modules()
        if isinstance(layer, nn.Linear) and stage_of(name) == "generator"
    }
    for name, adapter in adapters.items():
        register_parametrization(stock.get_submodule(name), "weight", adapter)
    model, trained = for_training(stock, stage), nn.ModuleList(adapters.values())
    optimizer = torch.optim.AdamW(trained.parameters(), lr=4e-3)
    for step, rng in stage.run(trained, optimizer):
        loss = batch_loss(model, stills, 6, rng) + batch_loss(model, clips, 1, rng)
        stage.descend(loss, [optimizer], stage.rate(step, cooldown=0.6))
    save_adapters(adapters, stage.work / "fog.safetensors")


def save_adapters(adapters: dict[str, LowRank], path: Path) -> None:
    """Under the names that diffusers and peft use."""
    halves = {
        f"transformer.{name}.lora_{half}.weight": weight.detach().half()
        for name, adapter in adapters.items()
        for half, weight in (("A", adapter.down), ("B", adapter.up))
    }
    save_file(halves, path)
