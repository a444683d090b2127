"""Grows the teacher into pocket-omni, and trains all modes together through the forward pass that serves them."""

from typing import Any

import torch
from diffusers import Cosmos3OmniTransformer

from visualgen.checkpoint.locate import checkpoint_path
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.pocket.loop import Stage
from visualgen.pocket.muon import make_optimizers
from visualgen.pocket.omni import sound
from visualgen.pocket.omni.examples import load_examples
from visualgen.pocket.omni.gradients import Gradients
from visualgen.pocket.omni.lessons import DOMAIN, TOKEN_RATE, Syllabus
from visualgen.pocket.omni.world import FRAME_RATE
from visualgen.pocket.teacher import build_stock_transformer

TEACHER_LAYERS = (0, 1, 1, 2, 3, 3, 4)  # that each layer starts from. A repeat starts silent
SILENT_AT_FIRST = ("to_out", "to_add_out", "down_proj")  # the projections by which a layer adds to the hidden states
RATE = 2e-3


def build_omni_transformer() -> Any:
    """Build the teacher's transformer with more layers, wider MLPs, and heads for actions and sound."""
    return Cosmos3OmniTransformer.from_config(
        build_stock_transformer().config,
        num_hidden_layers=len(TEACHER_LAYERS),
        intermediate_size=512,
        enable_fps_modulation=True,
        base_fps=FRAME_RATE,
        action_gen=True,
        action_dim=DOMAIN.width,
        num_embodiment_domains=DOMAIN.id + 1,
        sound_gen=True,
        sound_dim=sound.CHANNELS,
        sound_latent_fps=float(TOKEN_RATE),
        _use_default_values=[],  # else the teacher's unset keys would overrule these
    )


@torch.no_grad()
def start_from_teacher(stock: Any) -> None:
    """Copy in the bundled teacher. What is new adds zero, so that the model at first draws as the teacher does."""
    teacher = Cosmos3OmniTransformer.from_pretrained(checkpoint_path("pocket") / "transformer").state_dict()
    for name, weight in stock.named_parameters():
        source = name
        is_repeat = False
        if name.startswith("layers."):
            _, layer, rest = name.split(".", 2)
            source = f"layers.{TEACHER_LAYERS[int(layer)]}.{rest}"
            is_repeat = TEACHER_LAYERS[int(layer)] in TEACHER_LAYERS[: int(layer)]
        is_output = any(f".{part}." in name for part in SILENT_AT_FIRST)
        if is_output or "proj_out" in name or "action_proj_in.bias" in name:
            weight.zero_()
        elif name.endswith("modality_embed"):
            weight.normal_(std=0.7)
        if source in teacher and not (is_repeat and is_output):
            corner = tuple(slice(size) for size in teacher[source].shape)
            weight[corner] = teacher[source]
    # A sound token ends with its frame's action. Read as an action is, it shares what the model learns of those.
    width = stock.config.action_dim
    stock.audio_proj_in.weight[:, -width:] = stock.action_proj_in.fc.weight[DOMAIN.id].view(width, -1).T
    stock.audio_modality_embed.mul_(0.3).add_(stock.action_modality_embed)


def train_omni(stage: Stage, *, batch: int, clips: int, again: bool, lr: float = RATE) -> None:
    """Train pocket-omni's transformer on this many clips: from the bundled teacher, or `again` from its own weights."""
    syllabus = Syllabus(load_examples(stage, clips))
    stage.stream(0)
    stock = build_omni_transformer()
    if again:
        bundled = Cosmos3OmniTransformer.from_pretrained(checkpoint_path("pocket-omni") / "transformer")
        stock.load_state_dict(bundled.state_dict())
    else:
        start_from_teacher(stock)
    model = Cosmos3Transformer(stock.to(stage.device))
    if stage.compile:
        for block in model.generator:
            block.compile(dynamic=True)
    gradients = Gradients(model, stage)
    optimizers = make_optimizers(model, lr=lr, weight_decay=0.04)
    lessons = stage.ahead(lambda step: syllabus.lessons(step, stage.stream(step), batch), stage.steps_left())
    with gradients.own_stream():
        for step, _ in stage.run(stock, *optimizers):
            gradients.fill(next(lessons))
            stage.update(optimizers, stage.rate(step, cooldown=0.6))
