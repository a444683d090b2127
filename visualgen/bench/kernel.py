"""Times the INT8 kernels in turns with their peers, and checks them against float64.

A speed-up is over whichever peer is the fastest at that size, in any dtype that the CPU runs natively.
"""

import ctypes
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from visualgen.bench.openvino_peer import openvino_calls
from visualgen.errors import VisualGenError
from visualgen.execution.devices import this_cpu
from visualgen.kernels import int8_attention, library
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.int8_linear import int8_linear, row_scales
from visualgen.kernels.measure import (
    CHECKED_ROWS,
    AttentionShape,
    checked_rows,
    device_name,
    draw,
    exact_attention,
    find_error,
    repeat,
    seconds,
    speed_up,
    time_in_turns,
)

HEADS = 8
KV_HEADS = 2
LINEAR_SIZES = ((1024, 1024), (1024, 3072), (3072, 1024))  # the inputs and outputs of the ladder's layers
PEAK_ROUNDS = 10_000_000  # about 20 ms
# A library's threads spin for a while after a call, and slow the next library's. So a short call is repeated.
OPERATIONS_IN_A_TURN = 3e10
MOST_CALLS_IN_A_TURN = 64


@dataclass(frozen=True)
class Race:
    """How a kernel did beside its peers. `bench --json` prints these fields."""

    int8_ms: float
    peers_ms: dict[str, float]
    peer: str  # the fastest
    speed_up: float  # over that one: the median of the rounds' ratios
    share_of_peak: float  # of the CPU's for 8-bit products


@dataclass(frozen=True)
class KernelResult(Race):
    tokens: int
    head_size: int
    sdpa_ms: float  # in float32
    cosine: float
    relative_l1: float


@dataclass(frozen=True)
class LinearResult(Race):
    tokens: int
    inputs: int
    outputs: int
    relative_l1: float


class Peak(NamedTuple):
    """Operations a second, on torch's threads, in loops that never leave the registers. A multiply-add is two."""

    float32: float
    int8: float


def measure_peak() -> Peak:
    """Take the best of a few tries. INT8 uses the very instructions of our kernels."""
    spin = library.require().visualgen_spin
    spin.restype = ctypes.c_int64

    def best_rate(in_int8: bool) -> float:
        call = partial(spin, in_int8, PEAK_ROUNDS, torch.get_num_threads(), library.path_number())
        return call() / min(seconds(call, "cpu") for _ in range(5))

    return Peak(best_rate(False), best_rate(True))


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


def native_dtypes() -> list[str]:
    return ["float32", "bfloat16"] if this_cpu().has_bfloat16 else ["float32"]


def race(
    ours: Callable[[], object], peers: Mapping[str, Callable[[], object]], operations: int, rounds: int, peak: Peak
) -> dict[str, Any]:
    """Time a kernel in turns with its peers, and return the fields of a `Race`."""
    count = max(1, min(int(OPERATIONS_IN_A_TURN / operations), MOST_CALLS_IN_A_TURN))
    calls = {name: partial(repeat, call, count) for name, call in {**peers, "ours": ours}.items()}
    taken = time_in_turns(calls, rounds)
    peers_ms = {name: 1000 * statistics.median(times) / count for name, times in taken.items()}
    int8_ms = peers_ms.pop("ours")
    peer = min(peers_ms, key=peers_ms.__getitem__)
    share_of_peak = operations / (int8_ms / 1000) / peak.int8
    return vars(Race(int8_ms, peers_ms, peer, speed_up(taken[peer], taken["ours"]), share_of_peak))


def measure_kernel(tokens: int, head_size: int, rounds: int, peak: Peak) -> KernelResult:
    """Measure the kernel's error and speed in self-attention of one size, on Gaussian inputs."""
    q, k, v = draw("gaussian", AttentionShape(tokens, tokens, head_size, HEADS, KV_HEADS))
    error = find_error(checked_rows(int8_attention(q, k, v)), exact_attention(checked_rows(q), k, v))
    peers: dict[str, Callable[[], object]] = {}
    for dtype in ("float32", "bfloat16"):  # SDPA's bfloat16 keeps up even on a CPU that lacks it
        peers[f"SDPA {dtype}"] = partial(dense_attention, *(x.to(getattr(torch, dtype)) for x in (q, k, v)))
    peers |= openvino_calls(q, k, v, native_dtypes())
    fields = race(partial(int8_attention, q, k, v), peers, 4 * HEADS * tokens**2 * head_size, rounds, peak)
    sdpa_ms = fields["peers_ms"]["SDPA float32"]
    return KernelResult(**fields, tokens=tokens, head_size=head_size, sdpa_ms=sdpa_ms, **error._asdict())


def measure_linear(tokens: int, inputs: int, outputs: int, rounds: int, peak: Peak) -> LinearResult:
    """Measure an INT8 linear layer, with the rounding of its input, on Gaussian inputs and weights."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, inputs, generator=generator)
    weight = torch.randn(outputs, inputs, generator=generator)
    scales = row_scales(weight)
    ours = partial(int8_linear, x, (weight / scales).round().to(torch.int8), scales, None)
    error = find_error(ours()[:CHECKED_ROWS], F.linear(x[:CHECKED_ROWS].double(), weight.double()))
    peers: dict[str, Callable[[], object]] = {}
    for dtype in native_dtypes():
        peers[f"torch {dtype}"] = partial(F.linear, *(each.to(getattr(torch, dtype)) for each in (x, weight)))
    fields = race(ours, peers, 2 * tokens * inputs * outputs, rounds, peak)
    return LinearResult(**fields, tokens=tokens, inputs=inputs, outputs=outputs, relative_l1=error.relative_l1)
