"""One pool of keys and values for all slots, and the attention that reads it.

A key carries its position within it, so the order of the cells is free. Each cell has an owner, a mask keeps the slots
apart, and the prefix that all prompts share is held once.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from visualgen.upsample.buffers import Batch

ATTENTION = "visualgen_pool"
SHARED = -1  # the owner of cells that every slot sees


class Pool:
    def __init__(self) -> None:
        self.owners = np.zeros(0, dtype=int)
        self._layers: dict[Any, Tensor] = {}  # for each attention module: [keys and values, heads, cells, head size]
        self._visible = torch.zeros(0)
        self._bias: Tensor | None = None

    def forward(self, model: Any, batch: Batch, rows: np.ndarray) -> Tensor:
        """Runs the batch as one sequence, adds its tokens to the pool, and returns the logits at `rows`."""
        owners = batch.slots.repeat(batch.lengths)
        earlier = (self.owners == owners[:, None]) | (self.owners == SHARED)
        new = torch.block_diag(*map(torch.from_numpy, batch.masks()))
        self._visible, self._bias = torch.cat([torch.from_numpy(earlier), new], dim=1).to(model.device), None
        self.owners = np.concatenate([self.owners, owners])
        tokens, positions, wanted = (
            torch.from_numpy(array).to(model.device) for array in (batch.tokens, batch.position_ids, rows)
        )
        output = model(tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=wanted, pool=self)
        return output.logits[0]

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        (_, heads, count, size), groups, end = q.shape, k.shape[1], len(self.owners)
        cells = self._layers.get(layer)
        if cells is None or cells.shape[2] < end:
            grown = k.new_empty(2, groups, 2 * end, size)
            if cells is not None:
                grown[:, :, : end - count] = cells[:, :, : end - count]
            cells = self._layers[layer] = grown
        cells[:1, :, end - count : end], cells[1:, :, end - count : end] = k, v
        if self._bias is None:
            self._bias = torch.where(self._visible, 0.0, -torch.inf).to(q.dtype).repeat(heads // groups, 1)
        # Heads that share their keys go in as more rows, so the pool is read once and never copied.
        folded = q.reshape(1, groups, -1, size)
        out = scaled_dot_product_attention(folded, cells[:1, :, :end], cells[1:, :, :end], self._bias, scale=scale)
        return out.reshape(q.shape).transpose(1, 2).contiguous()

    def trim(self, keep: np.ndarray) -> None:
        """Drops the other cells. The last ones move into the gaps, so little is copied and the pool stays dense."""
        size = int(keep.sum())
        gaps, last = np.flatnonzero(~keep[:size]), size + np.flatnonzero(keep[size:])
        self.owners[gaps] = self.owners[last]
        self.owners = self.owners[:size]
        if len(gaps):
            target, source = (torch.from_numpy(places).to(self._visible.device) for places in (gaps, last))
            for cells in self._layers.values():
                cells.index_copy_(2, target, cells.index_select(2, source))


def pool_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, pool: Pool, scaling: float | None = None, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has soft-capping or sinks")
    return pool.attend(layer, q, k, v, scaling), None


AttentionInterface.register(ATTENTION, pool_attention)  # only a model that asks for this name gets it
