"""One call for every backend and recipe."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from visualgen.attention.select import select_kernel
from visualgen.attention.sparse import Tally, read_context
from visualgen.config import AttentionConfig, SkipSoftmaxAttentionConfig
from visualgen.config.args import load_config
from visualgen.errors import ConfigError
from visualgen.kernels.inputs import check_inputs


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig | Mapping[str, Any],
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    context: Mapping[str, Any] | None = None,
    emulate: bool = False,
) -> Any:
    """softmax(q kᵀ scale) v, with the backend and recipe of `config`: an `attention_config` section.

    Tensors are (batch, heads, tokens, head size); k and v may have fewer heads. `return_lse` adds each
    row's float32 log-sum-exp. `emulate` runs the recipe's arithmetic in plain PyTorch, whatever the
    device. `context` is for sparse methods: `timestep`, `layer`, `grid`, `text_length` and `gates`.
    """
    if not isinstance(config, AttentionConfig):
        config = load_config({"attention_config": config}).attention_config
    check_inputs(q, k, v)
    kernel = select_kernel(config, q.device, max(q.shape[3], v.shape[3]), emulate)
    if kernel.name == "sdpa" and kernel.fallback and not emulate:
        warnings.warn(kernel.fallback, RuntimeWarning, stacklevel=2)
    options: dict[str, Any] = {"attn_mask": attn_mask, "is_causal": is_causal, "scale": scale, "return_lse": return_lse}
    if (sparse := config.sparse_attention_config) is None:
        return kernel.run(q, k, v, **options)
    if isinstance(sparse, SkipSoftmaxAttentionConfig) and sparse.threshold_scale_factor is None:
        raise ConfigError("skip_softmax needs threshold_scale_factor here, as there is no checkpoint to calibrate it")
    return kernel.sparsity(sparse).attend(q, k, v, kernel.run, read_context(context, k), Tally(), **options)
