"""`attend`: one public call for every backend and recipe."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from torch import Tensor

from visualgen.attention.dispatch import Attention, run_kernel
from visualgen.attention.self_test import verified_kernel
from visualgen.attention.sparse import AttentionContext
from visualgen.checkpoint.family import Heads
from visualgen.config import AttentionConfig, SkipSoftmaxAttentionConfig
from visualgen.config.args import load_config
from visualgen.device import probe_device
from visualgen.errors import ConfigError, quote, suggest
from visualgen.execution.kernels import choose_attention
from visualgen.execution.plan import plan_sparsity
from visualgen.kernels.inputs import check_inputs

verified_once = cache(verified_kernel)


def read_context(given: Mapping[str, Any], keys: int) -> AttentionContext:
    """Check a caller's `context` against a call with so many keys."""
    names = [field.name for field in fields(AttentionContext)]
    for name in given:
        if name not in names:
            raise ValueError(f"context has no key {quote(name)}; it takes {', '.join(names)}{suggest(name, names)}")
    context = AttentionContext(**given)
    if context.timestep is not None and not 0 <= context.timestep <= 1:
        raise ValueError(f"context: timestep runs from 1 down to 0 (got {context.timestep})")
    if not 0 <= context.text_length < keys:
        raise ValueError(f"context: text_length must leave some of the {keys} keys (got {context.text_length})")
    media = keys - context.text_length
    if context.grid is not None and (len(context.grid) != 3 or math.prod(context.grid) != media):
        raise ValueError(f"context: grid must be frames, rows and columns of {media} tokens (got {context.grid})")
    return context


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
    """Compute softmax(q kᵀ scale) v, with the backend and recipe of `config`: an `attention_config` section.

    Tensors are (batch, heads, tokens, head size); k and v may have fewer heads. `return_lse` adds each
    row's float32 log-sum-exp. `emulate` runs the recipe's arithmetic in plain PyTorch, whatever the
    device. `context` is for sparse methods: `timestep`, `layer`, `grid`, `text_length` and `gates`.
    """
    if not isinstance(config, AttentionConfig):
        config = load_config({"attention_config": config}).attention_config
    check_inputs(q, k, v)
    head_size = max(q.shape[3], v.shape[3])
    dtype = str(q.dtype).removeprefix("torch.")
    kernel = choose_attention(config, probe_device(q.device), head_size, emulate, dtype=dtype)
    if kernel.implementation == "vendor":
        kernel = verified_once(kernel, Heads(head_size, q.shape[1], k.shape[1]), str(q.device), q.dtype)
    if kernel.name == "sdpa" and kernel.fallback and not emulate:
        warnings.warn(kernel.fallback, RuntimeWarning, stacklevel=2)
    options = {"attn_mask": attn_mask, "is_causal": is_causal, "scale": scale, "return_lse": return_lse}
    sparse = config.sparse_attention_config
    if sparse is None:
        return run_kernel(kernel, q, k, v, **options)
    if isinstance(sparse, SkipSoftmaxAttentionConfig) and sparse.threshold_scale_factor is None:
        raise ConfigError("skip_softmax needs threshold_scale_factor here, as there is no checkpoint to calibrate it")
    attention = Attention(kernel, plan_sparsity(sparse, kernel, dense_layers=frozenset()))
    return attention.attend(read_context(context or {}, k.shape[2]), q, k, v, **options)
