"""Times the INT8 kernel beside float32 SDPA, in turns, and checks it against float64."""

import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from visualgen.attention.select import dense_attention
from visualgen.errors import VisualGenError
from visualgen.kernels import int8_attention, library

HEADS, KV_HEADS = 8, 2
CHECKED_ROWS = 512  # float64 for every row would take longer than the timings


@dataclass(frozen=True)
class Row:
    tokens: int
    head_size: int
    sdpa_ms: float
    int8_ms: float
    speed_up: float  # the median of the pairs' ratios
    cosine: float
    relative_l1: float


def describe_machine() -> dict[str, str | int]:
    instructions, info = library.instruction_set(), Path("/proc/cpuinfo")
    if instructions is None:
        raise VisualGenError(f"there is nothing to time: {library.NOT_BUILT}")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": named[1] if named else platform.machine(),
        "kernel": f"int8-cpu-{instructions}",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def seconds(call: Callable[[], Tensor]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def measure(tokens: int, head_size: int, repeats: int) -> Row:
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, tokens, head_size, generator=generator) for heads in (HEADS, KV_HEADS, KV_HEADS))
    rows = slice(None, None, max(tokens // CHECKED_ROWS, 1))
    got, exact = (
        int8_attention(q, k, v)[:, :, rows].double(),
        dense_attention(q[:, :, rows].double(), k.double(), v.double()),
    )
    dense_attention(q, k, v)  # both are now warm
    pairs = [
        (seconds(lambda: dense_attention(q, k, v)), seconds(lambda: int8_attention(q, k, v))) for _ in range(repeats)
    ]
    return Row(
        tokens=tokens,
        head_size=head_size,
        sdpa_ms=1000 * statistics.median(dense for dense, _ in pairs),
        int8_ms=1000 * statistics.median(ours for _, ours in pairs),
        speed_up=statistics.median(dense / ours for dense, ours in pairs),
        cosine=F.cosine_similarity(got.flatten(), exact.flatten(), dim=0).item(),
        relative_l1=((got - exact).abs().sum() / exact.abs().sum()).item(),
    )
