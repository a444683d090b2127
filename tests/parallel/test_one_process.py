"""What a rank does that needs no second process to see: its start-up, its compiled graphs and its warnings."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist

import visualgen as vg
from tests.helpers import IMAGE
from visualgen.config import ParallelConfig
from visualgen.engine.runner import ModelRunner
from visualgen.guardrail.policy import make_policy
from visualgen.parallel.mesh import Group, Mesh, join_ranks, lay_out
from visualgen.pocket.random_model import save_random_model
from visualgen.request.service import open_service

STILL = vg.VisualGenParams(seed=0, width=64, height=64, extra_params=IMAGE)


@contextmanager
def alone_as_rank(rank, of):
    """Join torch's fake backend, on which one process can make the groups of any rank."""
    new_group = dist.new_group
    dist.init_process_group("fake", rank=rank, world_size=of)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "new_group", lambda ranks=None, **options: new_group(ranks))  # gloo would connect
            patch.setattr(dist.ProcessGroup, "set_timeout", lambda group, timeout: None)
            yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def second_of_four(monkeypatch):
    """torch.distributed as rank 1 of cfg 2 x tp 2 sees it. Each collective answers as two sound ranks would."""
    for name, value in {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)

    def exchange(target, *others, **options):
        target.copy_(torch.arange(2))
        return MagicMock()

    calls = MagicMock()
    calls.all_reduce.side_effect = lambda x, group: x.fill_(1)
    calls.all_to_all_single.side_effect = exchange
    with alone_as_rank(1, of=4):
        for name in ("init_process_group", "all_reduce", "all_to_all_single"):
            monkeypatch.setattr(dist, name, getattr(calls, name))
        yield calls


@pytest.mark.parametrize("rank", [0, 13, 38, 47])
@pytest.mark.parametrize(
    ("keys", "shape"),
    [({"tp_size": 4, "ring_size": 3}, (2, 4, 3, 1, 2)), ({"attn2d_size": (4, 3)}, (2, 1, 4, 3, 2))],
    ids=["ring", "attn2d"],
)
def test_the_ranks_lie_in_upstreams_order(rank, keys, shape):
    config = ParallelConfig(cfg_size=2, ulysses_size=2, parallel_vae_size=14, **keys)
    grid = torch.arange(48).view(shape)
    cfg, tp, row, column, ulysses = (grid == rank).nonzero()[0]
    wanted = {
        "cfg": grid[:, tp, row, column, ulysses],
        "tp": grid[cfg, :, row, column, ulysses],
        "keys": grid[cfg, tp, :, column, ulysses],
        "queries": grid[cfg, tp, row, :, ulysses],
        "ulysses": grid[cfg, tp, row, column],
        "tokens": grid[cfg, tp].flatten(),
    }
    with alone_as_rank(rank, of=48):
        mesh = lay_out(config)
        if rank < 14:
            wanted["vae"] = torch.arange(14)
        else:
            assert mesh.vae is None
        for name, ranks in wanted.items():
            group = getattr(mesh, name)
            members = dist.get_process_group_ranks(group.handle) if group.handle else [rank]
            assert members == ranks.tolist()
            assert group.size == len(ranks) and ranks[group.index] == rank


@pytest.mark.parametrize(
    ("variables", "device", "message"),
    [
        ({"WORLD_SIZE": "3"}, "cpu", "makes 4 rank.*started 3"),
        ({}, "cuda", "4 ranks need a GPU each, but there are 1"),
        ({"VISUALGEN_RANK_TIMEOUT": "soon"}, "cpu", "whole number of seconds"),
    ],
)
def test_a_start_that_cannot_work_is_refused(second_of_four, monkeypatch, variables, device, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(vg.ConfigError, match=message):
        join_ranks(ParallelConfig(cfg_size=2, tp_size=2), device)


def test_nccl_is_told_its_device(second_of_four, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    second_of_four.init_process_group.side_effect = InterruptedError  # what follows needs a GPU
    with pytest.raises(InterruptedError):
        join_ranks(ParallelConfig(cfg_size=2, tp_size=2), "cuda")
    second_of_four.init_process_group.assert_called_once_with("nccl", device_id=torch.device("cuda", 1))


def test_every_group_is_tried_before_the_load(second_of_four):
    mesh = join_ranks(ParallelConfig(cfg_size=2, tp_size=2), "cpu")
    for collective in (second_of_four.all_reduce, second_of_four.all_to_all_single):
        assert [call.kwargs["group"] for call in collective.call_args_list] == [mesh.cfg.handle, mesh.tp.handle]
    assert not mesh.sent


@pytest.mark.parametrize(
    ("fault", "message"), [(RuntimeError("link down"), "link down"), (lambda x, group: x.fill_(7), "added up to 7")]
)
def test_a_bad_link_stops_start_up(second_of_four, fault, message):
    second_of_four.all_reduce.side_effect = fault
    with pytest.raises(vg.ConfigError, match=f"2 ranks of the cfg group cannot exchange tensors.*{message}"):
        join_ranks(ParallelConfig(cfg_size=2, tp_size=2), "cpu")


class Twins(Group):
    """Two ranks, of which the other holds just what this one does. So nothing need be sent."""

    def exchange(self, pieces, shapes, dim):
        return lambda: torch.cat([pieces[0], pieces[0]], dim)

    def sum(self, x):
        return 2 * x

    def pass_on(self, x, coming):
        return lambda: x


def first_of_twins(model, parallel, *groups):
    """Load a model as rank 0 of a layout, and return its runner and a request for a still."""
    service = open_service(model, {"parallel_config": parallel}, "cpu", make_policy("on", None, False))
    mesh = Mesh(service.args.parallel_config, **{name: Twins(name, size=2) for name in groups})
    return ModelRunner(service, warm_up=False, mesh=mesh), service.admit("a car", STILL)


def count_graphs(parallel, *groups):
    """Count the graphs that one generator block compiles to."""
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    runner, plan = first_of_twins("pocket-4step", parallel, *groups)
    wanted = runner.run(plan).outputs.video
    runner.pipeline.transformer.generator[0].compile(backend=keep)
    assert torch.equal(runner.run(plan).outputs.video, wanted)
    return len(graphs)


@pytest.mark.slow
def test_tensor_parallelism_breaks_a_graph_only_at_its_all_reduce():
    assert count_graphs({"tp_size": 2}, "tp") == count_graphs({}) + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallel", "groups"),
    [
        ({"tp_size": 2, "tp_layout": "token_sharded"}, ["tp"]),
        ({"ulysses_size": 2, "async_ulysses": True}, ["ulysses", "tokens"]),
        ({"ring_size": 2}, ["keys", "tokens"]),
    ],
    ids=["token_sharded", "async_ulysses", "ring"],
)
def test_blocks_that_exchange_tensors_compile_once_for_all_requests(parallel, groups):
    torch.compiler.reset()
    runner, plan = first_of_twins("pocket-4step", parallel, *groups)
    other = replace(plan, prompt_text="a red robot at night", width=96)
    wanted = runner.run(other).outputs.video
    for block in runner.pipeline.transformer.generator:
        block.compile(backend="eager", dynamic=True)
    runner.run(replace(plan, width=80))  # 64 tokens, the size of a head, would be compiled as a constant
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(runner.run(other).outputs.video, wanted)


@pytest.mark.parametrize(("head_size", "warns"), [(16, False), (12, True)])
def test_the_receipt_says_when_a_ring_runs_the_reference(tmp_path, head_size, warns):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": head_size}
    model = save_random_model(tmp_path, distilled=True, **sizes, **heads)
    runner, plan = first_of_twins(model, {"ring_size": 2}, "keys", "tokens")
    warnings = runner.run(plan).receipt.warnings
    assert any("float32 reference" in warning for warning in warnings) == warns
