"""Inputs, errors and timings, shared by the self-test and the benchmarks."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from visualgen.kernels.arithmetic import Arithmetic
from visualgen.kernels.dense import dense_attention

KINDS = ("gaussian", "sharp", "offset", "outliers")  # of input, as `draw` makes them
CHECKED_ROWS = 512  # float64 for every row would take longer than the timings


class AttentionShape(NamedTuple):
    queries: int
    keys: int
    head_size: int
    heads: int = 8
    kv_heads: int = 2


class Error(NamedTuple):
    cosine: float
    relative_l1: float

    def __str__(self) -> str:
        return f"cosine {self.cosine:.5f} and relative L1 {self.relative_l1:.2%}"


def draw(kind: str, shape: AttentionShape, device: str = "cpu", dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Draw seeded q, k and v. As in a model, they are views of tensors that have tokens before heads."""
    generator = torch.Generator(device).manual_seed(0)
    q = torch.randn(1, shape.queries, shape.heads, shape.head_size, generator=generator, device=device)
    k = torch.randn(1, shape.keys, shape.kv_heads, shape.head_size, generator=generator, device=device)
    v = torch.randn(1, shape.keys, shape.kv_heads, shape.head_size, generator=generator, device=device)
    if kind == "sharp":  # the scores' standard deviation is 3
        q *= 3
    elif kind == "offset":  # all keys share an offset in each channel
        k += 5 * torch.randn(k.shape[2:], generator=generator, device=device)
    elif kind == "outliers":  # four channels are four times the rest
        q[..., :4] *= 4
        k[..., :4] *= 4
    return [x.to(dtype).transpose(1, 2) for x in (q, k, v)]


def checked_rows(x: Tensor) -> Tensor:
    """Take about `CHECKED_ROWS` evenly spaced tokens."""
    return x[:, :, :: max(x.shape[2] // CHECKED_ROWS, 1)]


def exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute attention in float64. It takes one KV head at a time, because on a GPU this stores all the scores."""
    parts = zip(q.chunk(k.shape[1], dim=1), k.split(1, dim=1), v.split(1, dim=1), strict=True)
    return torch.cat([dense_attention(*(x.double() for x in part)) for part in parts], dim=1)


def find_error(got: Tensor, wanted: Tensor) -> Error:
    got = got.double().flatten()
    wanted = wanted.double().flatten()
    distance = (got - wanted).abs().sum() / wanted.abs().sum().clamp(min=1e-300)
    return Error(F.cosine_similarity(got, wanted, dim=0).item(), distance.item())


def most_error(how: Arithmetic | None) -> float:
    """Return the relative L1 on Gaussian inputs past which a kernel is broken: about 1.5 times its formats' cost."""
    if how is None:
        return 0.02
    return 0.28 if how.qk == "nvfp4" else 0.08


def seconds(call: Callable[[], object], device: str) -> float:
    """Time one call, with the work that it queues on a GPU."""
    if device == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def repeat(call: Callable[[], object], count: int) -> None:
    for _ in range(count):
        call()


def time_in_turns(
    calls: Mapping[str, Callable[[], object]], rounds: int, device: str = "cpu"
) -> dict[str, list[float]]:
    """Time each call in each round, after one round to warm up. Taking turns gives all the same share of any noise."""
    taken: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            taken[name].append(seconds(call, device))
    return {name: times[1:] for name, times in taken.items()}


def speed_up(peer: list[float], ours: list[float]) -> float:
    """Return the median, over the rounds, of the peer's time divided by ours."""
    return statistics.median(theirs / mine for theirs, mine in zip(peer, ours, strict=True))


def sm_of(device: torch.device | str) -> int:
    """Return a GPU's compute capability as one number: 90 for an H100."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
