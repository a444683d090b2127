"""The simulated device must object to what a GPU would, or the tests that use it prove nothing."""

import pytest
import torch
import torch.nn.functional as F

from tests.simulated.device import simulated_cuda

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(8), "mixes cuda and cpu"),
        (lambda x: F.conv2d(x[None, None], torch.ones(1, 1, 3, 3)), "mixes cuda and cpu"),
        (lambda x: x @ torch.empty(8, 8, device="meta"), "mixes cuda and meta"),
        (lambda x: x @ x.bfloat16(), "torch.bfloat16"),
        (lambda x: F.scaled_dot_product_attention(x[None, None], *[torch.ones(1, 1, 8, 8)] * 2), "attention mixes"),
        (lambda x: F.rms_norm(x, [8], torch.ones(8)), "rms_norm mixes"),
        (lambda x: torch.randn(3, device="cuda", generator=torch.Generator()), "CPU generator"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: x.repeat(10_000, 1000), "out of memory"),
    ],
)
def test_a_planted_mistake_is_caught(mistake, message):
    with simulated_cuda(memory_gb=1), pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(8, 8).to("cuda"))


def test_a_wait_is_refused_only_while_a_graph_is_captured():
    with simulated_cuda():
        x = torch.ones(8).to("cuda")
        with pytest.raises(RuntimeError, match="graph is captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.sum().item()
        x.sum().item()


def test_it_counts_memory_uploads_and_waits():
    with simulated_cuda() as gpu:
        x = torch.ones(1000).to("cuda")
        assert x.is_cuda and x.device == torch.device("cuda", 0)
        assert (gpu.used, gpu.uploaded, gpu.waits.total()) == (4000, 4000, 1)
        for _ in range(2):  # the second time, the results' shapes are known
            gpu.start_counting()
            (x.double() + 1).sum().item()
            assert (gpu.used, gpu.peak, gpu.waits.total()) == (4000, 20_000, 1)
        half = x[:500]
        del x
        assert gpu.used == 4000
        del half
        assert gpu.used == 0
        torch.empty(600, dtype=torch.uint8, pin_memory=True)
        assert gpu.pinned == 1024
