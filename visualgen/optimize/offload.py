"""Lets the parts of a pipeline take turns on the device, when they do not fit there together.

A *component* is one such part, like the VAE, and a *stage* is the components that are on the device at the same time.
Each weight keeps a copy elsewhere, so nothing is copied back when its stage leaves.
"""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn

from visualgen.errors import CheckpointError

CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: a container's limit, its statistics, and those that count memory it cannot give back.
CONTAINER_FILES = (
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)
LARGEST_SLAB = 2 << 30
ALIGNMENT = 512


def room_in_container() -> int | None:
    """Return the bytes left under this container's memory limit, or None if there is no limit.

    Rented GPUs come in containers, whose limit is often far below the machine's memory.
    """
    for limit_file, statistics_file, held in CONTAINER_FILES:
        try:
            limit = int((CGROUP / limit_file).read_text())
            statistics = dict(line.split() for line in (CGROUP / statistics_file).read_text().splitlines())
        except (OSError, ValueError):  # the other version, or a limit of "max"
            continue
        return limit - sum(int(statistics.get(name, 0)) for name in held)
    return None


def free_host_memory(*, pinned: bool) -> int:
    """Return the bytes that this process could still take. Pinned memory cannot be swapped out."""
    free = psutil.virtual_memory().available
    container = room_in_container()
    if container is not None:
        free = min(free, container)
    return free if pinned else free + psutil.swap_memory().free


def require_host_memory(size: float, *, pinned: bool) -> None:
    """Refuse to offload more than there is room for. The system would kill the process, and not say why."""
    free = free_host_memory(pinned=pinned)
    if size > free:
        raise CheckpointError(
            f"cpu_offload_config needs {size / 1e9:.1f} GB more of the host's memory, but {free / 1e9:.1f} GB is free: "
            "offload fewer stages, or try quant_config"
        )


def padded_size(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % ALIGNMENT


def slab_size(waiting: list[Tensor]) -> int:
    """Return the largest power of two that these tensors can fill, or else the smallest that holds the first."""
    filled = 1 << (sum(map(padded_size, waiting)).bit_length() - 1)
    holds_first = 1 << (padded_size(waiting[0]) - 1).bit_length()
    return max(min(filled, LARGEST_SLAB), holds_first)


def pin_together(tensors: Iterable[Tensor]) -> None:
    """Move host tensors into page-locked memory, in place.

    torch rounds each pinned allocation up to a power of two, which would add a quarter to a model. So they share
    slabs of just such sizes, packed with the largest first.
    """
    waiting = sorted((tensor for tensor in tensors if tensor.numel()), key=padded_size, reverse=True)
    while waiting:
        size = slab_size(waiting)
        require_host_memory(size, pinned=True)
        slab = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        used = 0
        left_over = []
        for tensor in waiting:
            if used + padded_size(tensor) > size:
                left_over.append(tensor)
                continue
            room = slab[used : used + tensor.nbytes].view(tensor.dtype)
            strides = torch.empty_like(tensor, device="meta").stride()  # its own layout, without any gaps
            tensor.data = room.as_strided(tensor.shape, strides).copy_(tensor.data)
            used += padded_size(tensor)
        waiting = left_over


def in_file(tensor: Tensor) -> Tensor:
    """Copy a tensor into a mapped file that has no name. The system may drop its pages, and read them again."""
    with tempfile.NamedTemporaryFile(prefix="visualgen-") as file:
        # A full disk fails here, not in a page fault.
        file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        mapped = torch.from_file(file.name, shared=True, size=os.fstat(file.fileno()).st_size, dtype=torch.uint8)
    return mapped.view(tensor.dtype).view(tensor.shape)


class OffloadedWeight(NamedTuple):
    tensor: Tensor  # the module's own, whose `.data` is swapped
    copy: Tensor  # where its values stay for good


class Offload:
    """Swaps stages on and off the device. The copies are in host memory beside a GPU, and in files beside a CPU."""

    def __init__(self, stages: Sequence[tuple[str, ...]], device: str, pin: bool) -> None:
        self.stages = stages
        self.device = device
        self.pin = pin
        self.copies: dict[str, list[OffloadedWeight]] = {name: [] for stage in stages for name in stage}
        self.resident: tuple[str, ...] = ()  # the stage that is on the device

    def place(self, component: str, tensor: Tensor) -> Tensor:
        """Move a weight to where it belongs while its stage is not running."""
        if component not in self.copies or not tensor.numel():
            return tensor.to(self.device)
        if self.device == "cpu":
            return in_file(tensor)
        require_host_memory(tensor.nbytes, pinned=self.pin)
        return tensor.cpu()

    def manage(self, component: str, modules: Iterable[nn.Module], *, placed: bool = False) -> None:
        """Take charge of a component's weights. With `placed`, each has been through `place` already."""
        tensors = [each for module in modules for each in (*module.parameters(), *module.buffers())]
        if not placed:
            for tensor in tensors:
                tensor.data = self.place(component, tensor.data)
        if component not in self.copies:
            return
        if self.pin and self.device == "cuda":
            pin_together(tensors)
        self.copies[component] += [OffloadedWeight(tensor, tensor.data) for tensor in tensors]

    def use(self, component: str) -> None:
        """Bring the component's stage onto the device, in place of the one that is there."""
        if component not in self.copies:
            if len(self.stages) == 1:  # no other stage would ever push it off
                self._leave(self.resident)
            return
        if component in self.resident:
            return
        stage = next(stage for stage in self.stages if component in stage)
        try:
            self._leave(self.resident)
            for weight in self._weights_of(stage):
                weight.tensor.data = weight.copy.to(self.device, non_blocking=True, copy=True)
            self.resident = stage
        except BaseException:  # a stage that did not fit must not keep its share
            self._leave(stage)
            raise

    def _leave(self, stage: tuple[str, ...]) -> None:
        self.resident = ()
        for weight in self._weights_of(stage):
            weight.tensor.data = weight.copy

    def _weights_of(self, stage: tuple[str, ...]) -> list[OffloadedWeight]:
        return [weight for component in stage for weight in self.copies[component]]
