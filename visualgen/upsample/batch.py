"""The sequences that are being decoded, their trees of drafts, and the batch that packs them for one forward pass.

A draft is a guess at a later token. A sequence may have several paths of drafts, and paths that start alike share their
nodes, so they form a tree. Its root is the last accepted token, which the model has not yet read.

The layout is that of TensorRT-LLM's explicit draft tokens. In the shapes below, N is the most paths in a tree, L the
most drafts in a path, and W = ceil((N * L + 1) / 32) the words in a row of a packed mask.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

PAD = -1  # fills short paths, and equals no token
NO_PARENT = -1


@dataclass(frozen=True, eq=False)
class DecodeRequest:
    prompt: Sequence[int]
    max_tokens: int
    is_finished: Callable[[list[int]], bool] = lambda output: False  # asked after each token
    temperature: float = 0.0
    seed: int | Sequence[int] = 0
    source: Sequence[int] = ()  # what the output is likely to repeat: a hint for the drafter alone
    banned: Sequence[int] = ()  # tokens that it may not write


@dataclass(eq=False)
class DecodeSequence:
    """A request, and how far the decoder has come with it."""

    id: int
    request: DecodeRequest
    # A uniform random number for each output token, so that a seed gives one text whatever is drafted or batched.
    draws: np.ndarray
    num_cached: int = 0  # its tokens whose keys and values are in the KV cache
    output: list[int] = field(default_factory=list)
    finished: bool = False

    @property
    def inverse_temperature(self) -> float:
        return 1 / self.request.temperature if self.request.temperature else math.inf

    @property
    def uncached_prompt(self) -> Sequence[int]:
        return self.request.prompt[self.num_cached :]

    def extend(self, tokens: Sequence[int]) -> int:
        """Add tokens to the output until it is finished, and return how many were added."""
        for count, token in enumerate(tokens, start=1):
            self.output.append(token)
            if len(self.output) == self.request.max_tokens or self.request.is_finished(self.output):
                self.finished = True
                return count
        return len(tokens)


class Draft(NamedTuple):
    token: int
    probability: float  # of being accepted, if the drafts before it are


DraftPath = Sequence[Draft]


@dataclass(frozen=True)
class TokenTree:
    """One sequence's root and drafts. A node is an index into `tokens`."""

    tokens: list[int]  # the root, then path 0, then what is new in path 1, and so on
    depths: np.ndarray  # [nodes]
    packed_mask: np.ndarray  # [nodes, W] bit j of row i: node j is node i or its ancestor
    draft_tokens: np.ndarray  # [N, L + 1] each path's tokens, from the root on, padded with PAD
    draft_indices: np.ndarray  # [N, L + 1] each path's nodes, padded with 0
    draft_probs: np.ndarray  # [N, L] the logarithm of each draft's probability


def build_tree(root: int, paths: Sequence[DraftPath], max_paths: int, max_depth: int) -> TokenTree:
    """Merge paths of drafts into a tree. Two paths share a node only if they agree on all tokens up to it."""
    draft_tokens = np.full((max_paths, max_depth + 1), PAD)
    draft_tokens[: max(len(paths), 1), 0] = root  # without drafts, the root alone is path 0
    draft_indices = np.zeros((max_paths, max_depth + 1), dtype=int)
    draft_probs = np.full((max_paths, max_depth), -np.inf)

    nodes = {(NO_PARENT, root): 0}  # (parent, token) -> node
    for row, path in enumerate(paths):
        node = 0
        for depth, draft in enumerate(path, start=1):
            node = nodes.setdefault((node, draft.token), len(nodes))
            draft_tokens[row, depth] = draft.token
            draft_indices[row, depth] = node
            draft_probs[row, depth - 1] = math.log(draft.probability)

    mask = np.eye(len(nodes), dtype=bool)
    for (parent, _), node in nodes.items():
        if parent != NO_PARENT:
            mask[node] |= mask[parent]
    return TokenTree(
        tokens=[token for _, token in nodes],
        depths=mask.sum(axis=1) - 1,
        packed_mask=pack_mask(mask, words=math.ceil((max_paths * max_depth + 1) / 32)),
        draft_tokens=draft_tokens,
        draft_indices=draft_indices,
        draft_probs=draft_probs,
    )


def pack_mask(mask: np.ndarray, words: int) -> np.ndarray:
    """Pack column j into bit j % 32 of word j // 32. The words are int32, so bit 31 makes one negative."""
    padded = np.zeros((len(mask), 32 * words), dtype=bool)
    padded[:, : mask.shape[1]] = mask
    return np.packbits(padded, axis=1, bitorder="little").view("<i4")


def unpack_mask(packed: np.ndarray) -> np.ndarray:
    """Restore the square mask of one tree from its packed rows."""
    octets = np.ascontiguousarray(packed, dtype="<i4").view(np.uint8)
    return np.unpackbits(octets, axis=1, count=len(packed), bitorder="little").astype(bool)


@dataclass(frozen=True)
class TokenBatch:
    """The input of one forward pass: first P sequences that prefill their prompts, then G that verify their trees."""

    sequence_ids: np.ndarray  # [P + G]
    lengths: np.ndarray  # [P + G] the tokens that each has in this batch
    inverse_temperatures: np.ndarray  # [P + G], infinite for greedy
    draws: np.ndarray  # [P + G, L + 1] a random number for each depth, which all paths share
    tokens: np.ndarray  # [sum of lengths]
    position_ids: np.ndarray  # [sum of lengths]
    generation_lengths: np.ndarray  # [G] the nodes of each tree
    position_offsets: np.ndarray  # [G, largest generation length] the depth of each node, padded with 0
    packed_masks: np.ndarray  # [sum of generation lengths, W]
    draft_tokens: np.ndarray  # [G, N, L + 1]
    draft_indices: np.ndarray  # [G, N, L + 1]
    draft_probs: np.ndarray  # [G, N, L]

    @property
    def num_prefills(self) -> int:
        return len(self.sequence_ids) - len(self.generation_lengths)

    def tokens_by_sequence(self) -> list[np.ndarray]:
        return split_rows(self.tokens, self.lengths)

    def packed_masks_by_tree(self) -> list[np.ndarray]:
        return split_rows(self.packed_masks, self.generation_lengths)

    def masks(self) -> list[np.ndarray]:
        """Give, for each sequence, which of its tokens in this batch attend to which."""
        causal_masks = [np.tri(length, dtype=bool) for length in self.lengths[: self.num_prefills]]
        tree_masks = [unpack_mask(packed) for packed in self.packed_masks_by_tree()]
        return causal_masks + tree_masks


def split_rows(rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Cut an array into consecutive pieces of these lengths."""
    return [rows[end - length : end] for length, end in zip(lengths, lengths.cumsum(), strict=True)]


def pack_batch(
    prefills: Sequence[DecodeSequence], trees: Mapping[DecodeSequence, TokenTree], max_depth: int
) -> TokenBatch:
    """Lay the prompts of `prefills`, and then the trees, end to end, with no padding between their tokens."""
    lengths = []
    tokens: list[int] = []
    position_ids: list[int] = []
    for sequence in prefills:
        lengths.append(len(sequence.uncached_prompt))
        tokens.extend(sequence.uncached_prompt)
        position_ids.extend(range(sequence.num_cached, len(sequence.request.prompt)))

    generation_lengths = np.array([len(tree.tokens) for tree in trees.values()], dtype=int)
    position_offsets = np.zeros((len(trees), generation_lengths.max(initial=0)), dtype=int)
    mask_rows: list[np.ndarray] = []
    for row, (sequence, tree) in enumerate(trees.items()):
        lengths.append(len(tree.tokens))
        tokens.extend(tree.tokens)
        position_ids.extend(sequence.num_cached + tree.depths)
        position_offsets[row, : len(tree.tokens)] = tree.depths
        mask_rows.extend(tree.packed_mask)

    sequences = [*prefills, *trees]
    unused_draws = [sequence.draws[len(sequence.output) :] for sequence in sequences]
    return TokenBatch(
        sequence_ids=np.array([sequence.id for sequence in sequences]),
        lengths=np.array(lengths),
        inverse_temperatures=np.array([sequence.inverse_temperature for sequence in sequences]),
        draws=np.array([draws[: max_depth + 1] for draws in unused_draws]),
        tokens=np.array(tokens),
        position_ids=np.array(position_ids),
        generation_lengths=generation_lengths,
        position_offsets=position_offsets,
        packed_masks=np.array(mask_rows),
        draft_tokens=np.array([tree.draft_tokens for tree in trees.values()]),
        draft_indices=np.array([tree.draft_indices for tree in trees.values()]),
        draft_probs=np.array([tree.draft_probs for tree in trees.values()]),
    )
