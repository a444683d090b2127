"""The generator as one request calls it: through the request's caches and attention, on this rank's tokens."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from visualgen.attention.route import routed, routed_in_graph, routed_to
from visualgen.attention.sparse import Context
from visualgen.models.cosmos3.transformer import Conditioning, Cosmos3Transformer
from visualgen.models.denoising import Denoising
from visualgen.models.pipeline import Pipeline
from visualgen.optimize.caches import State
from visualgen.parallel.sequence import Sequence
from visualgen.parallel.tensor import WHOLE, Replicated, SendingEarly, TokenSharded, Whole
from visualgen.request.plan import Plan

routed_outside_graph = torch.compiler.disable(routed)


class Denoiser:
    def __init__(self, pipeline: Pipeline, model: Cosmos3Transformer, plan: Plan) -> None:
        mesh, self.model, self.offload = pipeline.setup.mesh, model, pipeline.offload
        self.grid = pipeline.checkpoint.token_grid(plan.num_frames, plan.height, plan.width)
        self.clean_frames, self.sequence = int(plan.image is not None), Sequence(mesh, math.prod(self.grid))
        self.timescale = pipeline.checkpoint.files.scheduler.get("num_train_timesteps", 1000)
        self.own, self.whole = self.sequence.own, self.sequence.whole
        self.split: Whole = WHOLE
        if mesh.config.tp_layout == "token_sharded":
            self.split = sharded = TokenSharded(mesh.tp, math.prod(self.grid))
            self.own, self.whole = sharded.own, sharded.before
        elif mesh.config.async_ulysses:
            self.split = SendingEarly(mesh.tp, self.sequence)
        elif mesh.config.tp_size > 1:
            self.split = Replicated(mesh.tp)
        # A node of a graph takes only tensors, and async_ulysses hands attention transfers that are under way.
        in_graph = pipeline.setup.compiled and not mesh.config.async_ulysses
        self.attend = routed_in_graph if in_graph else routed_outside_graph
        self.denoising = Denoising(pipeline, plan, self.whole)

    def run_block(self, timestep: float, index: int, others: Any, x: Tensor, no_text: Tensor | None) -> State:
        rope, text = others[0], others[1][index]
        context = Context(timestep / self.timescale, index, self.grid, text[0].shape[2])
        attention = partial(self.denoising.attend, context)
        with routed_to(lambda q, k, v, mask, text: self.sequence.attend(attention, q, k, v, *text)):
            return self.model.generator[index](x, rope, text, None, self.attend, self.split), None

    def predict(self, branch: str, conditioning: Conditioning, latents: Tensor, timestep: float) -> Tensor:
        model, denoising = self.model, self.denoising
        time = model.embed_time(latents.new_tensor([timestep]))

        def compute() -> Tensor:
            self.offload.use("generator")
            x = self.own(model.embed_latents(latents, time, self.clean_frames))
            others = tuple(map(self.sequence.own, conditioning.rope)), conditioning.text
            x, _ = denoising.through(range(len(model.generator)), partial(self.run_block, timestep), (x, None), others)
            return model.to_velocity(self.whole(model.project(x)), latents.shape, self.clean_frames)

        cache = denoising.enter("transformer", branch, denoising.steps)
        return cache.call(denoising.step, lambda: time, compute)
