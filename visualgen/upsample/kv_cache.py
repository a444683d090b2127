"""One KV cache for all sequences, and the tree attention that reads it.

The cache has an entry for each token. A token's position is already part of its key, so entries may lie in any order.
Each entry belongs to one sequence, and the attention mask keeps sequences apart. The prefix that all prompts share is
held once.
"""

from typing import Any

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from visualgen.upsample.batch import TokenBatch

TREE_ATTENTION = "visualgen_tree"  # its name among transformers' attention implementations
SHARED_PREFIX = -1  # the sequence id of entries that every sequence attends to


class PooledKVCache:
    def __init__(self) -> None:
        self.sequence_ids = np.zeros(0, dtype=int)  # of each entry
        # For each attention layer: [keys and values, KV heads, capacity, head size].
        self._layers: dict[nn.Module, Tensor] = {}
        self._mask = torch.zeros(0)  # of the running pass: [its tokens, entries]
        self._bias: Tensor | None = None  # that mask as SDPA takes it. The first layer makes it for the others

    def __len__(self) -> int:
        return len(self.sequence_ids)

    def forward(self, network: Any, batch: TokenBatch, logit_rows: np.ndarray) -> Tensor:
        """Run the network on a batch, cache all of its tokens, and return the logits of those at `logit_rows`."""
        new_ids = batch.sequence_ids.repeat(batch.lengths)
        mask_on_cached = (self.sequence_ids == new_ids[:, None]) | (self.sequence_ids == SHARED_PREFIX)
        mask_on_new = torch.block_diag(*map(torch.from_numpy, batch.masks()))
        self._mask = torch.cat([torch.from_numpy(mask_on_cached), mask_on_new], dim=1).to(network.device)
        self._bias = None
        self.sequence_ids = np.concatenate([self.sequence_ids, new_ids])

        # To transformers, the whole batch is one long sequence.
        output = network(
            torch.as_tensor(batch.tokens[None], device=network.device),
            position_ids=torch.as_tensor(batch.position_ids[None], device=network.device),
            logits_to_keep=torch.as_tensor(logit_rows, device=network.device),
            use_cache=False,
            pooled_kv_cache=self,
        )
        return output.logits[0]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """Cache one layer's new keys and values, and attend to all of its entries under the mask of this pass."""
        keys, values = self._store(layer, k, v)
        # Query heads that share a KV head go in as more rows, so the cache is read once and never copied.
        group = q.shape[1] // k.shape[1]
        if self._bias is None:
            bias = torch.where(self._mask, 0.0, -torch.inf).to(q.dtype)
            self._bias = repeat(bias, "tokens entries -> (group tokens) entries", group=group)
        q = rearrange(q, "b (kv_heads group) tokens d -> b kv_heads (group tokens) d", group=group)
        out = scaled_dot_product_attention(q, keys, values, self._bias, scale=scale)
        return rearrange(out, "b kv_heads (group tokens) d -> b tokens (kv_heads group) d", group=group).contiguous()

    def trim(self, keep: np.ndarray) -> None:
        """Drop each entry at which `keep` is false. The last entries move into the gaps, so little is copied."""
        size = int(keep.sum())
        gaps = np.flatnonzero(~keep[:size])
        moved = size + np.flatnonzero(keep[size:])
        self.sequence_ids[gaps] = self.sequence_ids[moved]
        self.sequence_ids = self.sequence_ids[:size]
        if len(gaps):
            targets = torch.as_tensor(gaps, device=self._mask.device)
            sources = torch.as_tensor(moved, device=self._mask.device)
            for storage in self._layers.values():
                storage.index_copy_(2, targets, storage.index_select(2, sources))

    def _store(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Write a layer's newest entries, and return all of its keys and values, each [1, KV heads, entries, size]."""
        _, kv_heads, new_tokens, head_size = k.shape
        end = len(self)
        start = end - new_tokens
        storage = self._layers.get(layer)
        if storage is None or storage.shape[2] < end:
            grown = k.new_empty(2, kv_heads, 2 * end, head_size)
            if storage is not None:
                grown[:, :, :start] = storage[:, :, :start]
            storage = grown
            self._layers[layer] = grown
        keys = storage[:1, :, :end]
        values = storage[1:, :, :end]
        keys[:, :, start:] = k
        values[:, :, start:] = v
        return keys, values


def tree_attention(
    layer: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    pooled_kv_cache: PooledKVCache,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend through the cache that `PooledKVCache.forward` passed to the network. transformers calls this."""
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has soft-capping or sinks")
    return pooled_kv_cache.attend(layer, q, k, v, scaling), None


AttentionInterface.register(TREE_ATTENTION, tree_attention)  # only a model that asks for this name gets it
