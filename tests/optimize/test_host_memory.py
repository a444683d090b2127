from types import SimpleNamespace

import pytest
import torch

import visualgen as vg
from visualgen.optimize import offload as host_memory


@pytest.fixture
def slabs(monkeypatch):
    """The sizes of pinned allocations, which a CPU build cannot make."""
    sizes = []
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, dtype, pin_memory: sizes.append(size) or empty(size, dtype=dtype))
    return sizes


def test_pinning_keeps_values_and_layouts_and_wastes_little(slabs):
    torch.manual_seed(0)
    tensors = [torch.randn(96, 1000).bfloat16() for _ in range(20)] + [
        torch.randn(size) for size in range(0, 9000, 300)
    ]
    tensors += [torch.tensor(0.5), torch.randn(5, 7).to(torch.float8_e4m3fn), torch.randn(6, 8)[:, ::2]]
    tensors.append(torch.randn(4, 3, 3, 3, 3).contiguous(memory_format=torch.channels_last_3d))
    wanted = [tensor.clone() for tensor in tensors]
    host_memory.pin_together(tensors)
    for got, before in zip(tensors, wanted, strict=True):
        assert torch.equal(got.float(), before.float()) and got.stride() == before.stride()
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}) == len(slabs)
    assert all(size.bit_count() == 1 for size in slabs)
    assert sum(slabs) < 1.05 * sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize(
    ("files", "free_gb"),
    [
        ({}, 500),
        ({"memory.max": "max\n", "memory.stat": "anon 1\n"}, 500),
        ({"memory.max": "64000000000\n", "memory.stat": "anon 3000000000\nfile 50000000000\nshmem 1000000000\n"}, 60),
        ({"memory/memory.limit_in_bytes": "64000000000\n", "memory/memory.stat": "total_rss 4000000000\n"}, 60),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_does_not(monkeypatch, tmp_path, files, free_gb):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500e9))
    host_memory.require_host_memory(free_gb * 1e9, pinned=True)
    with pytest.raises(vg.CheckpointError, match=f"but {free_gb}.0 GB is free"):
        host_memory.require_host_memory(free_gb * 1e9 + 1, pinned=True)
