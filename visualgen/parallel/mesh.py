"""This process's place among the ranks. They lie as upstream's do, outermost first: cfg, tp, keys, Ulysses."""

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

from visualgen.config import ParallelConfig
from visualgen.errors import ConfigError

Pending = Callable[[], Tensor]  # waits, and gives the result


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if axis == dim else old for axis, old in enumerate(x.shape)]


@dataclass(frozen=True)
class Group:
    name: str = ""
    index: int = 0  # this rank's place in it
    size: int = 1
    handle: Any = None
    sent: Counter[str] = field(default_factory=Counter)  # bytes, by the group's name; a mesh's groups share one

    def exchange(self, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]], dim: int) -> Pending:
        """Start to send each rank its piece, and to receive one of each of `shapes`, which are joined along `dim`."""
        going, coming = [piece.numel() for piece in pieces], [math.prod(shape) for shape in shapes]
        source, target = pieces[0].new_empty(sum(going)), pieces[0].new_empty(sum(coming))
        for room, piece in zip(source.split(going), pieces, strict=True):
            room.view(piece.shape).copy_(piece)
        self.sent[self.name] += (sum(going) - going[self.index]) * source.itemsize
        work = dist.all_to_all_single(target, source, coming, going, group=self.handle, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return torch.cat([flat.view(shape) for flat, shape in zip(target.split(coming), shapes, strict=True)], dim)

        return wait

    def swap(self, x: Tensor, cut: int, cut_sizes: Sequence[int], join: int, join_sizes: Sequence[int]) -> Pending:
        """From holding all of axis `cut` and a share of `join`, to the other way round."""
        pieces = x.split(list(cut_sizes), cut)
        return self.exchange(pieces, [resized(pieces[self.index], join, size) for size in join_sizes], join)

    def gather(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        if self.size == 1:
            return x
        return self.exchange([x] * self.size, [resized(x, dim, size) for size in sizes], dim)()

    def own(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        return x.narrow(dim, sum(sizes[: self.index]), sizes[self.index])

    def stack_own(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Every rank's version of this rank's share, along a new first axis."""
        return self.swap(x[None], dim + 1, sizes, 0, [1] * self.size)()

    def sum(self, x: Tensor) -> Tensor:
        if self.size > 1:
            self.sent[self.name] += 2 * (self.size - 1) * x.nbytes // self.size  # as a ring does it
            dist.all_reduce(x := x.contiguous(), group=self.handle)
        return x

    def pass_on(self, x: Tensor, coming: Sequence[int]) -> Pending:
        """Start to send `x` to the next rank, and to receive a tensor of this shape from the one before."""
        source, target = x.contiguous(), x.new_empty(coming)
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


FOR_EVER = timedelta(days=3650)
# The axes that each group spans. `ring` and the rows of attn2d are one axis, as a config has only one of them.
SPANS = {"cfg": (0,), "tp": (1,), "keys": (2,), "queries": (3,), "ulysses": (4,), "tokens": (2, 3, 4)}


@dataclass(frozen=True)
class Mesh:
    config: ParallelConfig = field(default_factory=ParallelConfig)
    rank: int = 0
    cfg: Group = field(default_factory=Group)
    tp: Group = field(default_factory=Group)
    keys: Group = field(default_factory=Group)  # they pass keys round, or pool them
    queries: Group = field(default_factory=Group)  # they pool their queries
    ulysses: Group = field(default_factory=Group)
    tokens: Group = field(default_factory=Group)  # all that share out the sequence
    vae: Group | None = field(default_factory=Group)  # None on a rank that does not decode
    control: Any = None  # for messages, which never touch a GPU
    patient: Any = None  # the same, without a time limit
    timeout: timedelta = FOR_EVER
    sent: Counter[str] = field(default_factory=Counter)

    def from_leader(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank."""
        box = [message]
        if self.control:
            # The others wait to be called for as long as it takes, but rank 0 gives up on one that has frozen.
            dist.broadcast(torch.ones(1), 0, self.patient, async_op=True).wait(FOR_EVER if self.rank else self.timeout)
            dist.broadcast_object_list(box, 0, self.control, torch.device("cpu"))
        return box[0]

    def wait_for_all(self) -> None:
        if self.patient:
            dist.all_reduce(torch.ones(1), group=self.patient)

    def from_all(self, message: Any) -> list[Any]:
        box = [message] * self.config.ranks
        if self.control:
            dist.all_gather_object(box, message, self.control)
        return box


def join_ranks(config: ParallelConfig, device: str) -> Mesh:
    """In a process that torchrun started."""
    if (count := int(os.environ["WORLD_SIZE"])) != config.ranks:
        raise ConfigError(f"parallel_config makes {config.ranks} rank(s), but torchrun started {count}")
    if device == "cuda":
        if (local := int(os.environ["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
            raise ConfigError(
                f"parallel_config: {local} ranks need a GPU each, but there are {torch.cuda.device_count()}"
            )
        gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(gpu)
        dist.init_process_group("nccl", device_id=gpu)  # with it, NCCL connects now and not at its first use
    else:
        dist.init_process_group("gloo")
    mesh = lay_out(config)
    for name in (*SPANS, "vae"):
        if (group := getattr(mesh, name)) and group.size > 1:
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


def lay_out(config: ParallelConfig) -> Mesh:
    try:
        timeout = timedelta(seconds=int(os.environ.get("VISUALGEN_RANK_TIMEOUT") or 1800))
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"VISUALGEN_RANK_TIMEOUT must be a whole number of seconds: {error}") from None
    rank, sent, (rows, columns) = dist.get_rank(), Counter[str](), config.attn2d_size
    layout = torch.arange(config.ranks).view(config.cfg_size, config.tp_size, config.ring_size * rows, columns, -1)

    def join(name: str, members: list[list[int]]) -> Group | None:
        mine = next((ranks for ranks in members if rank in ranks), None)
        handle = dist.new_subgroups_by_enumeration(members, timeout)[0] if len(members[0]) > 1 else None
        return Group(name, mine.index(rank), len(mine), handle, sent) if mine else None

    groups: dict[str, Any] = {}
    for name, axes in SPANS.items():
        along = layout.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
        groups[name] = join(name, along.flatten(0, -2).tolist())
    groups["vae"] = join("vae", [list(range(config.parallel_vae_size))])
    control, patient = (dist.new_group(backend="gloo", timeout=limit) for limit in (timeout, FOR_EVER))
    return Mesh(config, rank, **groups, control=control, patient=patient, timeout=timeout, sent=sent)
