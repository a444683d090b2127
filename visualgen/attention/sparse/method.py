"""A `sparse_attention_config` at work: when it applies, and what it has skipped."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from visualgen.attention.context import Context
from visualgen.attention.sparse.layout import Sizes, Sparse
from visualgen.attention.sparse.skip_softmax import skip_softmax
from visualgen.attention.sparse.sol import sol
from visualgen.attention.sparse.vsa import vsa
from visualgen.config.attention import (
    SkipSoftmaxAttentionConfig,
    SolAttentionConfig,
    SparseConfig,
    VideoSparseAttentionConfig,
)
from visualgen.kernels.blocks import Blocks


@dataclass
class Tally:
    """Pairs of a media query and a media key, over one request. Dense calls count too."""

    pairs: int = 0
    skipped: Tensor | int = 0  # stays on the device, so that no call waits for it
    watch: Callable[[Context, Sparse], object] | None = None


@dataclass(frozen=True)
class Sparsity:
    config: SparseConfig  # for skip_softmax, with the checkpoint's calibration filled in
    in_blocks: Callable[..., Any]  # a kernel that takes `blocks`
    sizes: Sizes = field(default_factory=Sizes)
    dense_layers: frozenset[int] = frozenset()

    def applies(self, context: Context, masked: bool) -> bool:
        config = self.config
        if isinstance(config, VideoSparseAttentionConfig):
            if masked:
                raise ValueError("vsa attention takes no mask and cannot be causal, as it reorders the tokens")
            return True
        cutoff = config.disabled_until_timestep
        if cutoff == 0 or (cutoff and context.timestep is not None and context.timestep >= cutoff):
            return False
        if isinstance(config, SolAttentionConfig):  # a block's mean would let its masked keys back in
            return not masked and context.layer not in (config.dense_layers or ())
        return (config.threshold_scale_factor or 0) > 0 and context.layer not in self.dense_layers

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dense: Callable[..., Any], context: Context, tally: Tally, **options: Any
    ) -> Any:
        """With the options of `dense`, which answers wherever the method does not apply."""
        queries, keys = q.shape[2] - context.text_queries(q, k), k.shape[2] - context.text_length
        pairs = q.shape[0] * q.shape[1] * queries * keys
        tally.pairs += pairs
        if not (
            pairs and self.applies(context, options.get("attn_mask") is not None or bool(options.get("is_causal")))
        ):
            return dense(q, k, v, **options)

        def run(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
            return self.in_blocks(q, k, v, **options | {"return_lse": True, "blocks": blocks})

        config, scale = self.config, q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
        if isinstance(config, SkipSoftmaxAttentionConfig):
            result = skip_softmax(q, k, v, run, context, config.threshold_scale_factor or 0, self.sizes.tile)
        elif isinstance(config, SolAttentionConfig):
            result = sol(q, k, v, run, scale, context, config, self.sizes.block)
        else:
            result = vsa(q, k, v, run, scale, context, config.vsa_sparsity, self.sizes.cube)
        tally.skipped += pairs - result.kept_pairs()
        if tally.watch:
            tally.watch(context, result)
        return (result.out, result.lse) if options.get("return_lse") else result.out
