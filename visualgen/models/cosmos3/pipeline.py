"""A loaded Cosmos3 model, which turns a plan into frames."""

import math
from functools import partial

import torch
from torch import Tensor

from visualgen.execution.memory import KEPT_PROMPTS, KEPT_TOKENS
from visualgen.media.compare import psnr
from visualgen.models.cosmos3 import text
from visualgen.models.cosmos3.blocks import KeyValue
from visualgen.models.cosmos3.denoiser import Denoiser
from visualgen.models.cosmos3.sampling import FixedSchedule, Predict, UniPCSchedule, guided, sample
from visualgen.models.cosmos3.weights import load_transformer
from visualgen.models.pipeline import NO_GATES, Pipeline, Setup
from visualgen.models.step import OnStep, Step
from visualgen.models.vae import Autoencoder
from visualgen.parallel.strips import Strips
from visualgen.parallel.tensor import Replicated
from visualgen.request.plan import Plan
from visualgen.request.prompts import cut_warning, vocabulary_warnings
from visualgen.request.receipt import ReceiptJson, Stopwatch


class Cosmos3Pipeline(Pipeline):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.tokenizer = text.load_tokenizer(self.folder / "text_tokenizer")
        self.autoencoder = Autoencoder(self.folder / "vae", self.device, setup.dtype)
        self.transformer = load_transformer(self)
        self.prompts: dict[tuple[int, ...], list[KeyValue]] = {}  # what the reasoner left, the most recent last
        self.warnings += [NO_GATES] * (self.kernels.get("sparse") == "vsa")
        self.finish_loading(self.autoencoder.vae, self.transformer.generator)

    def latent_shape(self, plan: Plan) -> tuple[int, ...]:
        grid = self.checkpoint.latent_grid(plan.num_frames, plan.height, plan.width)
        return 1, self.transformer.config.latent_channel, *grid

    def tokenize(self, plan: Plan, receipt: ReceiptJson) -> dict[str, list[int]]:
        """The prompt's ids, and with guidance the negative prompt's."""
        tokens = {"prompt": text.tokenize(self.tokenizer, plan.prompt_text, plan)}
        if plan.guidance_scale != 1:
            tokens["negative_prompt"] = text.tokenize(self.tokenizer, plan.negative_text, plan)
        for name, found in tokens.items():
            receipt["warnings"] += cut_warning(name, found.dropped, plan.max_sequence_length)
        receipt["prompt"] = {"tokens": len(tokens["prompt"].ids), "understood": None}
        if vocabulary := self.checkpoint.profile.vocabulary:
            understood = text.understood_words(self.tokenizer, tokens["prompt"], vocabulary)
            receipt["prompt"]["understood"] = understood
            receipt["warnings"] += vocabulary_warnings(understood, vocabulary)
        return {name.removesuffix("_prompt"): found.ids for name, found in tokens.items()}

    def forget_prompts(self, coming_tokens: int) -> None:
        """Drop the oldest kept prompts until another fits in the memory that the estimate allows for them."""
        while self.prompts:
            tokens = sum(map(len, self.prompts)) + coming_tokens
            if len(self.prompts) < KEPT_PROMPTS and tokens <= KEPT_TOKENS:
                return
            del self.prompts[next(iter(self.prompts))]

    def reason(self, ids: list[int]) -> list[KeyValue]:
        if (key_values := self.prompts.pop(tuple(ids), None)) is None:
            self.forget_prompts(len(ids))
            self.offload.use("reasoner")
            if policy := self.policies["transformer"]:
                self.keep_inputs_exact(policy.reasoner)
            key_values = self.transformer.reason(
                torch.tensor([ids], device=self.device), Replicated(self.setup.mesh.tp)
            )
        self.prompts[tuple(ids)] = key_values
        return key_values

    def predictor(self, denoiser: Denoiser, plan: Plan, receipt: ReceiptJson) -> Predict:
        cfg, branches = self.setup.mesh.cfg, dict[str, Predict]()
        if cfg.size > 1 and plan.guidance_scale == 1:
            receipt["warnings"].append("half of the ranks were idle, as cfg_size is 2 and guidance_scale is 1.0")
        for branch, ids in list(self.tokenize(plan, receipt).items())[cfg.index :: cfg.size]:
            conditioning = self.transformer.condition(
                self.reason(ids), [len(ids)], self.latent_shape(plan), plan.frame_rate
            )
            branches[branch] = partial(denoiser.predict, branch, conditioning)
        return guided(branches, plan, cfg)

    def encode_anchor(self, plan: Plan, receipt: ReceiptJson) -> Tensor:
        if plan.image is None:
            batch, channels, _, height, width = self.latent_shape(plan)
            return torch.empty(batch, channels, 0, height, width, device=self.device)
        self.offload.use("vae")
        frame = torch.tensor(plan.image.pixels)[None]
        anchor = self.autoencoder.encode(frame)
        least = self.checkpoint.profile.least_round_trip_psnr
        if least and (kept := psnr(frame, self.autoencoder.decode(anchor))) < least:
            receipt["warnings"].append(
                f"the model's VAE reproduces this image poorly ({kept:.0f} dB, under {least:.0f}), "
                "so the clip may not resemble it"
            )
        return anchor

    def decode(self, latents: Tensor, receipt: ReceiptJson) -> Tensor:
        """The finished frames, on the ranks that decode. The others get an empty tensor."""
        mesh = self.setup.mesh
        if mesh.vae is None:
            return torch.empty(0)
        self.offload.use("vae")
        if mesh.vae.size == 1:
            return self.autoencoder.decode(latents, receipt)
        return self.autoencoder.decode_split(latents, Strips(mesh.vae, mesh.config.parallel_vae_split_dim, latents))

    def preview(self, latents: Tensor) -> Tensor:
        """Decoded by the rank that wants it, alone."""
        self.offload.use("vae")
        return self.autoencoder.decode(latents)

    @torch.no_grad()
    def generate(self, plan: Plan, receipt: ReceiptJson, on_step: OnStep | None = None) -> Tensor:
        watch, denoiser = Stopwatch(receipt, self.clock), Denoiser(self, self.transformer, plan)
        predict = self.predictor(denoiser, plan, receipt)
        self.setup.mesh.sent.clear()  # a kept prompt sends nothing, and a receipt must not depend on that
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
            denoiser.denoising.step = number
            if on_step:
                on_step(Step(number, plan.num_inference_steps, progress.sigma, partial(self.preview, progress.clean)))
        watch.lap("denoise")
        denoiser.denoising.report(receipt, math.prod(denoiser.grid) + receipt["prompt"]["tokens"])
        denoiser.denoising.caches.clear()  # the decoder needs their memory
        frames = self.decode(progress.latents, receipt)
        watch.lap("decode")
        return frames
