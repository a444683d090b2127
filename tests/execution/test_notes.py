"""What the execution plan says of keys that do less than they seem to."""

import pytest

from visualgen.checkpoint.reader import open_checkpoint
from visualgen.config.args import load_config
from visualgen.execution.devices import Device
from visualgen.execution.plan import plan_execution

CPU = Device("cpu", "cpu", instruction_set="avx2")
H100 = Device("cuda", "NVIDIA H100", 90)
VSA = {"attention_config": {"backend": "TRTLLM", "sparse_attention_config": {"algorithm": "vsa"}}}


def plan(model, config, device=CPU, **options):
    return plan_execution(load_config(config), open_checkpoint(model), device, **options)


@pytest.mark.parametrize("pattern", ["*to_gate*", "blocks.0.to_gate_compress", "*.attn1.to_gate_fine"])
def test_vsas_gates_can_be_spared_only_where_they_are_loaded(family, pattern):
    config = {"quant_config": {"quant_algo": "FP8", "ignore": [pattern]}}
    assert "spares nothing" not in str(plan(family("Wan2.1-VSA"), config | VSA).warnings)
    assert "spares nothing" in str(plan(family("Wan2.1-VSA"), config).warnings)
    assert "spares nothing" in str(plan("pocket", config | VSA).warnings)


def test_a_cache_limit_that_the_second_transformer_does_not_take_is_noted(family):
    config = {"cache_config": {"cache_backend": "cache_dit", "max_cached_steps": 5, "max_warmup_steps": 2}}
    execution = plan(family("Wan2.2-T2V-A14B"), config)
    assert [denoiser.cache.max_cached_steps for denoiser in execution.denoisers.values()] == [5, 20]
    assert execution.notes == ("cache_config.max_cached_steps is idle in transformer_2, which always takes 20",)
    assert not plan(family("Wan2.1-T2V-1.3B"), config).notes


def test_markers_in_a_graph_are_noted(family):
    markers = {"enable_layerwise_nvtx_marker": True}
    assert not plan(family("FLUX.1-dev"), markers, H100).notes
    (note,) = plan(family("FLUX.1-dev"), markers | {"cuda_graph_config": {"enable": True}}, H100).notes
    assert "only while it is captured" in note


@pytest.mark.parametrize(("device", "compiled"), [(CPU, True), (H100, False)])
def test_fullgraph_is_idle_by_what_runs_and_not_by_the_devices_default(device, compiled):
    notes = plan("pocket", {"torch_compile_config": {"enable_fullgraph": True}}, device, compiled=compiled).notes
    assert ("compiling is off" in str(notes)) != compiled
