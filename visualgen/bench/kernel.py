"""Times the INT8 kernel beside float32 SDPA, in turns, and checks it against float64."""

import statistics
from dataclasses import dataclass

import torch

from visualgen.errors import VisualGenError
from visualgen.kernels import int8_attention, library
from visualgen.kernels import measure as m
from visualgen.kernels.dense import dense_attention

HEADS, KV_HEADS = 8, 2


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
    instructions = library.instruction_set()
    if instructions is None:
        raise VisualGenError(f"there is nothing to time: {library.NOT_BUILT}")
    return {
        "cpu": m.device_name("cpu"),
        "kernel": f"int8-cpu-{instructions}",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def measure(tokens: int, head_size: int, repeats: int) -> Row:
    q, k, v = m.draw("gaussian", m.AttentionShape(tokens, tokens, head_size, HEADS, KV_HEADS))
    error = m.find_error(m.checked_rows(int8_attention(q, k, v)), m.exact_attention(m.checked_rows(q), k, v))
    calls = {"sdpa": lambda: dense_attention(q, k, v), "int8": lambda: int8_attention(q, k, v)}
    sdpa, int8 = m.time_in_turns(calls, repeats).values()
    milliseconds = 1000 * statistics.median(sdpa), 1000 * statistics.median(int8)
    return Row(tokens, head_size, *milliseconds, m.speed_up(sdpa, int8), *error)
