"""A loaded Cosmos3 model, which turns a plan into frames."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from visualgen.checkpoint.cosmos3 import Checkpoint
from visualgen.models.cosmos3 import text
from visualgen.models.cosmos3.blocks import Attention
from visualgen.models.cosmos3.sampling import FixedSchedule, Predict, UniPCSchedule, guided, sample
from visualgen.models.cosmos3.vae import Autoencoder, psnr
from visualgen.models.cosmos3.weights import load_transformer
from visualgen.request.plan import Plan
from visualgen.request.prompts import vocabulary_warnings
from visualgen.request.receipt import Receipt, Stopwatch


@dataclass(frozen=True)
class Step:
    """What `on_step` is given after each denoising step."""

    number: int  # from 1
    total: int
    sigma: float  # the noise level that the step started from
    preview: Callable[[], Tensor] = field(repr=False)  # decodes the estimate so far, as uint8 (T, H, W, 3)


OnStep = Callable[[Step], object]


class Cosmos3Pipeline:
    def __init__(self, checkpoint: Checkpoint, device: str, dtype: torch.dtype, attention: Attention) -> None:
        folder = checkpoint.location.with_weights()
        self.checkpoint, self.device, self.attention = checkpoint, device, attention
        self.tokenizer = text.load_tokenizer(folder / "text_tokenizer")
        self.autoencoder = Autoencoder(folder / "vae", device, dtype)
        self.transformer = load_transformer(folder / "transformer", checkpoint.transformer, device, dtype)

    def latent_shape(self, plan: Plan) -> tuple[int, ...]:
        frames = (plan.num_frames - 1) // self.checkpoint.frames_per_latent + 1
        height, width = (side // self.checkpoint.pixels_per_latent for side in (plan.height, plan.width))
        return 1, self.transformer.config.latent_channel, frames, height, width

    def tokenize(self, plan: Plan, receipt: Receipt) -> list[list[int]]:
        """The prompt's ids, and with guidance the negative prompt's."""
        texts = {"prompt": plan.prompt_text} | (
            {"negative_prompt": plan.negative_text} if plan.guidance_scale != 1 else {}
        )
        tokens = {name: text.tokenize(self.tokenizer, value, plan) for name, value in texts.items()}
        for name, found in tokens.items():
            if found.dropped:
                receipt["warnings"].append(
                    f"{name} lost its last {found.dropped} tokens to max_sequence_length {plan.max_sequence_length}"
                )
        receipt["prompt"] = {"tokens": len(tokens["prompt"].ids), "understood": None}
        if vocabulary := self.checkpoint.profile.vocabulary:
            understood = receipt["prompt"]["understood"] = text.understood_words(
                self.tokenizer, tokens["prompt"], vocabulary
            )
            receipt["warnings"] += vocabulary_warnings(understood, vocabulary)
        return [found.ids for found in tokens.values()]

    def predictor(self, ids: list[int], plan: Plan) -> Predict:
        conditioning = self.transformer.read([ids], self.latent_shape(plan), plan.frame_rate)
        options = {"clean_frames": int(plan.image is not None), "attention": self.attention}
        return lambda x, timestep: self.transformer(x, x.new_tensor([timestep]), conditioning, **options)

    def encode_anchor(self, plan: Plan, receipt: Receipt) -> Tensor:
        if plan.image is None:
            batch, channels, _, height, width = self.latent_shape(plan)
            return torch.empty(batch, channels, 0, height, width, device=self.device)
        frame = torch.tensor(plan.image.pixels)[None]
        anchor = self.autoencoder.encode(frame)
        least = self.checkpoint.profile.least_round_trip_psnr
        if least and (kept := psnr(frame, self.autoencoder.decode(anchor))) < least:
            receipt["warnings"].append(
                f"the model's VAE reproduces this image poorly ({kept:.0f} dB, under {least:.0f}), "
                "so the clip may not resemble it"
            )
        return anchor

    def clock(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @torch.no_grad()
    def generate(self, plan: Plan, receipt: Receipt, on_step: OnStep | None = None) -> Tensor:
        """uint8 frames (T, H, W, 3). All of a request's state is local to this call."""
        watch = Stopwatch(receipt, self.clock)
        predict, *unprompted = (self.predictor(ids, plan) for ids in self.tokenize(plan, receipt))
        if unprompted:
            predict = guided(predict, unprompted[0], plan.guidance_scale, plan.guidance_interval)
        watch.lap("read_prompt")
        anchor = self.encode_anchor(plan, receipt)
        watch.lap("encode_image")

        generator = torch.Generator().manual_seed(plan.seed)  # on the CPU, so that every device gets the same noise

        def noise() -> Tensor:
            return torch.randn(self.latent_shape(plan), generator=generator, dtype=torch.float32).to(self.device)

        schedule = (
            FixedSchedule(self.checkpoint, noise) if self.checkpoint.distilled else UniPCSchedule(self.checkpoint, plan)
        )
        for number, progress in enumerate(sample(predict, schedule, noise(), anchor), start=1):
            if on_step:
                on_step(
                    Step(
                        number,
                        plan.num_inference_steps,
                        progress.sigma,
                        partial(self.autoencoder.decode, progress.clean),
                    )
                )
        watch.lap("denoise")
        frames = self.autoencoder.decode(progress.latents)
        watch.lap("decode")
        return frames
