"""The state of each slot, and the dense batch that one forward pass reads, after TensorRT-LLM's explicit draft tokens.

N is the number of paths, L the drafts in each, T = N * L + 1 the largest tree, and W = ceil(T / 32).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from visualgen.upsample.drafts import Path
from visualgen.upsample.tree import merge_paths, pack_mask, unpack_mask

PAD = -1  # fills short paths, and equals no token


@dataclass(frozen=True)
class Batch:
    """C context requests, which read their prompts, and then G generation requests, which check their trees."""

    slots: np.ndarray  # [C + G]
    lengths: np.ndarray  # [C + G] tokens of each
    inverse_temperatures: np.ndarray  # [C + G], infinite for greedy
    draws: np.ndarray  # [C + G, L + 1]
    tokens: np.ndarray  # [sum of lengths]
    position_ids: np.ndarray  # [sum of lengths]
    generation_lengths: np.ndarray  # [G]
    position_offsets: np.ndarray  # [G, largest generation length]
    packed_masks: np.ndarray  # [sum of generation lengths, W]
    draft_tokens: np.ndarray  # [G, N, L + 1]
    draft_indices: np.ndarray  # [G, N, L + 1]
    draft_probs: np.ndarray  # [G, N, L]

    @property
    def contexts(self) -> int:
        return len(self.slots) - len(self.generation_lengths)

    def masks(self) -> list[np.ndarray]:
        """For each request, which of its new tokens see which."""
        causal = [np.tri(length, dtype=bool) for length in self.lengths[: self.contexts]]
        rows = np.split(self.packed_masks, self.generation_lengths.cumsum())[:-1]
        return causal + [unpack_mask(packed) for packed in rows]


class SlotBuffers:
    """Allocated once. A request keeps its slot from its first step to its last."""

    def __init__(self, slots: int, paths: int, depth: int) -> None:
        size = paths * depth + 1
        self.draft_tokens = np.full((slots, paths, depth + 1), PAD)  # column 0 is the root: the last true token
        self.draft_indices = np.zeros((slots, paths, depth + 1), dtype=int)
        self.draft_probs = np.full((slots, paths, depth), -np.inf)  # log q of each draft, given its parent
        self.generation_lengths = np.zeros(slots, dtype=int)
        self.packed_masks = np.zeros((slots, size, math.ceil(size / 32)), dtype=np.int32)
        self.flat_tokens = np.zeros((slots, size), dtype=int)
        self.position_offsets = np.zeros((slots, size), dtype=int)
        self.position_ids_base = np.zeros(slots, dtype=int)  # the position of the slot's first new token
        self.inverse_temperatures = np.full(slots, np.inf)
        self.draws = np.zeros((slots, depth + 1))  # uniform: one for each depth, which all paths share

    def set_drafts(self, slot: int, root: int, paths: Sequence[Path]) -> None:
        rows = [[root, *(token for token, _ in path)] for path in paths] or [[root]]
        tree = merge_paths(rows)
        self.draft_tokens[slot], self.draft_indices[slot], self.draft_probs[slot] = PAD, 0, -np.inf
        for number, (row, places) in enumerate(zip(rows, tree.indices, strict=True)):
            self.draft_tokens[slot, number, : len(row)] = row
            self.draft_indices[slot, number, : len(row)] = places
        for number, path in enumerate(paths):
            self.draft_probs[slot, number, : len(path)] = [math.log(chance) for _, chance in path]
        length = self.generation_lengths[slot] = len(tree.tokens)
        self.flat_tokens[slot, :length] = tree.tokens
        self.position_offsets[slot] = 0
        self.position_offsets[slot, :length] = tree.offsets
        self.packed_masks[slot, :length] = pack_mask(tree.mask, self.packed_masks.shape[2])

    def pack(self, contexts: Mapping[int, Sequence[int]], generating: Sequence[int]) -> Batch:
        """`contexts` gives the prompt of each slot that starts now. Slots may come in any order."""
        slots, trees = np.array([*contexts, *generating], dtype=int), np.array(generating, dtype=int)
        sizes = self.generation_lengths[trees]
        lengths = np.array([*map(len, contexts.values()), *sizes], dtype=int)
        used = np.arange(self.flat_tokens.shape[1]) < sizes[:, None]
        offsets = [*(np.arange(len(prompt)) for prompt in contexts.values()), self.position_offsets[trees][used]]
        return Batch(
            slots=slots,
            lengths=lengths,
            inverse_temperatures=self.inverse_temperatures[slots],
            draws=self.draws[slots],
            tokens=np.concatenate([*map(np.array, contexts.values()), self.flat_tokens[trees][used]]),
            position_ids=self.position_ids_base[slots].repeat(lengths) + np.concatenate(offsets),
            generation_lengths=sizes,
            position_offsets=self.position_offsets[trees, : sizes.max(initial=0)],
            packed_masks=self.packed_masks[trees][used],
            draft_tokens=self.draft_tokens[trees],
            draft_indices=self.draft_indices[trees],
            draft_probs=self.draft_probs[trees],
        )
