"""One request's way through the denoisers: its caches, its sparse attention, and the account of what they skipped."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from visualgen.attention.sparse import Context, Tally
from visualgen.config import CacheDiTConfig, SkipSoftmaxAttentionConfig, TeaCacheConfig
from visualgen.execution.rules import teacache_coefficients
from visualgen.kernels.dense import SLOW_REFERENCE, dense_attention, flash_gives_lse
from visualgen.models.pipeline import Pipeline
from visualgen.optimize.caches import Cache, State, TeaCache
from visualgen.request.cache_notes import cache_warnings, forced_steps
from visualgen.request.plan import Plan
from visualgen.request.receipt import ReceiptJson

Block = Callable[[int, Any, Tensor, Tensor | None], State]  # a layer's index, the call's other tensors, and the state
LOW_NOISE_EXPERT = {"max_warmup_steps": 2, "max_cached_steps": 20}  # as upstream


class Denoising:
    """`whole` gathers the tokens that other ranks hold."""

    def __init__(self, pipeline: Pipeline, plan: Plan, whole: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        self.pipeline, self.args, self.whole = pipeline, pipeline.setup.args, whole
        self.steps, self.shares = plan.num_inference_steps, set[int]()  # all, and those of each denoiser
        self.tally, self.caches = Tally(watch=pipeline.watch), dict[tuple[str, str], Cache]()
        self.blocks_run = Counter[tuple[str, int]]()  # by branch and step
        self.step = 0
        self.ran_reference = False  # dense attention, for want of a kernel that gives the log-sum-exp
        # Of the call that is under way.
        self.denoiser, self.branch, self.cache, self.exact = "transformer", "prompt", Cache(), False

    def make_cache(self, steps: int) -> Cache:
        config, checkpoint = self.args.cache_config, self.pipeline.checkpoint
        if self.pipeline.make_cache:
            return self.pipeline.make_cache(self.denoiser)
        if isinstance(config, TeaCacheConfig):
            published = "teacache_thresh" not in config.model_fields_set and not config.coefficients
            threshold = (published and checkpoint.teacache_threshold) or config.teacache_thresh
            forced = forced_steps(config, self.steps)
            return TeaCache(teacache_coefficients(config, checkpoint, self.denoiser), threshold, forced)
        if isinstance(config, CacheDiTConfig):
            from visualgen.optimize.cache_dit import CacheDiT  # its package is an extra

            update = {} if self.denoiser == "transformer" else LOW_NOISE_EXPERT
            return CacheDiT(config.model_copy(update=update), steps, self.whole)
        return Cache()

    def enter(self, denoiser: str, branch: str, steps: int) -> Cache:
        """Begin a call. `steps` is how many of the request's steps this denoiser takes."""
        self.denoiser, self.branch = denoiser, branch
        if (denoiser, branch) not in self.caches:
            self.caches[denoiser, branch] = self.make_cache(steps)
            self.shares.add(steps)
        self.cache, self.blocks_run[branch, self.step] = self.caches[denoiser, branch], 0
        if policy := self.pipeline.policies[denoiser]:
            self.exact = policy.exact(self.step, self.steps)
            self.pipeline.keep_inputs_exact(self.exact)
        return self.cache

    def attend(self, context: Context, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if sparsity := self.pipeline.sparsity[self.denoiser]:
            return sparsity.attend(q, k, v, self.pipeline.attention, context, self.tally, **options)
        if options.get("return_lse") and self.pipeline.attention is dense_attention and not flash_gives_lse(q, k, v):
            self.ran_reference = True
        return self.pipeline.attention(q, k, v, **options)

    def run_block(self, block: Block, index: int, others: Any, media: Tensor, text: Tensor | None) -> State:
        self.blocks_run[self.branch, self.step] += 1
        with ExitStack() as marks:
            if self.args.enable_layerwise_nvtx_marker:
                marks.enter_context(torch.profiler.record_function(label := f"{self.denoiser}.{index}"))
                if media.is_cuda:
                    marks.enter_context(torch.cuda.nvtx.range(label))
            return block(index, others, media, text)

    def through(self, layers: range, block: Block, state: State, others: Any) -> State:
        """One list of blocks. `others` must hold every other tensor that they read, as a CUDA graph copies them in."""

        def run(state: State, others: Any) -> State:
            return self.cache.through(str(layers), [partial(self.run_block, block, i, others) for i in layers], state)

        if not self.pipeline.graphs:
            return run(state, others)
        count = self.blocks_run[self.branch, self.step] + len(layers)
        state = self.pipeline.graphs.run((self.denoiser, layers, self.exact), run, state, others)
        self.blocks_run[self.branch, self.step] = count
        return state

    def find_warnings(self, keys: int, skipped_blocks: int) -> Iterator[str]:
        if self.args.cache_config:
            yield from cache_warnings(self.args.cache_config, self.steps, self.shares, bool(skipped_blocks))
        for config in (sparsity.config for sparsity in self.pipeline.sparsity.values() if sparsity):
            if isinstance(config, SkipSoftmaxAttentionConfig) and (config.threshold_scale_factor or 0) >= keys:
                yield f"threshold_scale_factor is at least the {keys} keys, so even the heaviest tiles can be dropped"
        if self.ran_reference:
            yield f"ring_size and attn2d_size need each row's log-sum-exp: {SLOW_REFERENCE}"
        if self.pipeline.graphs and self.pipeline.graphs.failure:
            yield self.pipeline.graphs.failure

    def report(self, receipt: ReceiptJson, keys: int) -> None:
        """Every rank must call it."""
        mesh, layers = self.pipeline.setup.mesh, sum(self.pipeline.checkpoint.layers)
        runs, skipped, pairs = zip(
            *mesh.from_all((self.blocks_run, int(self.tally.skipped), self.tally.pairs)), strict=True
        )
        calls = {call: count for rank in runs for call, count in rank.items()}
        steps: dict[str, list[int]] = {branch: [] for branch, _ in calls}
        for branch, step in (call for call, count in calls.items() if count < layers):
            steps[branch].append(step + 1)
        blocks = sum(layers - count for count in calls.values())
        receipt["skipped"] = {
            "attention": round(sum(skipped) / max(sum(pairs), 1), 4),
            "steps": steps,
            "blocks": blocks,
            "of_blocks": layers * len(calls),
        }
        receipt["warnings"] += dict.fromkeys(self.find_warnings(keys, blocks))
