"""A copy from the host makes it wait for all the work that a GPU has queued, so only the first layer may make any."""

from unittest.mock import MagicMock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from visualgen.attention.dispatch import Attention
from visualgen.attention.sparse import AttentionContext
from visualgen.config import SkipSoftmaxAttentionConfig, SolAttentionConfig, VideoSparseAttentionConfig
from visualgen.execution.kernels import AttentionKernel
from visualgen.execution.plan import Sparsity
from visualgen.kernels.arithmetic import SAMPLES


class Uploads(TorchFunctionMode):
    """Notes each tensor that reaches the meta device from the host. Reading one back raises by itself."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        from_list = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        from_host = any(isinstance(x, torch.Tensor) and x.is_cpu for x in args)
        if isinstance(result, torch.Tensor) and result.is_meta and (from_list or from_host):
            self.seen.append(function.__name__)
        return result


@pytest.mark.parametrize(
    "config",
    [SolAttentionConfig(), VideoSparseAttentionConfig(), SkipSoftmaxAttentionConfig(threshold_scale_factor=5)],
    ids=lambda config: config.algorithm,
)
def test_only_the_first_layer_copies_tables_to_the_device(monkeypatch, config):
    launch = pytest.importorskip("visualgen.kernels.gpu.launch", reason="Triton has wheels for Linux only")
    monkeypatch.setattr(launch, "quantize_key_values", MagicMock())
    monkeypatch.setattr(launch, "attend_tile", MagicMock())
    attention = Attention(AttentionKernel("triton", "triton", SAMPLES[0]), Sparsity(config, key_tile=64))
    q = torch.empty(1, 4, 5 * 7 * 9, 64, device="meta")
    k = torch.empty(1, 2, 21 + 5 * 7 * 9, 64, device="meta")
    with Uploads() as first:
        attention.attend(AttentionContext(0.5, 0, (5, 7, 9), 21, (q, q)), q, k, k)
    with Uploads() as second:
        attention.attend(AttentionContext(0.5, 1, (5, 7, 9), 21, (q, q)), q, k, k)
    assert launch.attend_tile.__getitem__.call_count == 2
    assert first.seen
    assert second.seen == []
