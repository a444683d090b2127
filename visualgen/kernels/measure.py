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

KINDS = ("gaussian", "sharp", "offset", "outliers")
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
    """Seeded q, k and v. As in a model, they are views of tensors that have tokens before heads."""
    generator = torch.Generator(device).manual_seed(0)
    sizes = (shape.queries, shape.heads), (shape.keys, shape.kv_heads), (shape.keys, shape.kv_heads)
    q, k, v = (torch.randn(1, *size, shape.head_size, generator=generator, device=device) for size in sizes)
    if kind == "sharp":  # the scores' standard deviation is 3
        q *= 3
    elif kind == "offset":  # all keys share an offset in each channel
        k += 5 * torch.randn(k.shape[2:], generator=generator, device=device)
    elif kind == "outliers":  # four channels are four times the rest
        q[..., :4] *= 4
        k[..., :4] *= 4
    return [x.to(dtype).transpose(1, 2) for x in (q, k, v)]


def checked_rows(x: Tensor) -> Tensor:
    return x[:, :, :: max(x.shape[2] // CHECKED_ROWS, 1)]


def exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In float64, a KV head at a time: on a GPU that stores the scores."""
    parts = zip(q.chunk(k.shape[1], dim=1), k.split(1, dim=1), v.split(1, dim=1), strict=True)
    return torch.cat([dense_attention(*(x.double() for x in part)) for part in parts], dim=1)


def find_error(got: Tensor, wanted: Tensor) -> Error:
    got, wanted = got.double().flatten(), wanted.double().flatten()
    distance = (got - wanted).abs().sum() / wanted.abs().sum().clamp(min=1e-300)
    return Error(F.cosine_similarity(got, wanted, dim=0).item(), distance.item())


def most_error(how: Arithmetic | None) -> float:
    """The relative L1 on Gaussian inputs past which a kernel is broken: about 1.5 times what its formats cost."""
    return 0.02 if how is None else 0.28 if how.qk == "nvfp4" else 0.08


def seconds(call: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - started


def time_in_turns(
    calls: Mapping[str, Callable[[], object]], rounds: int, device: str = "cpu"
) -> dict[str, list[float]]:
    """Each call's seconds in each round, after one to warm up. Taking turns gives all the same share of any noise."""
    taken = [[seconds(call, device) for call in calls.values()] for _ in range(1 + rounds)][1:]
    return {name: [row[index] for row in taken] for index, name in enumerate(calls)}


def speed_up(peer: list[float], ours: list[float]) -> float:
    return statistics.median(theirs / mine for theirs, mine in zip(peer, ours, strict=True))


def sm_of(device: torch.device | str) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
