"""The attention kernels on a whole clip's tokens: their error, and their time beside the fastest bfloat16 kernel's.

The small checks of every variant are in tests/gpu, where they compile side by side.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.part import Part
from tests.gpu.stand_ins import triton_on
from visualgen.attention.dispatch import Attention, run_kernel
from visualgen.attention.sparse import AttentionContext
from visualgen.config import SolAttentionConfig
from visualgen.execution.devices import Device
from visualgen.execution.kernels import SDPA, AttentionKernel, attention_choices, set_up_triton
from visualgen.execution.plan import plan_sparsity
from visualgen.kernels import measure
from visualgen.kernels.__main__ import find_peers
from visualgen.kernels.arithmetic import SAMPLES, WIDE

HEAD_SIZE = 128
INT8 = SAMPLES[0]
GOAL = 1.3  # on an H100: the INT8 kernel's speed, with its rounding, over the fastest bfloat16 kernel's


class AttentionChecks:
    """Checks kernels on one layer's Gaussian inputs. As in Cosmos3, the keys are a prompt's, then the queries' own."""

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
        self.speed_ups: dict[str, float] = {}  # of the kernels that are right

    def time(self, run: Callable[..., Tensor]) -> dict[str, Any]:
        """Time `run` in turns with the bfloat16 kernels, and return the figures."""
        calls = {name: partial(each, *self.inputs) for name, each in (self.peers | {"ours": run}).items()}
        taken = measure.time_in_turns(calls, self.part.size.rounds, self.part.device)
        fastest = min(self.peers, key=lambda name: statistics.median(taken[name]))
        return {
            "shape": self.shape._asdict(),
            "ms": {name: round(1000 * statistics.median(seconds), 2) for name, seconds in taken.items()},
            "fastest_bfloat16": fastest,
            "speed_up": round(measure.speed_up(taken[fastest], taken["ours"]), 3),
        }

    def check_dense(self, kernel: AttentionKernel) -> None:
        """Compare a kernel with float64, and time it. One that rounds nothing, and is right, becomes a peer."""
        with self.part.check(kernel.name) as figures:
            run = partial(run_kernel, kernel)
            error = measure.find_error(measure.checked_rows(run(*self.inputs)), self.exact)
            figures.update(error._asdict())
            figures.update(self.time(run))
            assert error.relative_l1 <= measure.most_error(kernel.recipe), f"against float64 it has {error}"
            if kernel.recipe is None:
                self.peers[kernel.name] = run
            self.speed_ups[kernel.name] = figures["speed_up"]

    def state_goal(self, gpu: Device) -> None:
        """Record how the faster tile shape of INT8 stands to the goal. Missing it is a figure, and no failure."""
        with self.part.check("goal") as figures:
            int8 = {name: ratio for name, ratio in self.speed_ups.items() if name.startswith("triton-int8")}
            best = max(int8, key=int8.__getitem__)
            figures.update(kernel=best, speed_up=int8[best], peers=list(self.peers), goal=GOAL)
            figures["met"] = int8[best] >= GOAL if self.part.device == "cuda" and gpu.sm == 90 else None

    def check_sol(self, kernel: AttentionKernel) -> None:
        """Compare SOL's first head with its float32 reference, and time it. On noise, dense attention is far off."""
        with self.part.check(f"SOL on {kernel.name}") as figures:
            sparsity = plan_sparsity(SolAttentionConfig(algorithm="sol_attn", tau=1.0), kernel, frozenset())
            context = AttentionContext(text_length=self.part.size.prompt_tokens)
            attention = Attention(kernel, sparsity)
            run = partial(attention.attend, context)
            got = run(*self.inputs)[:, :1]
            first_head = [each[:, :1].float() for each in self.inputs]
            error = measure.find_error(got, Attention(SDPA, sparsity).attend(context, *first_head))
            figures.update(error._asdict())
            figures["skipped"] = round(int(attention.skipped_pairs) / attention.pairs, 3)
            figures.update(self.time(run))
            assert figures["skipped"] > 0, "it skipped nothing"
            assert error.relative_l1 <= measure.most_error(kernel.recipe), f"against its reference it has {error}"


def run(part: Part) -> None:
    """Check each kernel that `fast` could choose, and SOL with INT8 and without."""
    checks = AttentionChecks(part)
    with triton_on(part.device) as gpu:
        choices = attention_choices(gpu, HEAD_SIZE, "bfloat16")
        # SDPA's own kernels are peers already. flash-attn-4 comes before ours, so that it is one in time.
        for kernel in choices:
            if kernel.implementation in ("vendor", "triton"):
                checks.check_dense(kernel)
        checks.state_goal(gpu)
        for recipe in (INT8, WIDE):
            checks.check_sol(set_up_triton(recipe, gpu))
