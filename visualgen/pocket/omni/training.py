"""Grows the teacher into pocket-omni, and trains all modes together through the forward pass that serves them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import Cosmos3OmniTransformer
from einops import rearrange
from torch import Tensor

from visualgen.attention.dispatch import Attention
from visualgen.attention.sparse import AttentionContext
from visualgen.checkpoint.locate import checkpoint_path
from visualgen.models.cosmos3.transformer import Cosmos3Transformer, KeyValue
from visualgen.models.state import Seams
from visualgen.pocket.loop import Stage
from visualgen.pocket.muon import make_optimizers
from visualgen.pocket.omni import sound
from visualgen.pocket.omni.examples import load_examples
from visualgen.pocket.omni.lessons import DOMAIN, TOKEN_RATE, Lesson, Syllabus
from visualgen.pocket.omni.world import FRAME_RATE
from visualgen.pocket.teacher import PROMPT_TOKENS, build_stock_transformer, draw_sigmas

TEACHER_LAYERS = (0, 1, 1, 2, 3, 3, 4)  # that each layer starts from. A repeat starts silent
SILENT_AT_FIRST = ("to_out", "to_add_out", "down_proj")  # the projections by which a layer adds to the hidden states
LOSS_WEIGHTS = {"video": 1.0, "action": 0.8, "sound": 0.5}
SUBJECT_WEIGHT = 4  # how many times an error counts where the subject passes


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


def attend_by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attend by two plain matrix products. In bfloat16 on a CPU, that trains over twice as fast as SDPA does."""
    grouped = rearrange(q * q.shape[3] ** -0.5, "b (kv group) n d -> b kv (group n) d", kv=k.shape[1])
    weights = (grouped @ k.transpose(2, 3)).masked_fill(~mask, float("-inf")).softmax(dim=3)
    return rearrange(weights @ v, "b kv (group n) d -> b (kv group) n d", n=q.shape[2])


@dataclass
class ProductAttention(Attention):
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = attend_by_products

    def attend(self, context: AttentionContext, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return self.function(q, k, v, options["attn_mask"])


def read_prompts(model: Cosmos3Transformer, lessons: list[Lesson]) -> list[list[KeyValue]]:
    """Read all lessons' prompts in one batch, and return each lesson's part."""
    prompts = [prompt for lesson in lessons for prompt in lesson.prompts]
    ids = torch.tensor([prompt + [0] * (PROMPT_TOKENS + 1 - len(prompt)) for prompt in prompts])
    counts = [len(lesson.prompts) for lesson in lessons]
    by_layer = [map(KeyValue, layer.k.split(counts), layer.v.split(counts)) for layer in model.read_prompt(ids)]
    return [list(layers) for layers in zip(*by_layer, strict=True)]


def lesson_losses(model: Cosmos3Transformer, lesson: Lesson, text: list[KeyValue], seams: Seams) -> dict[str, Tensor]:
    """Return the flow-matching loss of each segment that has a noisy part, by its kind."""
    sigmas = draw_sigmas(len(lesson.prompts), lesson.shift)
    noises = [torch.randn_like(segment.latents) for segment in lesson.segments]
    noisy = [
        segment.with_latents(torch.lerp(segment.latents, noise, sigmas.view(-1, 1, 1, 1, 1)))
        for segment, noise in zip(lesson.segments, noises, strict=True)
    ]
    conditioning = model.condition(text, noisy, [len(prompt) for prompt in lesson.prompts])
    velocities = model(noisy, 1000 * sigmas, conditioning, seams)

    losses = {}
    for segment, noise, velocity in zip(lesson.segments, noises, velocities, strict=True):
        if segment.noisy.any():
            weight = segment.noisy.expand_as(noise).float()
            if segment.kind == "video":
                weight = weight * (1 + (SUBJECT_WEIGHT - 1) * lesson.swept[:, None, None])
            errors = F.mse_loss(velocity.float(), noise - segment.latents, reduction="none")
            losses[str(segment.kind)] = (weight * errors).sum() / weight.sum()
    return losses


def train_omni(stage: Stage) -> None:
    """Train pocket-omni's transformer, from the bundled teacher and on the bundled VAE's latents."""
    syllabus = Syllabus(load_examples(stage))
    stage.stream(0)
    stock = build_omni_transformer()
    start_from_teacher(stock)
    model = Cosmos3Transformer(stock)
    attention = ProductAttention() if stage.bfloat16 else Attention()
    if stage.compile:
        for block in model.generator:
            block.compile(dynamic=True)
        if isinstance(attention, ProductAttention):
            attention = replace(attention, function=torch.compile(attend_by_products, dynamic=True))
    seams = Seams(attention=attention)
    optimizers = make_optimizers(model, lr=2e-3, weight_decay=0.04)
    for step, rng in stage.run(stock, *optimizers):
        lessons = syllabus.lessons(step, rng)
        loss = torch.zeros(())
        with torch.autocast("cpu", torch.bfloat16, enabled=stage.bfloat16):
            for lesson, text in zip(lessons, read_prompts(model, lessons), strict=True):
                for kind, part in lesson_losses(model, lesson, text, seams).items():
                    stage.note(f"{lesson.name} {kind}", part)
                    loss = loss + LOSS_WEIGHTS[kind] * part
        stage.descend(loss, optimizers, stage.rate(step, cooldown=0.6))
