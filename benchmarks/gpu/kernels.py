"""The attention kernels on a whole clip's tokens: their error, and their time beside SDPA's fastest kernel.

The small checks of every variant are in tests/gpu, where they compile side by side.
"""

import dataclasses
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from visualgen.attention.select import Kernel, on_gpu

from benchmarks.gpu.part import Part
from tests.gpu.stand_ins import triton_on
from visualgen.attention.sparse import Context, Tally
from visualgen.config import SolAttentionConfig
from visualgen.kernels import measure
from visualgen.kernels.__main__ import find_peers
from visualgen.kernels.arithmetic import SAMPLES, WIDE, native
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.gpu.launch import DENSE_TILINGS

HEAD_SIZE = 128
INT8 = SAMPLES[0]


class Bench:
    """One layer's Gaussian inputs. As in Cosmos3, the keys are a prompt's and then the queries' own."""

    def __init__(self, part: Part) -> None:
        size = part.size
        self.part = part
        self.shape = measure.AttentionShape(
            size.attention_tokens, size.prompt_tokens + size.attention_tokens, HEAD_SIZE, size.heads, size.kv_heads
        )
        self.inputs = measure.draw("gaussian", self.shape, part.device, torch.bfloat16)
        q, k, v = self.inputs
        self.exact = measure.exact_attention(measure.checked_rows(q), k, v)
        self.peers = find_peers(part.device, self.inputs)

    def time(self, run: Callable[..., Tensor]) -> dict[str, Any]:
        calls = {name: partial(each, *self.inputs) for name, each in (self.peers | {"ours": run}).items()}
        taken = measure.time_in_turns(calls, self.part.size.rounds, self.part.device)
        fastest = min(self.peers, key=lambda name: statistics.median(taken[name]))
        return {
            "shape": self.shape._asdict(),
            "ms": {name: round(1000 * statistics.median(seconds), 2) for name, seconds in taken.items()},
            "fastest_sdpa": fastest,
            "speed_up": round(measure.speed_up(taken[fastest], taken["ours"]), 3),
        }

    def check_dense(self, name: str, kernel: Kernel, **options: Any) -> None:
        with self.part.check(name) as figures:
            run = partial(kernel.run, **options)
            error = measure.find_error(measure.checked_rows(run(*self.inputs)), self.exact)
            figures.update(error._asdict())
            figures.update(self.time(run))
            assert error.relative_l1 <= measure.most_error(kernel.how), f"against float64 it has {error}"

    def check_sol(self, kernel: Kernel) -> None:
        """SOL is far from dense attention on noise, so its first head is compared with SOL's float32 reference."""
        with self.part.check(f"SOL on {kernel.name}") as figures:
            sparsity = kernel.sparsity(SolAttentionConfig(algorithm="sol_attn", tau=1.0))
            context = Context(text_length=self.part.size.prompt_tokens)
            tally = Tally()
            run = partial(sparsity.attend, dense=dense_attention, context=context, tally=tally)
            got = run(*self.inputs)[:, :1]
            reference = dataclasses.replace(sparsity, in_blocks=dense_attention)
            first_head = [each[:, :1].float() for each in self.inputs]
            error = measure.find_error(got, reference.attend(*first_head, dense_attention, context, Tally()))
            figures.update(error._asdict())
            figures["skipped"] = round(int(tally.skipped) / tally.pairs, 3)
            figures.update(self.time(run))
            assert figures["skipped"] > 0, "it skipped nothing"
            assert error.relative_l1 <= measure.most_error(kernel.how), f"against its reference it has {error}"


def run(part: Part) -> None:
    bench = Bench(part)
    with triton_on(part.device) as sm:
        int8 = on_gpu(INT8, sm, HEAD_SIZE)
        for tiling in DENSE_TILINGS:
            bench.check_dense(f"{int8.name}, in tiles of {tiling.queries}x{tiling.keys}", int8, tiling=tiling)
        for how in (INT8, WIDE):
            bench.check_sol(on_gpu(how, sm, HEAD_SIZE))
        for how in SAMPLES[1:]:
            if native(how, sm):
                kernel = on_gpu(how, sm, HEAD_SIZE)
                bench.check_dense(kernel.name, kernel)
