"""Trains "fog", the example LoRA adapter, which draws the same world in foggy weather.

It is trained on the base model (the teacher), and works on the 4-step model (the student) too.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import Cosmos3OmniTransformer
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from visualgen.checkpoint.locate import checkpoint_path
from visualgen.models.cosmos3.weights import component_of
from visualgen.models.vae import Autoencoder
from visualgen.pocket.latents import Examples
from visualgen.pocket.loop import Stage
from visualgen.pocket.teacher import batch_loss, for_training
from visualgen.pocket.world import FRAMES, HEIGHT, draw_scene, true_frames

RANK = 4
FOG_GREY = 205.0


class LowRank(nn.Module):
    """A parametrization that adds `up @ down` to a weight. It starts at zero."""

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(RANK, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, RANK))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def in_fog(frames: Tensor) -> Tensor:
    """Lay fog over frames (T, H, W, 3): thick in the distance, and thin on the road."""
    thickness = torch.linspace(0.75, 0.25, HEIGHT)[:, None, None]
    return frames.float().lerp(torch.tensor(FOG_GREY), thickness)


@torch.no_grad()
def foggy_examples(vae: Autoencoder, rng: np.random.Generator, count: int, frames: int) -> Examples:
    scenes = [draw_scene(rng) for _ in range(count)]
    clips = (in_fog(torch.from_numpy(true_frames(scene, frames))) for scene in scenes)
    return Examples(scenes, torch.cat([vae.encode(clip) for clip in clips]))


def add_adapters(stock: nn.Module) -> dict[str, LowRank]:
    """Give an adapter to each linear layer that works on the picture's tokens."""
    adapters = {}
    for name, layer in list(stock.named_modules()):
        if isinstance(layer, nn.Linear) and component_of(name) == "generator":
            adapters[name] = LowRank(layer.out_features, layer.in_features)
            register_parametrization(layer, "weight", adapters[name])
    return adapters


def train_fog(stage: Stage) -> None:
    """Train the adapter on foggy renders, with the bundled teacher frozen."""
    folder = checkpoint_path("pocket")
    rng = stage.stream(0)
    vae = Autoencoder(folder / "vae", "cpu", torch.float32)
    stills = foggy_examples(vae, rng, 2 * stage.steps, frames=1)
    clips = foggy_examples(vae, rng, 1 + stage.steps // 5, FRAMES)
    stock: Any = Cosmos3OmniTransformer.from_pretrained(folder / "transformer", dtype=torch.float32)
    stock.requires_grad_(False)
    adapters = add_adapters(stock)
    model = for_training(stock, stage)
    trained = nn.ModuleList(adapters.values())
    optimizer = torch.optim.AdamW(trained.parameters(), lr=4e-3)
    for step, rng in stage.run(trained, optimizer):
        loss = batch_loss(model, stills, 6, rng) + batch_loss(model, clips, 1, rng)
        stage.descend(loss, [optimizer], stage.rate(step, cooldown=0.6))
    save_adapters(adapters, stage.work / "fog.safetensors")


def save_adapters(adapters: dict[str, LowRank], path: Path) -> None:
    """Save the adapters in float16, under the names that diffusers and peft use."""
    tensors = {}
    for name, adapter in adapters.items():
        tensors[f"transformer.{name}.lora_A.weight"] = adapter.down.detach().half()
        tensors[f"transformer.{name}.lora_B.weight"] = adapter.up.detach().half()
    save_file(tensors, path)
