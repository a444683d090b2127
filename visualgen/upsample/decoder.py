"""Decodes many requests together, each with a tree of drafts that the same forward pass checks."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from visualgen.upsample.accept import best_path, pick_tokens
from visualgen.upsample.buffers import Batch, SlotBuffers
from visualgen.upsample.cache import SHARED, Pool
from visualgen.upsample.drafts import Drafter
from visualgen.upsample.request import Request

# A pass costs as much as this many tokens before it has checked one: it must read every weight.
PASS_COST = 20
CONTEXT_TOKENS = 256  # no further prompt joins a pass that already reads this many


@dataclass(frozen=True)
class Step:
    batch: Batch
    accepted: list[np.ndarray]  # for each generation request, the nodes that gave it a token: the root comes first
    finished: int  # requests so far
    total: int


@dataclass
class Running:
    request: Request
    draws: np.ndarray  # one for each token to write, so that a seed gives one text whatever is drafted or batched
    written: list[int] = field(default_factory=list)
    done: bool = False

    def write(self, tokens: list[int]) -> int:
        """How many of the tokens the answer had room for."""
        before = len(self.written)
        for token in tokens:
            self.written.append(token)
            self.done = len(self.written) == self.request.max_tokens or self.request.finished(self.written)
            if self.done:
                break
        return len(self.written) - before


@dataclass(frozen=True)
class Decoder:
    model: Any  # a transformers model whose attention is cache.ATTENTION
    drafter: Drafter | None = None
    slots: int = 16
    paths: int = 4
    depth: int = 16
    on_step: Callable[[Step], object] = lambda step: None

    @torch.inference_mode()
    def __call__(self, requests: Sequence[Request]) -> list[list[int]]:
        """Each request's tokens, up to and including the one that finished it."""
        answers = [Running(r, np.random.default_rng(r.seed).random(r.max_tokens + self.depth)) for r in requests]
        # Long answers start first, or they would be left to finish alone.
        waiting = deque(sorted(answers, key=lambda answer: -answer.request.max_tokens))
        buffers, pool = SlotBuffers(self.slots, self.paths, self.depth), Pool()
        shared = self._read_shared_prefix(requests, buffers, pool)
        running: dict[int, Running] = {}
        while waiting or running:
            generating = list(running)
            contexts: dict[int, Sequence[int]] = {}
            for slot in (slot for slot in range(self.slots) if slot not in generating):
                if waiting and sum(map(len, contexts.values())) < CONTEXT_TOKENS:
                    running[slot] = waiting.popleft()
                    request = running[slot].request
                    contexts[slot], buffers.position_ids_base[slot] = request.prompt[shared:], shared
                    buffers.inverse_temperatures[slot] = 1 / request.temperature if request.temperature else np.inf
            for slot, answer in running.items():
                buffers.draws[slot] = answer.draws[len(answer.written) :][: self.depth + 1]
            for slot in generating:
                self._draft(buffers, slot, running[slot], len(running))
            batch = buffers.pack(contexts, generating)
            accepted = self._advance(batch, buffers, pool, running)
            running = {slot: answer for slot, answer in running.items() if not answer.done}
            self.on_step(Step(batch, accepted, len(answers) - len(waiting) - len(running), len(answers)))
        return [answer.written for answer in answers]

    def _read_shared_prefix(self, requests: Sequence[Request], buffers: SlotBuffers, pool: Pool) -> int:
        # Each request keeps a token of its own, whose logits start its answer.
        columns = zip(*(request.prompt[:-1] for request in requests), strict=False)
        prefix = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        if len(requests) < 2 or not prefix:
            return 0
        pool.forward(self.model, buffers.pack({0: prefix}, []), np.array([0]))
        pool.owners[:] = SHARED
        return len(prefix)

    def _draft(self, buffers: SlotBuffers, slot: int, answer: Running, sharing: int) -> None:
        # A draft costs one token. A right one saves that token later, and this request's share of a pass.
        least = 1 / (1 + PASS_COST / sharing)
        depth = min(self.depth, answer.request.max_tokens - len(answer.written) - 1)
        paths = self.drafter.propose(answer.request, answer.written, self.paths, depth, least) if self.drafter else []
        buffers.set_drafts(slot, answer.written[-1], paths)

    def _advance(self, batch: Batch, buffers: SlotBuffers, pool: Pool, running: dict[int, Running]) -> list[np.ndarray]:
        """One forward pass. Each request takes its tokens, and the pool keeps only what led to them."""
        first_cells = len(pool.owners) + batch.lengths.cumsum() - batch.lengths
        picks = self._pick(batch, pool, running)
        keep, accepted = np.ones(len(pool.owners), dtype=bool), []
        for number, (slot, length, first) in enumerate(zip(batch.slots, batch.lengths, first_cells, strict=True)):
            answer, tree = running[slot], number - batch.contexts
            if tree < 0:
                answer.write(picks[number].tolist())
                buffers.position_ids_base[slot] += length
            else:
                nodes = best_path(batch.draft_tokens[tree], batch.draft_indices[tree], picks[number])
                accepted.append(nodes[: answer.write(picks[number][nodes].tolist())])
                buffers.position_ids_base[slot] += len(nodes)
                keep[first : first + length] = False
                keep[first + nodes] = True
            if answer.done:
                keep[pool.owners == slot] = False
        pool.trim(keep)
        return accepted

    def _pick(self, batch: Batch, pool: Pool, running: dict[int, Running]) -> list[np.ndarray]:
        """For each request, the model's token after the end of its prompt, or after every node of its tree."""
        counts = np.concatenate([np.ones(batch.contexts, dtype=int), batch.generation_lengths])
        ends = batch.lengths.cumsum()
        rows = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)])
        logits = pool.forward(self.model, batch, rows)
        for slot, own_logits in zip(batch.slots, logits.split(counts.tolist()), strict=True):
            if banned := running[slot].request.banned:  # at every node alike, so drafts cannot change the text
                own_logits[:, list(banned)] = -torch.inf
        offsets = zip(batch.position_offsets, batch.generation_lengths, strict=True)
        depths = np.concatenate([np.zeros(batch.contexts, dtype=int), *(row[:count] for row, count in offsets)])
        requests = np.arange(len(counts)).repeat(counts)
        picks = pick_tokens(logits, batch.inverse_temperatures[requests], batch.draws[requests, depths])
        return np.split(picks, counts.cumsum()[:-1])
