"""Which of SDPA's kernels a GPU's dense attention goes to."""

import math
from functools import partial

import pytest
import torch

import visualgen as vg
from tests.attention.stand_in_gpu import StandInGpu
from tests.kernels.oracle import draw, exact, l1
from visualgen.attention.dispatch import run_kernel
from visualgen.attention.self_test import self_test
from visualgen.checkpoint.family import Heads
from visualgen.config import AttentionConfig
from visualgen.execution.devices import find_gpu
from visualgen.execution.kernels import choose_attention
from visualgen.kernels.dense import dense_attention

CUDNN = choose_attention(AttentionConfig(backend="CUDNN"), find_gpu("H100").as_device(), 64)


def halves(queries=200, keys=300):
    return [x.bfloat16() for x in draw(queries, keys, 8, heads=2, kv_heads=1)]


@pytest.mark.parametrize(
    ("queries", "keys", "options", "kernels"),
    [
        (50, 50, {"is_causal": True}, ["flash", "math"]),
        (1536, 20, {}, ["flash", "math"]),
        (1537, 20, {}, ["cudnn", "flash", "math"]),
        # Flash takes neither of these, and without cuDNN their scores would be stored.
        (50, 60, {"is_causal": True}, ["cudnn", "flash", "math"]),
        (50, 60, {"attn_mask": torch.arange(60) > 5}, ["cudnn", "flash", "math"]),
    ],
)
def test_only_long_calls_pay_for_a_cudnn_plan_unless_it_is_asked_for(queries, keys, options, kernels):
    with StandInGpu() as gpu:
        dense_attention(*halves(queries, keys), **options)
        run_kernel(CUDNN, *halves(queries, keys), **options)
    assert gpu.calls == [kernels, ["cudnn"]]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_gives_its_own_log_sum_exp():
    q, k, v = halves()
    with StandInGpu() as gpu:
        out, lse = run_kernel(CUDNN, q, k, v, scale=0.2, return_lse=True)
    wanted, wanted_lse = exact(q, k, v, scale=0.2)
    assert gpu.calls == [["cudnn"]]
    assert l1(out, wanted) < 0.005
    torch.testing.assert_close(lse, wanted_lse.float())


def test_a_log_sum_exp_in_the_wrong_base_stops_start_up():
    with StandInGpu():
        assert self_test(CUDNN, Heads(64, 2, 1), "cpu", torch.bfloat16).relative_l1 < 0.005
    with StandInGpu(lse_factor=math.log2(math.e)), pytest.raises(vg.ConfigError, match="log-sum-exp is out by"):
        self_test(CUDNN, Heads(64, 2, 1), "cpu", torch.bfloat16)


@pytest.mark.parametrize("attention", [dense_attention, partial(run_kernel, CUDNN)])
def test_a_gpu_warns_when_it_runs_the_reference(attention):
    q, k, v = halves()
    mask = torch.arange(300) % 3 > 0
    with StandInGpu(), pytest.warns(RuntimeWarning, match="float32 reference"):
        out, _ = attention(q, k, v, attn_mask=mask, return_lse=True)
    assert l1(out, exact(q, k, v, attn_mask=mask)[0]) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("flash", [False, True])
def test_causal_attention_is_one_graph_for_all_lengths(monkeypatch, flash):
    if flash:
        monkeypatch.setattr("visualgen.kernels.dense.prefers_flash", lambda *_: True)
    torch.compiler.reset()
    compiled = torch.compile(dense_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*draw(20, 20), is_causal=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        got = compiled(*draw(33, 33), is_causal=True)
    assert l1(got, exact(*draw(33, 33), is_causal=True)[0]) < 1e-5
