"""One training step's losses and gradient, through the forward pass that serves requests.

A step has thousands of small kernels, which a GPU finishes five times sooner than Python launches them. So it is a
function of tensors alone, which a CUDA graph can replay.
"""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from visualgen.attention.dispatch import Attention
from visualgen.attention.sparse import AttentionContext
from visualgen.models.cosmos3.segments import Segment
from visualgen.models.cosmos3.transformer import Cosmos3Transformer, KeyValue
from visualgen.models.state import Seams
from visualgen.optimize.graphs import CudaGraphs
from visualgen.pocket.loop import Stage
from visualgen.pocket.omni.lessons import Lesson
from visualgen.pocket.teacher import PROMPT_TOKENS, draw_sigmas

LOSS_WEIGHTS = {"video": 1.0, "action": 0.8, "sound": 0.5}
SUBJECT_WEIGHT = 4  # how many times an error counts where the subject passes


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


class StepGraphs(CudaGraphs):
    tolerance = 0.01  # attention's gradient is summed in no fixed order

    def record(self, function: Callable[..., Any], arguments: Any) -> tuple[Callable[[], None], Any]:
        gc.collect()  # whatever autograd still kept of the eager call is tied to another stream
        return super().record(function, arguments)


class Exercise(NamedTuple):
    """A lesson on the device, with its noise. It holds only containers that `CudaGraphs` can look into."""

    segments: list[dict[str, Any]]  # the fields of each
    noises: list[Tensor]
    sigmas: Tensor
    ids: Tensor  # of the prompts, padded
    lengths: Tensor
    swept: Tensor


def draw_exercise(lesson: Lesson, device: str) -> Exercise:
    segments = [
        vars(each) | {"latents": each.latents.to(device), "noisy": each.noisy.to(device)} for each in lesson.segments
    ]
    padded = [prompt + [0] * (PROMPT_TOKENS + 1 - len(prompt)) for prompt in lesson.prompts]
    return Exercise(
        segments=segments,
        noises=[torch.randn_like(segment["latents"]) for segment in segments],
        sigmas=draw_sigmas(len(padded), lesson.shift).to(device),
        ids=torch.tensor(padded, device=device),
        lengths=torch.tensor([len(prompt) for prompt in lesson.prompts], device=device),
        swept=lesson.swept.to(device),
    )


class Gradients:
    """Finds a model's gradient on a step's lessons."""

    def __init__(self, model: Cosmos3Transformer, stage: Stage) -> None:
        self.model = model
        self.stage = stage
        self.weights = list(model.parameters())
        self.graphs = StepGraphs() if stage.device == "cuda" else None
        attention = Attention()
        if stage.bfloat16 and stage.device == "cpu":
            function = torch.compile(attend_by_products, dynamic=True) if stage.compile else attend_by_products
            attention = ProductAttention(function=function)
        self.seams = Seams(attention=attention)

    def own_stream(self) -> AbstractContextManager[object]:
        """Leave a GPU's default stream. Autograd waits for the streams of earlier calls, and a capture may not."""
        return torch.cuda.stream(torch.cuda.Stream()) if self.graphs else nullcontext()

    def read_prompts(self, exercises: list[Exercise]) -> list[list[KeyValue]]:
        """Read all prompts in one batch, and return each exercise's part."""
        counts = [len(exercise.ids) for exercise in exercises]
        text = self.model.read_prompt(torch.cat([exercise.ids for exercise in exercises]))
        by_layer = [map(KeyValue, layer.k.split(counts), layer.v.split(counts)) for layer in text]
        return [list(layers) for layers in zip(*by_layer, strict=True)]

    def losses(self, exercise: Exercise, text: list[KeyValue]) -> list[Tensor]:
        """Return the flow-matching loss of each segment. It is 0 for one that is all given."""
        segments = [Segment(**fields) for fields in exercise.segments]
        noisy = [
            segment.with_latents(torch.lerp(segment.latents, noise, exercise.sigmas.view(-1, 1, 1, 1, 1)))
            for segment, noise in zip(segments, exercise.noises, strict=True)
        ]
        conditioning = self.model.condition(text, noisy, exercise.lengths)
        velocities = self.model(noisy, 1000 * exercise.sigmas, conditioning, self.seams)

        losses = []
        for segment, noise, velocity in zip(segments, exercise.noises, velocities, strict=True):
            weight = segment.noisy.expand_as(noise).float()
            if segment.kind == "video":
                weight = weight * (1 + (SUBJECT_WEIGHT - 1) * exercise.swept[:, None, None])
            errors = F.mse_loss(velocity.float(), noise - segment.latents, reduction="none")
            losses.append((weight * errors).sum() / weight.sum().clamp(min=1))
        return losses

    def losses_and_gradient(self, exercises: list[Exercise]) -> tuple[Tensor, Tensor]:
        """Return every segment's loss, and the gradient of their weighted sum as one flat tensor."""
        with torch.autocast(self.stage.device, torch.bfloat16, enabled=self.stage.bfloat16):
            texts = self.read_prompts(exercises)
            losses = [loss for each, text in zip(exercises, texts, strict=True) for loss in self.losses(each, text)]
        shares = [LOSS_WEIGHTS[segment["kind"]] for exercise in exercises for segment in exercise.segments]
        total = torch.stack([share * loss for share, loss in zip(shares, losses, strict=True)]).sum()
        gradients = torch.autograd.grad(total, self.weights, materialize_grads=True)
        return torch.stack(losses).detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def fill(self, lessons: list[Lesson]) -> None:
        """Set each weight's `grad`, and note the losses with the stage."""
        exercises = [draw_exercise(lesson, self.stage.device) for lesson in lessons]
        if self.graphs:
            losses, gradient = self.graphs.run("step", self.losses_and_gradient, exercises)
        else:
            losses, gradient = self.losses_and_gradient(exercises)
        sizes = [weight.numel() for weight in self.weights]
        for weight, part in zip(self.weights, gradient.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
        segments = [(lesson.name, segment) for lesson in lessons for segment in lesson.segments]
        for (name, segment), loss in zip(segments, losses, strict=True):
            if segment.noisy.any():
                self.stage.note(f"{name} {segment.kind}", loss)
