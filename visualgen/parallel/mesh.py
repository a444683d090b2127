"""This process's place among the ranks, and the exchanges between them.

torch's device mesh lays the ranks out on a grid, in trtllm-serve's order. From the outermost, its axes are cfg, tp,
keys, queries and ulysses. The ranks along one axis are a `Group`, whose exchanges take uneven shares and count bytes.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from visualgen.config import ParallelConfig
from visualgen.errors import ConfigError

Pending = Callable[[], Tensor]  # an exchange that is under way: call it to wait for the result
FOR_EVER = timedelta(days=3650)
GROUP_NAMES = ("cfg", "tp", "keys", "queries", "ulysses", "tokens", "vae")


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    """Return x's shape, with this `size` on axis `dim`."""
    return [size if axis == dim else old for axis, old in enumerate(x.shape)]


@dataclass(frozen=True)
class Group:
    """Ranks that share some work. In its methods, `sizes` has each rank's share of an axis."""

    name: str = ""
    index: int = 0  # this rank's place in it
    size: int = 1
    handle: Any = None  # torch's process group; a group of one needs none
    sent: Counter[str] = field(default_factory=Counter)  # bytes, by the group's name; a mesh's groups share one

    def exchange(self, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]], dim: int) -> Pending:
        """Start to send each rank its piece, and to receive one of each of `shapes`, which are joined along `dim`."""
        going = [piece.numel() for piece in pieces]
        coming = [math.prod(shape) for shape in shapes]
        source = pieces[0].new_empty(sum(going))
        target = pieces[0].new_empty(sum(coming))
        for room, piece in zip(source.split(going), pieces, strict=True):
            room.view(piece.shape).copy_(piece)
        self.sent[self.name] += (sum(going) - going[self.index]) * source.itemsize
        work = dist.all_to_all_single(target, source, coming, going, group=self.handle, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return torch.cat([flat.view(shape) for flat, shape in zip(target.split(coming), shapes, strict=True)], dim)

        return wait

    def swap(self, x: Tensor, cut: int, cut_sizes: Sequence[int], join: int, join_sizes: Sequence[int]) -> Pending:
        """Start to go from holding all of axis `cut` and a share of axis `join`, to the other way round."""
        pieces = x.split(list(cut_sizes), cut)
        return self.exchange(pieces, [resized(pieces[self.index], join, size) for size in join_sizes], join)

    def gather(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Join every rank's share of axis `dim`."""
        if self.size == 1:
            return x
        wait = self.exchange([x] * self.size, [resized(x, dim, size) for size in sizes], dim)
        return wait()

    def own(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Return this rank's share of a whole tensor. Nothing is sent."""
        return x.narrow(dim, sum(sizes[: self.index]), sizes[self.index])

    def stack_own(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Stack every rank's version of this rank's share, along a new first axis."""
        wait = self.swap(x[None], cut=dim + 1, cut_sizes=sizes, join=0, join_sizes=[1] * self.size)
        return wait()

    def sum(self, x: Tensor) -> Tensor:
        """Return the sum over the ranks. It overwrites `x`, if that is contiguous."""
        if self.size == 1:
            return x
        self.sent[self.name] += 2 * (self.size - 1) * x.nbytes // self.size  # as a ring does it
        total = x.contiguous()
        dist.all_reduce(total, group=self.handle)
        return total

    def pass_on(self, x: Tensor, coming: Sequence[int]) -> Pending:
        """Start to send `x` to the next rank, and to receive a tensor of this shape from the one before."""
        source = x.contiguous()
        target = x.new_empty(coming)
        self.sent[self.name] += source.nbytes
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, source, group=self.handle, group_peer=(self.index + 1) % self.size),
                dist.P2POp(dist.irecv, target, group=self.handle, group_peer=(self.index - 1) % self.size),
            ]
        )

        def wait() -> Tensor:
            for work in works:
                work.wait()
            return target

        return wait


@dataclass(frozen=True)
class Mesh:
    """The groups that this rank belongs to. The default is a single process, which never sends anything."""

    config: ParallelConfig = field(default_factory=ParallelConfig)
    rank: int = 0
    cfg: Group = field(default_factory=Group)  # they share out guidance's branches
    tp: Group = field(default_factory=Group)  # they share out the weights
    keys: Group = field(default_factory=Group)  # they pass keys round, or pool them
    queries: Group = field(default_factory=Group)  # they pool their queries
    ulysses: Group = field(default_factory=Group)  # they swap a share of the tokens for a share of the heads
    tokens: Group = field(default_factory=Group)  # all that share out the sequence: keys x queries x ulysses
    vae: Group | None = field(default_factory=Group)  # None on a rank that does not decode
    control: Any = None  # a process group of all ranks, for messages, which never touch a GPU
    patient: Any = None  # the same, without a time limit
    timeout: timedelta = FOR_EVER
    sent: Counter[str] = field(default_factory=Counter)

    def from_leader(self, message: Any = None) -> Any:
        """Return rank 0's message, on every rank."""
        box = [message]
        if self.control:
            # The others wait to be called for as long as it takes, but rank 0 gives up on one that has frozen.
            call = dist.broadcast(torch.ones(1), 0, self.patient, async_op=True)
            call.wait(self.timeout if self.rank == 0 else FOR_EVER)
            dist.broadcast_object_list(box, 0, self.control, torch.device("cpu"))
        return box[0]

    def wait_for_all(self) -> None:
        if self.patient:
            dist.all_reduce(torch.ones(1), group=self.patient)

    def from_all(self, message: Any) -> list[Any]:
        """Return every rank's message, on every rank."""
        box = [message] * self.config.ranks
        if self.control:
            dist.all_gather_object(box, message, self.control)
        return box


def join_ranks(config: ParallelConfig, device: str) -> Mesh:
    """Connect a process that torchrun started to the others, and test each of its groups."""
    started = int(os.environ["WORLD_SIZE"])
    if started != config.ranks:
        raise ConfigError(f"parallel_config makes {config.ranks} rank(s), but torchrun started {started}")
    if device == "cuda":
        local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        gpus = torch.cuda.device_count()
        if local_ranks > gpus:
            raise ConfigError(f"parallel_config: {local_ranks} ranks need a GPU each, but there are {gpus}")
        gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(gpu)
        dist.init_process_group("nccl", device_id=gpu)  # with it, NCCL connects now and not at its first use
    else:
        dist.init_process_group("gloo")
    mesh = lay_out(config)
    for name in GROUP_NAMES:
        group = getattr(mesh, name)
        if group and group.size > 1:
            try_out(group, device)
    mesh.sent.clear()
    return mesh


def try_out(group: Group, device: str) -> None:
    """Run each kind of collective once, so that a bad link shows, and NCCL takes its buffers, before the load."""
    own = torch.tensor([float(group.index)], device=device)
    problem = f"parallel_config: the {group.size} ranks of the {group.name} group cannot exchange tensors"
    try:
        gathered = group.gather(own, 0, [1] * group.size).tolist()
        total = group.sum(own).item()
    except RuntimeError as error:
        raise ConfigError(f"{problem}: {error}") from None
    if gathered != list(range(group.size)) or total != sum(gathered):
        raise ConfigError(f"{problem}: their numbers arrived as {gathered}, and added up to {total}")


def rank_timeout() -> timedelta:
    """Return how long a rank waits for another in an exchange."""
    try:
        return timedelta(seconds=int(os.environ.get("VISUALGEN_RANK_TIMEOUT") or 1800))
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"VISUALGEN_RANK_TIMEOUT must be a whole number of seconds: {error}") from None


def make_process_groups(config: ParallelConfig) -> dict[str, dist.ProcessGroup]:
    """Make the process groups of more than one rank, and return those that this rank is in, by name."""
    rows, columns = config.attn2d_size
    axes = {
        "cfg": config.cfg_size,
        "tp": config.tp_size,
        "keys": config.ring_size * rows,  # a config has a ring or attn2d, never both
        "queries": columns,
        "ulysses": config.ulysses_size,
    }
    # The device mesh would make process groups even along an axis of one rank, and NCCL takes memory for each.
    used = {name: size for name, size in axes.items() if size > 1}
    handles = {}
    if used:
        device = "cuda" if dist.get_backend() == "nccl" else "cpu"
        grid = init_device_mesh(device, tuple(used.values()), mesh_dim_names=tuple(used))
        handles = {name: grid.get_group(name) for name in used}
    # The sequence is shared out along the three innermost axes, so its ranks are consecutive.
    if config.sequence_ranks > 1:
        handles["tokens"], _ = dist.new_subgroups(config.sequence_ranks)
    if config.parallel_vae_size > 1:
        decoders = dist.new_group(list(range(config.parallel_vae_size)))
        if dist.get_rank() < config.parallel_vae_size:
            handles["vae"] = decoders
    return handles


def lay_out(config: ParallelConfig) -> Mesh:
    """Arrange ranks that are already connected. All of them must call it, and may do so again for another layout."""
    timeout = rank_timeout()
    rank = dist.get_rank()
    sent: Counter[str] = Counter()
    groups: dict[str, Any] = {name: Group(name, sent=sent) for name in GROUP_NAMES}
    for name, handle in make_process_groups(config).items():
        handle.set_timeout(timeout)
        groups[name] = Group(name, handle.rank(), handle.size(), handle, sent)
    if rank >= config.parallel_vae_size:
        groups["vae"] = None
    control = dist.new_group(backend="gloo", timeout=timeout)
    patient = dist.new_group(backend="gloo", timeout=FOR_EVER)
    return Mesh(config, rank, **groups, control=control, patient=patient, timeout=timeout, sent=sent)
