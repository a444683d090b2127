"""One request inside a stock pipeline. The pipeline's calls to its denoisers, and theirs to their blocks, come here."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from visualgen.attention.route import routed_to
from visualgen.attention.sparse import Context
from visualgen.config import TeaCacheConfig
from visualgen.errors import GenerationError, RequestError
from visualgen.models.denoising import Denoising
from visualgen.models.pipeline import Pipeline
from visualgen.models.step import OnStep, Step, refuse_nan
from visualgen.models.stock.wrappers import Stack
from visualgen.optimize.caches import State
from visualgen.request.plan import Plan
from visualgen.request.receipt import Stopwatch

STAGES = ("read_prompt", "encode_image", "denoise", "decode")


class Enough(Exception):
    """Ends a call to a denoiser early."""


class Request:
    def __init__(self, pipeline: Pipeline, stock: Any, plan: Plan, watch: Stopwatch, on_step: OnStep | None) -> None:
        self.stock, self.checkpoint, self.watch, self.on_step = stock, pipeline.checkpoint, watch, on_step
        self.grid = self.checkpoint.token_grid(plan.num_frames, plan.height, plan.width)
        self.denoising, self.calls_in_step, self.keys = Denoising(pipeline, plan), 0, 0

    def finished(self, stage: str) -> None:
        """A stock pipeline does not say when a stage ends, so the start of any later one does."""
        for name in STAGES[: STAGES.index(stage) + 1]:
            if name not in self.watch.seconds:
                self.watch.lap(name)

    def timestep(self) -> float:
        return float(self.stock.current_timestep) / self.stock.scheduler.config.num_train_timesteps

    def count_steps(self, denoiser: str) -> int:
        scheduler, boundary = self.stock.scheduler, self.stock.config.get("boundary_ratio") or 0
        early = int((scheduler.timesteps >= boundary * scheduler.config.num_train_timesteps).sum())
        return early if denoiser == "transformer" else self.denoising.steps - early

    def embed_time(self, model: nn.Module, forward: Callable[[], Any]) -> Tensor:
        """Runs the denoiser only as far as its time embedding."""
        modules, parts = dict(model.named_modules()), list[Tensor]()
        family, cache = self.checkpoint.family, self.denoising.args.cache_config
        retained = isinstance(cache, TeaCacheConfig) and cache.use_ret_steps and family.retained_time_embedding
        sources = [modules[name] for name in retained or family.time_embedding if name in modules]

        def keep(module: nn.Module, inputs: object, out: Tensor) -> None:
            parts.append(out)
            if len(parts) == len(sources):
                raise Enough

        with ExitStack() as hooks, suppress(Enough):
            for source in sources:
                hooks.enter_context(source.register_forward_hook(keep))
            forward()
        return sum(parts[1:], parts[0])

    def call(
        self, name: str, model: nn.Module, forward: Callable[..., Any], arguments: dict[str, Any]
    ) -> tuple[Tensor]:
        self.finished("encode_image")
        branch, self.calls_in_step = "negative" if self.calls_in_step else "prompt", self.calls_in_step + 1
        cache, run = self.denoising.enter(name, branch, self.count_steps(name)), partial(forward, **arguments)
        embed = partial(self.embed_time, model, run)
        return (cache.call(self.denoising.step, embed, lambda: run()[0]),)

    def run_block(
        self, stack: Stack, timestep: float, index: int, others: Any, media: Tensor, text: Tensor | None
    ) -> State:
        (fixed_text, args, kwargs), answered = others, list[bool]()

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gates: list[Tensor]) -> Tensor:
            coarse, fine, *_ = (*(gate.unflatten(2, (q.shape[1], -1)).transpose(1, 2) for gate in gates), None, None)
            text_length, self.keys = 0 if text is None else text.shape[1], k.shape[2]
            context = Context(timestep, index, self.grid, text_length, None if coarse is None else (coarse, fine))
            answered.append(True)
            return self.denoising.attend(context, q, k, v, attn_mask=mask)

        with routed_to(attend):
            out = stack.blocks[index - stack.layers.start](media, fixed_text if text is None else text, *args, **kwargs)
        if not answered:
            raise GenerationError(
                "diffusers did not call SDPA, so our attention did not run: unset DIFFUSERS_ATTN_BACKEND"
            )
        return (out, None) if text is None else (out[1], out[0])

    def through(self, stack: Stack, media: Tensor, text: Tensor, args: Any, kwargs: Any) -> Any:
        joint, block = self.checkpoint.family.joint, partial(self.run_block, stack, self.timestep())
        state, others = (media, text if joint else None), (None if joint else text, args, kwargs)
        state = self.denoising.through(stack.layers, block, state, others)
        return state[::-1] if joint else state[0]

    def no_preview(self) -> NoReturn:
        raise RequestError(f"preview() is not built for {self.checkpoint.family.name}, only for Cosmos3")

    def end_step(self, stock: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        total = self.denoising.steps
        refuse_nan(tensors["latents"], index + 1, total)
        if self.on_step:
            self.on_step(Step(index + 1, total, float(stock.scheduler.sigmas[index]), self.no_preview))
        self.denoising.step, self.calls_in_step = index + 1, 0
        if index + 1 == total:
            self.finished("denoise")
        return {}
