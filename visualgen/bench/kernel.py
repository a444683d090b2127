"""Times the INT8 kernel beside float32 SDPA, in turns, and checks it against float64."""

import statistics
from dataclasses import dataclass

import torch

from visualgen.errors import VisualGenError
from visualgen.kernels import int8_attention, library
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.measure import (
    AttentionShape,
    checked_rows,
    device_name,
    draw,
    exact_attention,
    find_error,
    speed_up,
    time_in_turns,
)

HEADS = 8
KV_HEADS = 2


@dataclass(frozen=True)
class KernelResult:
    """One row of the table. `bench --json` prints these fields."""

    tokens: int
    head_size: int
    sdpa_ms: float
    int8_ms: float
    speed_up: float  # the median of the rounds' ratios
    cosine: float
    relative_l1: float


def describe_machine() -> dict[str, str | int]:
    """Collect what the timings depend on. Raises VisualGenError if the kernel was not built."""
    instructions = library.instruction_set()
    if instructions is None:
        raise VisualGenError(f"there is nothing to time: {library.NOT_BUILT}")
    return {
        "cpu": device_name("cpu"),
        "kernel": f"int8-cpu-{instructions}",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def measure_kernel(tokens: int, head_size: int, rounds: int) -> KernelResult:
    """Measure the kernel's error and speed in self-attention of one size, on Gaussian inputs."""
    q, k, v = draw("gaussian", AttentionShape(tokens, tokens, head_size, HEADS, KV_HEADS))
    error = find_error(checked_rows(int8_attention(q, k, v)), exact_attention(checked_rows(q), k, v))
    calls = {"sdpa": lambda: dense_attention(q, k, v), "int8": lambda: int8_attention(q, k, v)}
    seconds = time_in_turns(calls, rounds)
    return KernelResult(
        tokens=tokens,
        head_size=head_size,
        sdpa_ms=1000 * statistics.median(seconds["sdpa"]),
        int8_ms=1000 * statistics.median(seconds["int8"]),
        speed_up=speed_up(seconds["sdpa"], seconds["int8"]),
        cosine=error.cosine,
        relative_l1=error.relative_l1,
    )
