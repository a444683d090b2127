"""The mesh's exchanges and the decoder's strips on four real ranks, without a model.

The test runs this file as a program, which forks the ranks. All build the same whole tensors, so each can work out by
itself what each exchange should give.
"""

import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from visualgen.config import ParallelConfig
from visualgen.models.tiles import Strips
from visualgen.parallel.mesh import lay_out

RANKS = 4
TIMEOUT = 123


def check_exchanges(group):
    whole = torch.arange(7 * 9.0).view(7, 9)
    rows = [2, 2, 2, 1]
    columns = [3, 2, 2, 2]
    own_rows = whole.split(rows)[group.index]
    own_columns = whole.split(columns, dim=1)[group.index]
    assert torch.equal(group.own(whole, 0, rows), own_rows)

    assert torch.equal(group.gather(own_rows, 0, rows), whole)
    assert group.sent == {group.name: 3 * own_rows.nbytes}

    wait = group.swap(own_rows, cut=1, cut_sizes=columns, join=0, join_sizes=rows)
    assert torch.equal(wait(), own_columns)

    stacked = group.stack_own(whole * group.index, 0, rows)
    assert torch.equal(stacked, torch.stack([own_rows * rank for rank in range(RANKS)]))

    assert torch.equal(group.sum(whole.T * group.index), whole.T * 6)

    from_the_one_before = whole.split(rows)[group.index - 1]
    wait = group.pass_on(own_rows, from_the_one_before.shape)
    assert torch.equal(wait(), from_the_one_before)


class Decoder(nn.Module):
    """It has the parts of Wan's decoder that `Strips` hooks."""

    def __init__(self):
        super().__init__()
        self.mid_block = nn.Conv2d(2, 2, 5, padding=2)
        self.up_blocks = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 1))
        self.conv_out = nn.Conv2d(2, 3, 3, padding=1)

    def forward(self, x):
        return self.conv_out(self.up_blocks(self.mid_block(x)))


@torch.no_grad()
def check_strips(group):
    torch.manual_seed(0)
    decoder = Decoder()
    latents = torch.randn(1, 2, 5, 7)
    wanted = decoder(latents)
    for side in ("width", "height"):
        with Strips(group, side, latents).splitting(decoder):
            torch.testing.assert_close(decoder(latents), wanted)


def timeout_of(handle):
    return handle._get_backend(torch.device("cpu")).options._timeout


def run_rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)

    mesh = lay_out(ParallelConfig(ring_size=4, parallel_vae_size=3))
    check_exchanges(mesh.keys)
    assert (mesh.vae is None) == (rank == 3)
    if mesh.vae:
        check_strips(mesh.vae)
        assert timeout_of(mesh.vae.handle) == timedelta(seconds=TIMEOUT)
    assert mesh.from_leader(f"from {rank}") == "from 0"
    assert mesh.from_all(rank) == [0, 1, 2, 3]

    mesh = lay_out(ParallelConfig(cfg_size=2, ulysses_size=2))  # a second layout, on the same ranks
    assert not mesh.sent
    own = torch.tensor([rank])
    assert mesh.cfg.gather(own, 0, [1, 1]).tolist() == [rank % 2, rank % 2 + 2]
    for group in (mesh.ulysses, mesh.tokens):
        assert group.gather(own, 0, [1, 1]).tolist() == ([0, 1] if rank < 2 else [2, 3])
    for handle in (mesh.cfg.handle, mesh.ulysses.handle, mesh.tokens.handle, mesh.control):
        assert timeout_of(handle) == timedelta(seconds=TIMEOUT)
    assert mesh.tp.handle is None

    mesh.wait_for_all()
    dist.destroy_process_group()


def test_four_ranks_exchange_uneven_shares_in_one_layout_after_another(tmp_path):
    environment = os.environ | {"VISUALGEN_RANK_TIMEOUT": str(TIMEOUT)}
    subprocess.run([sys.executable, __file__, tmp_path / "store"], env=environment, check=True, timeout=300)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=RANKS, start_method="fork")
