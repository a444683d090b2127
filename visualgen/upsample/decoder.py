"""Speculative decoding of many sequences together, with continuous batching.

Each step has three parts:

1. Draft. A cheap drafter guesses how each sequence goes on, as a tree of tokens.
2. Verify. One forward pass reads all the trees, and the model samples its own token after every node.
3. Accept. A draft is accepted if it is the token that the model sampled after its parent.

Every token of the output is thus the model's own sample, whatever was drafted. TensorRT-LLM's test, u < p / q on the
best of several paths, does not have that property.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visualgen.errors import GenerationError
from visualgen.upsample.batch import (
    DecodeRequest,
    DecodeSequence,
    DraftPath,
    TokenBatch,
    TokenTree,
    build_tree,
    pack_batch,
    split_rows,
)
from visualgen.upsample.drafts import Drafter
from visualgen.upsample.kv_cache import SHARED_PREFIX, PooledKVCache

PASS_COST = 20  # a pass must read every weight, which takes as long as computing this many tokens
PREFILL_BUDGET = 256  # no further prompt joins a pass that already prefills this many tokens


@dataclass(frozen=True)
class DecodeStep:
    """What one forward pass did."""

    batch: TokenBatch
    accepted: list[np.ndarray]  # for each tree, the nodes that gave its sequence a token. The root comes first
    finished: int  # requests so far
    total: int


@dataclass(frozen=True)
class SpeculativeDecoder:
    network: Any  # a transformers model whose attention implementation is kv_cache.TREE_ATTENTION
    drafter: Drafter | None = None
    max_sequences: int = 16  # in one pass
    max_paths: int = 4  # in one tree
    max_depth: int = 16  # drafts in one path
    on_step: Callable[[DecodeStep], object] = lambda step: None

    @torch.inference_mode()
    def __call__(self, requests: Sequence[DecodeRequest]) -> list[list[int]]:
        """Decode each request, up to and including the token that finishes it."""
        cache = PooledKVCache()
        prefix_length = self._prefill_shared_prefix(requests, cache)
        sequences = []
        for sequence_id, request in enumerate(requests):
            draws = np.random.default_rng(request.seed).random(request.max_tokens + self.max_depth)
            sequences.append(DecodeSequence(sequence_id, request, draws, num_cached=prefix_length))

        # Long outputs start first, or they would be left to finish alone.
        waiting = deque(sorted(sequences, key=lambda sequence: sequence.request.max_tokens, reverse=True))
        running: list[DecodeSequence] = []
        while waiting or running:
            prefills = admit_waiting(waiting, room=self.max_sequences - len(running))
            batch_size = len(prefills) + len(running)
            trees = {sequence: self._draft(sequence, batch_size) for sequence in running}
            batch = pack_batch(prefills, trees, self.max_depth)
            samples = self._verify(batch, [*prefills, *running], cache)
            accepted = accept_tokens(batch, [*prefills, *running], samples, cache)
            running = [sequence for sequence in [*running, *prefills] if not sequence.finished]
            finished = len(sequences) - len(waiting) - len(running)
            self.on_step(DecodeStep(batch, accepted, finished, len(sequences)))
        return [sequence.output for sequence in sequences]

    def _prefill_shared_prefix(self, requests: Sequence[DecodeRequest], cache: PooledKVCache) -> int:
        """Cache the tokens with which all prompts start, and return how many they are."""
        prefix = find_shared_prefix(requests)
        if prefix:
            request = DecodeRequest(prefix, max_tokens=0)
            sequence = DecodeSequence(SHARED_PREFIX, request, draws=np.zeros(self.max_depth + 1))
            batch = pack_batch([sequence], {}, self.max_depth)
            cache.forward(self.network, batch, logit_rows=np.array([0]))  # no logits are needed, so ask for few
        return len(prefix)

    def _draft(self, sequence: DecodeSequence, batch_size: int) -> TokenTree:
        """Build the tree that the next pass verifies for a sequence. Without drafts, it is the root alone."""
        paths: list[DraftPath] = []
        if self.drafter:
            # A draft costs one token. An accepted one saves that token later, and this sequence's share of a pass.
            min_probability = 1 / (1 + PASS_COST / batch_size)
            tokens_left = sequence.request.max_tokens - len(sequence.output)
            max_depth = min(self.max_depth, tokens_left - 1)  # the model adds a token after the last draft
            paths = self.drafter.propose(sequence.request, sequence.output, self.max_paths, max_depth, min_probability)
        return build_tree(sequence.output[-1], paths, self.max_paths, self.max_depth)

    def _verify(self, batch: TokenBatch, sequences: Sequence[DecodeSequence], cache: PooledKVCache) -> list[np.ndarray]:
        """Run the model. For each sequence, sample a token after the end of its prompt, or after each node."""
        depths = [np.array([0])] * batch.num_prefills
        for offsets, nodes in zip(batch.position_offsets, batch.generation_lengths, strict=True):
            depths.append(offsets[:nodes])
        counts = np.array([len(own_depths) for own_depths in depths])
        ends = batch.lengths.cumsum()
        logit_rows = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)])
        logits = cache.forward(self.network, batch, logit_rows)

        for sequence, own_logits in zip(sequences, logits.split(counts.tolist()), strict=True):
            if sequence.request.banned:  # at every node alike, so that drafts cannot change the text
                own_logits[:, list(sequence.request.banned)] = -torch.inf

        sequence_of_row = np.arange(len(sequences)).repeat(counts)
        draws = batch.draws[sequence_of_row, np.concatenate(depths)]
        samples = sample_tokens(logits, batch.inverse_temperatures[sequence_of_row], draws)
        return split_rows(samples, counts)


def find_shared_prefix(requests: Sequence[DecodeRequest]) -> list[int]:
    """Find the tokens with which all prompts start. Each keeps its last token, whose logits start its output."""
    if len(requests) < 2:
        return []
    prefix = []
    for tokens in zip(*(request.prompt[:-1] for request in requests), strict=False):
        if len(set(tokens)) > 1:
            break
        prefix.append(tokens[0])
    return prefix


def admit_waiting(waiting: deque[DecodeSequence], room: int) -> list[DecodeSequence]:
    """Take from the queue the sequences whose prompts the next pass prefills: at most `room` of them."""
    admitted: list[DecodeSequence] = []
    tokens = 0
    while waiting and len(admitted) < room and tokens < PREFILL_BUDGET:
        sequence = waiting.popleft()
        admitted.append(sequence)
        tokens += len(sequence.uncached_prompt)
    return admitted


def sample_tokens(logits: Tensor, inverse_temperatures: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Sample a token for each row, where its cumulative distribution passes the draw. Greedy rows take the argmax."""
    largest, tokens = logits.max(dim=-1)
    if not largest.isfinite().all():
        raise GenerationError("the language model gave NaN or infinity: its weights may be damaged")
    for row in np.flatnonzero(np.isfinite(inverse_temperatures)):
        weights = ((logits[row].double() - largest[row]) * inverse_temperatures[row]).exp()
        cumulative = weights.cumsum(dim=0)
        tokens[row] = torch.searchsorted(cumulative, cumulative[-1] * draws[row], right=True)
    return tokens.cpu().numpy()


def find_accepted_path(draft_tokens: np.ndarray, draft_indices: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Find the longest run of right drafts in one tree, and return its nodes, from the root on.

    `samples` holds the model's own token after each node.
    """
    parents = draft_indices[:, :-1]
    is_right = draft_tokens[:, 1:] == samples[parents]
    run_lengths = is_right.cumprod(axis=1).sum(axis=1)
    best_path = run_lengths.argmax()
    return draft_indices[best_path, : run_lengths[best_path] + 1]


def accept_tokens(
    batch: TokenBatch, sequences: Sequence[DecodeSequence], samples: Sequence[np.ndarray], cache: PooledKVCache
) -> list[np.ndarray]:
    """Give each sequence its new tokens, and drop rejected drafts and finished sequences from the cache.

    Returns, for each tree, the nodes that gave a token.
    """
    keep = np.ones(len(cache), dtype=bool)
    new_entries = split_rows(np.arange(len(cache) - len(batch.tokens), len(cache)), batch.lengths)
    accepted = []
    for index, sequence in enumerate(sequences):
        own_samples = samples[index]
        own_entries = new_entries[index]
        if index < batch.num_prefills:
            sequence.extend(own_samples.tolist())
            sequence.num_cached += len(own_entries)
        else:
            tree = index - batch.num_prefills
            nodes = find_accepted_path(batch.draft_tokens[tree], batch.draft_indices[tree], own_samples)
            added = sequence.extend(own_samples[nodes].tolist())
            accepted.append(nodes[:added])
            sequence.num_cached += len(nodes)
            keep[own_entries] = False
            keep[own_entries[nodes]] = True
        if sequence.finished:
            keep[cache.sequence_ids == sequence.id] = False
    cache.trim(keep)
    return accepted
