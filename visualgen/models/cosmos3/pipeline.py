"""A loaded Cosmos3 model. It turns a request into branches and segments, samples them, and decodes the result."""

from functools import partial

import torch
from torch import Tensor

from visualgen.execution.memory import KEPT_PROMPTS, KEPT_TOKENS
from visualgen.execution.plan import ExecutionPlan
from visualgen.media.compare import psnr
from visualgen.models.cosmos3.sampling import Branch, denoise, owner_of
from visualgen.models.cosmos3.segments import Segment, token_counts, video_segment
from visualgen.models.cosmos3.text import load_tokenizer, tokenize, understood_words
from visualgen.models.cosmos3.transformer import KeyValue
from visualgen.models.cosmos3.weights import load_transformer
from visualgen.models.outputs import Outputs
from visualgen.models.pipeline import Pipeline
from visualgen.models.state import RequestState
from visualgen.models.tiles import Strips
from visualgen.parallel.mesh import Mesh
from visualgen.request.prompts import cut_warning, vocabulary_warnings
from visualgen.request.receipt import PromptRecord


class Cosmos3Pipeline(Pipeline):
    def __init__(self, execution: ExecutionPlan, mesh: Mesh | None = None) -> None:
        super().__init__(execution, mesh)
        self.tokenizer = load_tokenizer(self.folder / "text_tokenizer")
        self.autoencoder = self.load_autoencoder()
        self.transformer = load_transformer(self)
        self.kept_prompts: dict[tuple[int, ...], list[KeyValue]] = {}  # by token ids, the most recently used last
        self.finish_loading(self.autoencoder.vae, self.transformer.generator)
        weights = execution.denoisers["transformer"].weights
        if weights and not weights.policy and not execution.compiled:  # the compiler joins steps in its own way
            for block in self.transformer.generator:
                block.fuse_rounding(sharded_tokens=self.mesh.tp.size > 1)  # type: ignore[operator]

    @torch.no_grad()
    def generate(self, request: RequestState) -> Outputs:
        """Read the prompt, encode any image, denoise and decode."""
        branches = self.make_branches(request)
        self.mesh.sent.clear()  # a kept prompt sends nothing, and a receipt must not depend on that
        request.stopwatch.lap("read_prompt")

        targets = [self.make_video_segment(request)]
        request.stopwatch.lap("encode_image")

        for result in denoise(self.transformer, targets, branches, request):
            request.end_step(result.sigma, preview=partial(self.preview, result.estimates[0]))
        assert request.prompt
        request.end_denoising(keys=request.prompt.tokens + sum(token_counts(targets, self.transformer.config)))

        latents = result.segments[0].latents
        if request.observer.on_latents:
            request.observer.on_latents(latents, request.stopwatch.seconds)
        video = self.decode(latents, request)
        request.stopwatch.lap("decode")
        return Outputs(video)

    def make_branches(self, request: RequestState) -> list[Branch]:
        """Make the prompt's branch and, with guidance, the negative prompt's. Each rank reads only its own."""
        plan = request.plan
        ranks = self.mesh.cfg
        is_guided = plan.guidance_scale != 1
        if ranks.size > 1 and not is_guided:
            request.warnings.append("half of the ranks were idle, as cfg_size is 2 and guidance_scale is 1.0")

        prompt_ids = self.tokenize("prompt", plan.prompt_text, request)
        negative_ids = self.tokenize("negative_prompt", plan.negative_text, request) if is_guided else None
        self.describe_prompt(prompt_ids, request)

        def read_if_own(ids: list[int], branch_index: int) -> list[KeyValue] | None:
            return self.read_prompt(ids, request) if owner_of(branch_index, ranks) == ranks.index else None

        branches = [Branch("prompt", read_if_own(prompt_ids, 0))]
        if negative_ids:
            text = read_if_own(negative_ids, 1)
            branches.append(Branch("negative", text, scale=plan.guidance_scale, interval=plan.guidance_interval))
        return branches

    def tokenize(self, field: str, text: str, request: RequestState) -> list[int]:
        """Return a text's token ids, and warn if it had to be cut. `field` is its name in the request."""
        tokens = tokenize(self.tokenizer, text, request.plan)
        request.warnings += cut_warning(field, tokens.dropped, request.plan.max_sequence_length)
        return tokens.ids

    def describe_prompt(self, ids: list[int], request: RequestState) -> None:
        """Note the prompt's length and, for a model with a small vocabulary, the words that it understood."""
        vocabulary = self.checkpoint.profile.vocabulary
        understood = None
        if vocabulary:
            understood = understood_words(self.tokenizer, ids, vocabulary)
            request.warnings += vocabulary_warnings(understood, vocabulary)
        request.prompt = PromptRecord(tokens=len(ids), understood=understood)

    def read_prompt(self, ids: list[int], request: RequestState) -> list[KeyValue]:
        """Run the reasoner on a prompt, unless its result is still kept from an earlier request."""
        text = self.kept_prompts.pop(tuple(ids), None)
        if text is None:
            self.make_room_for_prompt(len(ids))
            self.offload.use("reasoner")
            weights = request.execution.denoisers["transformer"].weights
            if weights and weights.policy:
                request.keep_inputs_exact(weights.policy.reasoner)
            text = self.transformer.read_prompt(torch.tensor([ids], device=self.device), self.mesh.tp)
        self.kept_prompts[tuple(ids)] = text
        return text

    def make_room_for_prompt(self, length: int) -> None:
        """Drop the oldest kept prompts until another fits in the memory that the estimate allows for them."""
        while self.kept_prompts:
            tokens = sum(len(ids) for ids in self.kept_prompts) + length
            if len(self.kept_prompts) < KEPT_PROMPTS and tokens <= KEPT_TOKENS:
                return
            oldest = next(iter(self.kept_prompts))
            del self.kept_prompts[oldest]

    def forget_prompts(self) -> None:
        """Drop every kept prompt, so that a benchmark times the reasoner too."""
        self.kept_prompts.clear()

    def make_video_segment(self, request: RequestState) -> Segment:
        """Describe the video that is to be made. An input image becomes its first frame, which is clean."""
        plan = request.plan
        grid = self.checkpoint.latent_grid(plan.num_frames, plan.height, plan.width)
        channels = self.transformer.config.latent_channel
        latents = torch.zeros(1, channels, *grid, dtype=torch.float32, device=self.device)
        if plan.image is None:
            return video_segment(latents, plan.frame_rate)
        latents[:, :, :1] = self.encode_image(torch.tensor(plan.image.pixels), request)
        return video_segment(latents, plan.frame_rate, clean_frames=1)

    def encode_image(self, pixels: Tensor, request: RequestState) -> Tensor:
        """Encode (height, width, 3) pixels as one latent frame, and warn if a small VAE cannot hold them."""
        self.offload.use("vae")
        latents = self.autoencoder.encode(pixels[None])
        least = self.checkpoint.profile.least_round_trip_psnr
        if least:
            round_trip = psnr(pixels[None], self.autoencoder.decode(latents))
            if round_trip < least:
                request.warnings.append(
                    f"the model's VAE reproduces this image poorly ({round_trip:.0f} dB, under {least:.0f}), "
                    "so the clip may not resemble it"
                )
        return latents

    def decode(self, latents: Tensor, request: RequestState) -> Tensor:
        """Decode the finished latents on the ranks that hold a part in that. The others get an empty tensor."""
        ranks = self.mesh.vae
        if ranks is None:
            return torch.empty(0)
        self.offload.use("vae")
        if ranks.size == 1:
            return self.autoencoder.decode(latents, on_tiles=request.note_tiles)
        return self.autoencoder.decode_split(latents, Strips(ranks, self.mesh.config.parallel_vae_split_dim, latents))

    def preview(self, latents: Tensor) -> Tensor:
        """Decode an estimate on this rank alone."""
        self.offload.use("vae")
        return self.autoencoder.decode(latents)
